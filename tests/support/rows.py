"""Seeded rows of every kind."""

import base64
import io

import numpy as np
from PIL import Image


def png(seed, size=(40, 30)):
    pixels = np.random.RandomState(seed).randint(0, 256, (3, 4, 3), dtype=np.uint8)
    return encoded(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST))


def encoded(image, kind="PNG", **options):
    output = io.BytesIO()
    image.save(output, kind, **options)
    return output.getvalue()


def inline(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def plain_rows(count, first=0):
    return [
        {
            "id": f"r{i}",
            "image": inline(png(i // 2)),
            "question": f"what is {i}?",
            "answer": ["red", "the square is green", "blue"][i % 3],
            "teacher_images": [inline(png(1000 + i, (20, 20)))],
        }
        for i in range(first, first + count)
    ]


def text(words):
    return {"type": "text", "text": words}


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


IMAGE = {"type": "image"}

# No, one and several pictures of different shapes; short and long answers; one and many turns.
MIXED = [
    {
        "messages": chat(("user", [IMAGE, text("what colour?")]), ("assistant", [text("red")])),
        "images": [png(1)],
        "teacher_images": [png(11, (25, 60))],
    },
    {
        "messages": chat(("user", [text("2 + 2?")]), ("assistant", [text("the square is 4, " * 12)])),
        "teacher_text": "it is four",
    },
    {
        "messages": chat(
            ("system", [text("be brief")]),
            ("user", [text("this "), IMAGE, text(" or "), IMAGE]),
            ("assistant", [text("12 é 漢")]),
            ("user", [IMAGE, text("and this?")]),
            ("assistant", [text("<think>green</think>\n<answer>blue</answer>")]),
        ),
        "images": [png(2, (90, 20)), png(3, (31, 64)), png(1)],
        "teacher_images": [png(12), png(13)],
    },
    {"messages": chat(("user", [IMAGE, text("again?")]), ("assistant", [text("7")])), "images": [png(1)]},
]


def as_json(rows):
    return [{k: list(map(inline, v)) if k.endswith("images") else v for k, v in row.items()} for row in rows]
