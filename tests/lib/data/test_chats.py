import base64
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stillhouse.data.formats import parse_row
from stillhouse.data.web import Web
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source
from stillhouse.store import LocalPath
from tests.support.data import spelt
from tests.support.rows import IMAGE, chat, encoded, png, text

FOLDER = LocalPath(Path("/data"))


def parse(row, hosts=(), **source):
    return parse_row(row, Source(path="x", **source), FOLDER, True, web=Web(hosts, FOLDER))


def said(*turns):
    return [{"from": role, "value": value} for role, value in turns]


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="<\n"), min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3), st.integers(0, 2))
def test_every_format_gives_the_same_turns(pairs, count):
    images = [f"{number}.png" for number in range(count)]
    plain = [turn for question, answer in pairs for turn in (("user", question), ("assistant", answer))]
    marked = [("user", "<image>" * count + pairs[0][0]), *plain[1:]]
    llava = [
        ("human", "<image>\n" * count + pairs[0][0]),
        *(({"user": "human"}.get(r, "gpt"), t) for r, t in plain[1:]),
    ]
    typed = [("user", [*[IMAGE] * count, text(pairs[0][0])]), *((role, [text(words)]) for role, words in plain[1:])]
    rows = [
        {"messages": chat(*marked)},
        {"messages": chat(*typed)},
        {"Messages": json.dumps(chat(*plain))},
        {"messages": str(chat(*marked))},
        {"conversations": said(*llava)},
        {"conversations": chat(*marked)},
        {"conversations": {"from": [role for role, _ in llava], "value": [words for _, words in llava]}},
        {"conversations": [{"user": question, "assistant": answer} for question, answer in pairs]},
        {"conversation": [{"human": question, "assistant": answer} for question, answer in pairs]},
        {"prompt": chat(*typed[:-1]), "completion": chat(typed[-1])},
        {"prompt": pairs[-1][0], "completion": pairs[-1][1], "history": pairs[:-1]},
        {"query": pairs[-1][0], "response": pairs[-1][1], "history": json.dumps(pairs[:-1])},
        {"instruction": pairs[-1][0], "input": "", "output": pairs[-1][1], "history": pairs[:-1]},
    ]
    expected = [f"{role}: {words}" for role, words in plain]
    expected[0] = f"user: {''.join(f'[{name}]' for name in images)}{pairs[0][0]}"
    assert [spelt(parse(row | {"images": images})) for row in rows] == [expected] * len(rows)


FIELDS = "messages conversations conversation prompt completion query response history instruction input output answer"
FIELDS += " question image video videos objects system image_ids in_context"
KEYS = "role content from value type text image video url human assistant weight ref bbox bytes path"
LEAVES = st.sampled_from(
    [
        None,
        0,
        1.5,
        True,
        b"x",
        "",
        "user",
        "assistant",
        "text",
        "image",
        "video",
        "<image>",
        "<bbox>",
        "a.png",
        "[",
        "//",
    ]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner), max_leaves=6
)


@given(st.lists(st.tuples(st.sampled_from(FIELDS.split()), VALUES), max_size=3))
def test_any_cell_gives_a_sample_or_a_cause(cells):
    turns = chat(("user", "<bbox>"), ("assistant", "A"))
    for row in ({"messages": turns}, {"prompt": "Q", "completion": "A"}, {"instruction": "Q", "answer": "A"}, {}):
        for change in (dict(cells), {"conversations": [turns[0], *({"role": "gpt", "value": v} for _, v in cells)]}):
            try:
                assert parse(row | change, boxes="pixels").turns[-1].role == "assistant"
            except RowError as error:
                assert str(error)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": said(("human", "Q\n<image>"), ("gpt", 6)), "image": "a.png"}, "Q[a.png]|6"),
        ({"conversations": said(("human", "is <image>\na tag?"), ("gpt", "<image>"))}, "is <image>\na tag?|<image>"),
        ({"query": "1<img>a.png</img>2", "response": "A"}, "1[a.png]2|A"),
        ({"query": "is <img>this</img> HTML?", "response": "[1]"}, "is <img>this</img> HTML?|[1]"),
        ({"instruction": "Add", "input": "1, 2", "output": 3}, "Add\n1, 2|3"),
        ({"question": "Q", "answer": "A", "prompt": "P", "completion": "C"}, "Q|A"),
        ({"instruction": "Q", "answer": "A", "image": "a.png"}, "[a.png]Q|A"),
        ({"messages": chat(("assistant", "1<image>2<image>3")), "images": ["a.png", "b.png"]}, "1[a.png]|2|[b.png]|3"),
        (
            {"messages": chat(("user", "Q<video>"), ("assistant", "A")), "videos": [["a.png", "b.png"]]},
            "Q[a.png][b.png]|A",
        ),
        ({"conversations": said(("human", "<image>\nQ"), ("gpt", "A")), "video": "v.mp4"}, "[v.mp4][v.mp4]Q|A"),
        ({"question": "<video>Q", "answer": "A", "video": ["a.png", "b.png", "c.png"]}, "[a.png][c.png]Q|A"),
        ({"question": "<video>?", "answer": "A", "video": None, "image": "a.png"}, "[a.png]<video>?|A"),
        ({"messages": chat(("user", [{"type": "video", "video": "v.mp4"}]), ("assistant", "A"))}, "[v.mp4][v.mp4]|A"),
    ],
)
def test_rows_as_other_tools_write_them(row, expected):
    assert "|".join(line.partition(": ")[2] for line in spelt(parse(row, frames=2))) == expected


def test_openais_roles_and_parts():
    content = [
        {"type": "input_image", "image_url": "https://h.example/a.png?key=1"},
        {"type": "input_text", "text": "Q"},
    ]
    messages = chat(("developer", "S"), ("user", content), ("assistant", [{"type": "output_text", "text": "A"}]))
    sample = parse({"messages": [message | {"weight": 1} for message in messages]}, hosts=("h.example",))
    assert spelt(sample) == ["system: S", "user: [a.png]Q", "assistant: A"]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_base64_needs_no_prefix_in_either_alphabet(kind):
    data = encoded(Image.effect_noise((9, 9), 90).convert("RGB"), kind)
    for cell in (base64.b64encode(data), base64.urlsafe_b64encode(data).rstrip(b"="), base64.encodebytes(data)):
        assert parse({"image": cell.decode(), "question": "Q", "answer": "A"}).pictures[0].data == data
    assert (
        str(parse({"image": "/9j/" + "a" * 70 + ".jpg", "question": "Q", "answer": "A"}).pictures[0].path)[:4] == "/9j/"
    )


@pytest.mark.parametrize(
    ("boxes", "objects", "expected"),
    [
        ("pixels", {"bbox": [["10.4", 15, 20, 30]]}, "[10, 15, 20, 30]"),
        ("thousandths", {"bbox": [[10, 15]]}, "[250, 500]"),
        ("pixels", {"bbox": [[0.25, 0.5]], "bbox_type": "norm1"}, "[10, 15]"),
    ],
)
def test_objects_fill_their_markers(boxes, objects, expected):
    row = {"messages": chat(("user", "Find <ref-object>"), ("assistant", "<bbox>")), "images": [png(0, (40, 30))]}
    sample = parse(row | {"objects": objects | {"ref": ["<bbox>"]}}, boxes=boxes)
    assert [turn.text for turn in sample.turns] == ["Find <bbox>", expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "completion": None}, "no completion"),
        ({"query": "Q", "response": "A", "history": ["a", "b"]}, "history must be"),
        ({"conversations": said(("human", "Q"), ("observation", "O"))}, "role 'observation'"),
        ({"messages": [*chat(("user", "Q")), {"role": "assistant", "content": "A", "weight": 0}]}, "out of the loss"),
        ({"messages": chat(("user", "Draw"), ("assistant", "<image>")), "images": ["a.png"]}, "answers with a picture"),
        (
            {"messages": chat(("user", "<video><video>"), ("assistant", "A")), "videos": ["v.mp4"]},
            "2 places for videos",
        ),
        ({"messages": chat(("user", "Q"), ("assistant", "<bbox>")), "objects": {"bbox": [[1, 2]]}}, "set boxes"),
        ({"question": "Q", "answer": "A", "files": "['a.png']"}, "columns: {image: files}"),
        ({"question": "Q", "answer": "A", "clip": "v.mp4"}, "columns: {video: clip}"),
        ({"question": "Q", "answer": "A", "b64": base64.b64encode(png(0)).decode()}, "columns: {image: b64}"),
        ({"instruction": "Q", "answer": "A", "image_ids": ["a"]}, "mimicit.images_path"),
    ],
)
def test_rows_that_would_be_misread_say_why(row, message):
    with pytest.raises(RowError, match=message):
        parse(row)
