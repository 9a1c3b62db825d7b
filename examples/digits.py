"""Teaches SmolVLM to read scikit-learn's handwritten digits, from a spreadsheet that names each image.

python examples/digits.py [KEY=VALUE]...
"""

import csv
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

import sapwood

FOLDER = Path("runs/digits")


def main() -> None:
    (FOLDER / "images").mkdir(parents=True, exist_ok=True)
    with (FOLDER / "digits.csv").open("w", newline="") as file:
        (sheet := csv.writer(file)).writerow(["scan", "digit"])
        for number, (pixels, digit) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
            Image.fromarray((255 - pixels.reshape(8, 8) * 15).astype("uint8")).save(FOLDER / f"images/{number}.png")
            sheet.writerow([f"images/{number}.png", digit])
    columns = {
        "image": "scan",
        "prompt": "<image>Which digit is this? Answer with the digit alone.",
        "response": "digit",
    }
    settings = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "data": {"train": FOLDER / "digits.csv", "eval": 0.06, **columns},
        # The images have 8 by 8 pixels, so one small tile is plenty.
        "vision.processor": {"do_image_splitting": False, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4},
        "eval.metrics": "exact_match",
        "sampling.max_new_tokens": 4,
        "lora.rank": 16,
        "optimizer.lr": 5e-4,
        "batch.examples": 8,
        "steps": 60,
        "output": FOLDER / "run",
    }
    sapwood.train(settings, *sys.argv[1:])


if __name__ == "__main__":
    main()
