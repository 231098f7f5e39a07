"""Seeded rows of every kind."""

import base64
import copy
import io

import av
import numpy as np
import soundfile
from PIL import Image


def png(seed, size=(40, 30)):
    pixels = np.random.RandomState(seed).randint(0, 256, (3, 4, 3), dtype=np.uint8)
    return encoded(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST))


def encoded(image, kind="PNG", **options):
    output = io.BytesIO()
    image.save(output, kind, **options)
    return output.getvalue()


def clip(frames, kind="mp4", codec="libx264", rotation=0, options=None):
    """Ten frames a second. Frame n is the grey 4n, with a white mark at the top left."""
    output = io.BytesIO()
    with av.open(output, "w", kind, container_options=options) as container:
        stream = container.add_stream(codec, rate=10)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.gop_size = 48, 32, "yuv420p", 12
        encoder.qmin, encoder.qmax, encoder.bit_rate = 2, 4, 500_000
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            image = Image.new("RGB", (48, 32), (4 * number,) * 3)
            image.paste("white", (0, 0, 16, 16))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return output.getvalue()


def tone(seed, seconds=0.3, rate=16000):
    """A seeded pitch that swells, in a little noise."""
    numbers, time = np.random.RandomState(seed), np.arange(round(seconds * rate)) / rate
    return 0.5 * time / seconds * np.sin(2 * np.pi * numbers.uniform(200, 3000) * time) + numbers.normal(
        0, 0.01, len(time)
    )


def sound(wave, rate=16000, kind="WAV", subtype=None):
    soundfile.write(output := io.BytesIO(), wave, rate, subtype, format=kind)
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


def pair_rows(count, first=0):
    """Text, pictures and both on either side, with no, one and two negatives. No item repeats."""

    def item(seed, kind):
        words, picture = f"{'the square is ' * (seed % 3)}{seed}", inline(png(seed))
        return [words, picture, {"text": words, "image": picture}][kind % 3]

    return [
        {
            "id": f"r{i}",
            "query": item(10 * i, i),
            "target": item(10 * i + 1, i // 2 + 1),
            "negatives": [item(10 * i + 2 + n, i + n) for n in range(i % 3)],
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


AUDIO = {"type": "audio"}

# The same rows with no, one and two clips, whose lengths end in different places of a token.
HEARD = copy.deepcopy(MIXED)
HEARD[1]["messages"][0]["content"].insert(0, AUDIO)
HEARD[2]["messages"][1]["content"].insert(2, AUDIO)
HEARD[2]["messages"][3]["content"].append(AUDIO)
HEARD[1]["audios"], HEARD[2]["audios"] = [sound(tone(1, 0.505))], [sound(tone(2, 0.1)), sound(tone(3, 0.733))]


def as_json(rows):
    return [{k: list(map(inline, v)) if k.endswith(("images", "audios")) else v for k, v in r.items()} for r in rows]
