"""Prints speed.svg from the first table of ratios in performance.md: python docs/speed.py > docs/speed.svg"""

import re
from pathlib import Path

LABELS_WIDTH = 290
LONGEST_BAR = 330
ROW_HEIGHT = 44


def ratios() -> list[tuple[str, float]]:
    """Returns each workload's name, and Sapwood's speed over the fastest peer's."""
    section = Path(__file__).with_name("performance.md").read_text().partition("## Training on one device")[2]
    table = re.search(r"(?m)(^\|.*\n)+", section)[0]
    return [(name, float(ratio)) for name, ratio in re.findall(r"\| ([^|]+) \|.* ([\d.]+)\u00d7", table)]


def bar(top: int, length: float, colour: str, label: str) -> str:
    rectangle = f'<rect x="{LABELS_WIDTH}" y="{top}" width="{length:.0f}" height="15" fill="{colour}"/>'
    return f'{rectangle}<text x="{LABELS_WIDTH + length + 6:.0f}" y="{top + 12}">{label}</text>'


def page() -> str:
    rows = ratios()
    unit = LONGEST_BAR / max(ratio for _, ratio in rows)
    size = f'width="740" height="{40 + ROW_HEIGHT * len(rows)}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">Training speed on two CPU cores, against the fastest peer</text>',
    ]
    for number, (name, ratio) in enumerate(rows):
        top = 38 + ROW_HEIGHT * number
        lines.append(f'<text x="12" y="{top + 20}">{name}</text>')
        lines.append(bar(top, unit * ratio, "#2f7d4f", f"Sapwood {ratio:.1f}\u00d7"))
        lines.append(bar(top + 17, unit, "#aaa", "unsloth"))
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    print(page(), end="")
