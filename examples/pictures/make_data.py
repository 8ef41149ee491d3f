"""Draw pictures of coloured shapes, and write a counting question about each to FOLDER/train.jsonl and held_out.jsonl.

Usage: python examples/pictures/make_data.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue")
SIDE, CELLS, MOST = 512, 4, 4


def draw(rng: random.Random, colours: list[str]) -> Image.Image:
    """Draw a circle or a square of each colour, each in a cell of its own."""
    picture, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // CELLS
    pen = ImageDraw.Draw(picture)
    for colour, place in zip(colours, rng.sample(range(CELLS**2), len(colours)), strict=True):
        size = rng.randint(cell // 2, cell - 24)
        left, top = (cell * index + rng.randint(8, cell - 8 - size) for index in divmod(place, CELLS))
        rng.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=colour)
    return picture


def write(folder: Path, name: str, rows: int) -> None:
    """Every answer from 0 to `MOST` is equally frequent, so a constant guess is right in one row of five."""
    rng, lines = random.Random(name), []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(rows):
        count, (asked, *others) = number % (MOST + 1), rng.sample(COLOURS, len(COLOURS))
        image = f"{name}/{number}.png"
        draw(rng, [asked] * count + rng.choices(others, k=rng.randint(1, MOST))).save(folder / image)
        row = {"images": [image], "prompt": f"How many shapes are {asked}?", "completion": f"{count}."}
        lines.append(json.dumps(row) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1]), "train", 240)
    write(Path(sys.argv[1]), "held_out", 100)
