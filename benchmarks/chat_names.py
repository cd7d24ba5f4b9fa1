"""Whether `chat` repeats a new name from 500 bytes back, after pretraining and tuning with the defaults.

    python -m benchmarks.chat_names [--work DIR] [--trials-seed N]

The conversations come from the templates below.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import mlx_triple
from benchmarks.common import hardware, publish_table, save_result
from mlx_triple.generation.chat import Conversation

ROWS, TRIALS, DISTANCE = 2000, 100, 500
INTRODUCTIONS = ("My name is {}.", "Hello, my name is {}.", "Good morning. My name is {}.")
QUESTIONS = ("What is my name?", "Do you remember my name?", "Tell me my name.")
COLOURS = {"plum": "purple", "lime": "green", "lemon": "yellow", "cherry": "red", "coconut": "brown"}
SOUNDS = {"dog": "barks", "cat": "purrs", "lion": "roars", "duck": "quacks", "snake": "hisses"}


def made_up_name(draw: random.Random) -> str:
    letters = [
        draw.choice("aeiou" if place % 2 else "bcdfghjklmnprstvwz") for place in range(draw.randint(5, 8))
    ]
    return "".join(letters).capitalize()


def small_talk(draw: random.Random) -> tuple[str, str]:
    fruit, animal, number = draw.choice(list(COLOURS)), draw.choice(list(SOUNDS)), draw.randrange(1, 9)
    return draw.choice(
        [
            (f"What colour is a {fruit}?", f"A {fruit} is {COLOURS[fruit]}."),
            (f"What sound does a {animal} make?", f"A {animal} {SOUNDS[animal]}."),
            (f"Which number comes after {number}?", f"After {number} comes {number + 1}."),
            (f"I met {made_up_name(draw)} today.", "That sounds nice."),
        ]
    )


def training_row(draw: random.Random, name: str) -> dict:
    turns = [small_talk(draw) for _ in range(draw.randrange(2))]
    turns.append((draw.choice(INTRODUCTIONS).format(name), "Nice to meet you."))
    turns += [small_talk(draw) for _ in range(draw.randrange(7))]
    turns.append((draw.choice(QUESTIONS), f"Your name is {name}."))
    roles = ("user", "assistant")
    return {
        "messages": [{"role": r, "content": c} for turn in turns for r, c in zip(roles, turn, strict=True)]
    }


def trial(conversation: Conversation, draw: random.Random, name: str) -> dict:
    conversation.reset()
    conversation.say(draw.choice(INTRODUCTIONS).format(name))
    # Only what was said counts towards the distance, and not the template around it.
    while (distance := sum(len(turn["content"].encode()) for turn in conversation.messages[1:])) < DISTANCE:
        conversation.say(small_talk(draw)[0])
    reply = conversation.say(draw.choice(QUESTIONS)).samples[0].text
    return {"name": name, "bytes_back": distance, "reply": reply, "right": name in re.findall(r"\w+", reply)}


def train(work: Path) -> None:
    draw = random.Random(0)
    (work / "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    rows = (json.dumps(training_row(draw, made_up_name(draw))) + "\n" for _ in range(ROWS))
    (work / "chats.jsonl").write_text("".join(rows))
    if not (work / "base").exists():
        mlx_triple.train(work / "base", data=str(work / "text.txt"), size="tiny")
    if not (work / "chat").exists():
        mlx_triple.train(work / "chat", data=str(work / "chats.jsonl"), init_from=str(work / "base"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keep the runs here, and reuse those that it holds")
    parser.add_argument("--trials-seed", type=int, help="other trials than the published; prints only")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        train(work)
        model, tokenizer = mlx_triple.load(work / "chat")
        seen = (work / "chats.jsonl").read_text() + (work / "text.txt").read_text(encoding="utf-8")

    results: dict[str, list[dict]] = {}
    for label, settings in {"default sampling": {}, "`--temp 0`": {"temp": 0}}.items():
        draw, results[label] = random.Random(f"trials {options.trials_seed}"), []
        while len(results[label]) < TRIALS:
            if (name := made_up_name(draw)) not in seen:
                seed = draw.getrandbits(32)
                conversation = Conversation(model, tokenizer, max_tokens=60, seed=seed, **settings)
                results[label].append(trial(conversation, draw, name))
    rows = [
        (label, f"{sum(each['right'] for each in trials)} of {TRIALS}") for label, trials in results.items()
    ]
    if options.trials_seed is not None:
        misses = [each for trials in results.values() for each in trials if not each["right"]]
        print(*rows, *misses[:10], sep="\n")
        return
    save_result("chat_names", results)
    publish_table("chat-model.md", "chat-names", [hardware(), "Names repeated"], rows)


if __name__ == "__main__":
    main()
