"""The demo's data and recipe. Each picture has four coloured squares, and a question about each."""

import io
import json
import random
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from stillhouse.errors import InputError
from stillhouse.store import LocalPath

COLOURS = {"red": (215, 48, 39), "green": (26, 152, 80), "blue": (49, 100, 220), "yellow": (250, 215, 50)}
_SIDE = 512
_PICTURES = {"train": 32, "eval": 16}


def prepare_demo(folder: Path) -> Path:
    """Returns the recipe's path. A demo that is already there is left as it is, edits included."""
    recipe, data = folder / "recipe.yaml", folder / "squares"
    if recipe.exists():
        if not data.is_dir():
            raise InputError(f"{recipe} exists and is not the demo's. Name another folder.")
        return recipe
    for split, count in _PICTURES.items():
        rows = [row for number in range(count) for row in _draw(data, f"{split}-{number:02d}")]
        LocalPath(data / f"{split}.jsonl").write("".join(json.dumps(row) + "\n" for row in rows).encode())
    LocalPath(recipe).write(files(__package__).joinpath("demo.yaml").read_bytes())
    return recipe


def _draw(folder: Path, name: str) -> list[dict[str, object]]:
    """One picture, a crop of each square, and a row for each. Squares 0 and 1 share a row, as do 2 and 3."""
    choose = random.Random(name)
    colours, numbers = choose.sample(list(COLOURS), 4), choose.sample(range(10, 100), 4)
    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    draw, font, half = ImageDraw.Draw(picture), ImageFont.load_default(96), _SIDE // 2
    cells = [(x, y, x + half, y + half) for y in (0, half) for x in (0, half)]
    for (left, top, right, bottom), colour, number in zip(cells, colours, numbers, strict=True):
        draw.rectangle((left + 24, top + 24, right - 24, bottom - 24), fill=COLOURS[colour])
        ink = "black" if colour == "yellow" else "white"
        draw.text((left + half // 2, top + half // 2), str(number), fill=ink, font=font, anchor="mm")

    def save(image: Image.Image, file: str) -> str:
        content = io.BytesIO()
        image.save(content, "PNG")
        LocalPath(folder / file).write(content.getvalue())
        return file

    whole = save(picture, f"images/{name}.png")
    return [
        {
            "id": f"{name}-{colour}",
            "image": whole,
            "question": f"What number is beside the {colour} square, in the same row?",
            "answer": str(numbers[place ^ 1]),
            "teacher_images": [save(picture.crop(cells[place ^ 1]), f"crops/{name}-{colour}.png")],
        }
        for place, colour in enumerate(colours)
    ]
