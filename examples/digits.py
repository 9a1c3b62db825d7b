"""Teaches SmolVLM to read scikit-learn's handwritten digits, from a spreadsheet that names each image.

python examples/digits.py [KEY=VALUE]...
"""

import csv
import sys
from pathlib import Path

from PIL import Image, ImageOps
from sklearn.datasets import load_digits

import sapwood

FOLDER = Path("runs/digits")


def main() -> None:
    (FOLDER / "scans").mkdir(parents=True, exist_ok=True)
    with (FOLDER / "digits.csv").open("w", newline="") as file:
        (sheet := csv.writer(file)).writerow(["scan", "digit"])
        for number, (pixels, digit) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
            ink = Image.fromarray((255 - pixels.reshape(8, 8) * 15).astype("uint8"))
            ImageOps.expand(ink, border=8, fill=255).save(FOLDER / f"scans/{number}.png")
            sheet.writerow([f"scans/{number}.png", digit])
    columns = {"image": "scan", "prompt": "<image>Which digit is this?", "response": "digit"}
    settings = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "data": {"train": FOLDER / "digits.csv", "eval": 0.02, **columns},
        "vision.processor": {"do_image_splitting": False},  # one tile is plenty for so small an image
        "eval.metrics": "exact_match",
        "sampling.max_new_tokens": 8,
        "lora.rank": 16,
        "batch.examples": 4,
        "steps": 10,
        "output": FOLDER / "run",
    }
    sapwood.train(settings, *sys.argv[1:])


if __name__ == "__main__":
    main()
