"""A conversation with every part that a template may have to write."""

TIDE = {"name": "tide", "description": "High water", "parameters": {"type": "object"}}
CALL = {"name": "tide", "arguments": {"port": "Quay"}}
TOOL_USE = {
    "tools": [{"type": "function", "function": TIDE}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "06:10"},
        {"role": "assistant", "content": "At 06:10.", "reasoning_content": "Read it."},
    ],
}
