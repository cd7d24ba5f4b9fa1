"""Text that is safe to print."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    r"""`text` with every control character but newline and tab spelled out, as in `\x1b`."""
    return text.translate(_CONTROLS)
