"""Teaches a small chat model to route support messages, from a CSV that this script writes."""

import csv
import itertools
import random
from pathlib import Path

import sapwood

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("runs/quickstart")
QUESTION = "Hello, I think you took my money two times this month."

OPENINGS = ["", "Hi, ", "Help! ", "Good morning. ", "Quick question: ", "Sorry to bother you, but "]
CLOSINGS = ["", " Thanks.", " What should I do?", " Please look into it."]
TROUBLES = {
    "billing": ["I was charged twice.", "my invoice is wrong.", "I want a refund.", "my payment failed."],
    "shipping": ["my parcel is late.", "the box never came.", "tracking shows nothing.", "it went to the wrong house."],
    "account": ["I can't log in.", "I forgot my password.", "I need to change my email.", "my profile is locked."],
    "bugs": ["the app crashes.", "the screen goes blank.", "search returns an error.", "the page won't load."],
}


def write_rows(path: Path) -> None:
    rows = [
        ("".join(words), f"Route to: {team}")
        for team, troubles in TROUBLES.items()
        for words in itertools.product(OPENINGS, troubles, CLOSINGS)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("message", "team"), *random.Random(0).sample(rows, len(rows))])


def main() -> None:
    write_rows(FOLDER / "tickets.csv")
    before = sapwood.chat(MODEL, "eval.max_new_tokens=40", prompt=QUESTION)
    sapwood.train(
        model=MODEL,
        data={"train": FOLDER / "tickets.csv", "prompt": "message", "response": "team", "eval": 0.1},
        lora={"rank": 16},
        output=FOLDER / "run",
    )
    after = sapwood.chat(FOLDER / "run", prompt=QUESTION)
    print(f"\nMessage: {QUESTION}\nBefore:  {before}\nAfter:   {after}")
    print(f"\nTry your own: .venv/bin/sapwood chat {FOLDER / 'run'}")


if __name__ == "__main__":
    main()
