from pathlib import Path

import pytest

from stillhouse.data.formats import parse_row
from stillhouse.data.sample import Text
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source
from stillhouse.store import LocalPath
from tests.support.rows import IMAGE, chat, inline, png, text

THINKMORPH = {
    "pid": 7,
    "question": "Q",
    "answer": "A",
    "problem_image_0": {"bytes": b"problem", "path": None},
    "resoning_thought_0": "before",
    "reasoning_image_0": {"bytes": b"visual", "path": None},
    "resoning_thought_1": "after",
    "full_text_only_thought": "in words",
}


def read(row, **source):
    """Each turn as a line. [x] is a picture, and {x} is for the teacher alone."""

    def spelt(part):
        words = part.text if isinstance(part, Text) else f"[{part.picture.path or part.picture.data.decode()}]"
        return f"{{{words}}}" if part.privileged else words

    sample = parse_row(row, Source(path="x", **source), LocalPath(Path("/data")), hints=True)
    return [f"{turn.role}: {''.join(map(spelt, turn.parts))}" for turn in sample.turns]


def test_plain_rows():
    row = {"images": [b"a", "b.png", inline(b"c"), "s3://b/k"], "question": "Q", "answer": 0}
    assert read(row | {"teacher_images": {"bytes": b"crop"}, "teacher_text": "look"}, system="S") == [
        "system: S",
        "user: [a][/data/b.png][c][s3://b/k]Q{[crop]}{look}",
        "assistant: 0",
    ]


@pytest.mark.parametrize(
    ("question", "expected"), [("<image>\nQ", "Q"), ("Q\n<image>", "Q"), ("is <image> a tag?", "is <image> a tag?")]
)
def test_llava_markers_in_a_plain_question(question, expected):
    assert read({"image": b"a", "question": question, "answer": "A"})[0] == f"user: [a]{expected}"


def test_a_column_can_serve_as_a_hint():
    row = {"image": b"a", "Images": [b"crop"], "question": "Q", "answer": "A", "system": "S", "image_path": "a.png"}
    assert read(row, columns={"teacher_text": "answer", "teacher_images": "Images"}) == [
        "system: S",
        "user: [a]Q{[crop]}{A}",
        "assistant: A",
    ]


def test_columns_prompt_and_case():
    row = {"Picture": b"a", "Caption ": "C", "image": b"ignored", "question": None}
    assert read(row, columns={"image": "picture", "answer": "Caption"}, prompt="P") == ["user: [a]P", "assistant: C"]
    swapped = read({"question": "1", "answer": "2"}, columns={"question": "answer", "answer": "question"})
    assert swapped == ["user: 2", "assistant: 1"]


@pytest.mark.parametrize(
    ("content", "images"),
    [
        ("<image>Q", [b"a"]),
        ("Q", [b"a"]),
        ([IMAGE | {"text": None}, text("Q")], [b"a"]),
        ([{"type": "image", "image": {"bytes": b"a"}}, text("Q")], None),
        ([{"type": "image_url", "image_url": {"url": inline(b"a")}}, text("Q")], []),
    ],
)
def test_ways_to_place_a_picture_in_a_chat(content, images):
    row = {"messages": chat(("user", content), ("assistant", "A")), "images": images}
    assert read(row) == ["user: [a]Q", "assistant: A"]


def test_hints_end_the_first_user_turn_and_markers_without_pictures_are_text():
    row = {"messages": chat(("user", "<image>?"), ("assistant", "1"), ("user", "b"), ("assistant", "2"))}
    assert read(row | {"teacher_text": "h"}) == ["user: <image>?{h}", "assistant: 1", "user: b", "assistant: 2"]


def test_thinkmorph():
    assert read(THINKMORPH) == ["user: [problem]Q{[visual]}", "assistant: <think>in words</think>\n<answer>A</answer>"]
    assert read(THINKMORPH, interleaved=True) == [
        "user: [problem]Q",
        "assistant: <think>before</think>\n{[visual]}<think>after</think>\n<answer>A</answer>",
    ]
    more = THINKMORPH | {"full_text_only_thought": None, "reasoning_thought_2": "last", "reasoning_image_1": b"2nd"}
    assert read(more) == [
        "user: [problem]Q{[visual]}{[2nd]}",
        "assistant: <think>before after last</think>\n<answer>A</answer>",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "answer": " "}, "no answer"),
        ({"question": "Q", "answer": float("nan")}, "no answer"),
        ({"question": "Q", "answer": ["a"]}, "text or a number"),
        ({"question": "\ud800", "answer": "A"}, "surrogate"),
        ({"question": "Q", "answer": "A", "image": "http://127.0.0.1/a.png"}, "127.0.0.1 is not in data.web_hosts"),
        ({"question": "Q", "answer": "A", "img": "a.png"}, "columns: {image: img}"),
        ({"question": "Q", "answer": "A", "image": "a.png", "image_2": "b.png"}, "'image_2' holds pictures"),
        ({"question": "Q", "answer": "A", "image": "a.png", "crop": {"bytes": png(0)}}, "'crop' holds pictures"),
        ({"question": "<image> Q", "answer": "A", "image": None}, "more places"),
        ({"messages": chat(("user", "<image>Q"), ("assistant", "A")), "images": []}, "marks 1 places"),
        (
            {"question": "Q", "answer": "A", "audio": None, "messages": chat(("user", "<audio>Q"), ("assistant", "A"))},
            "1 places for audio",
        ),
        ({"messages": chat(("user", "Q"))}, "must end with the assistant"),
        ({"messages": chat(("user", "Q"), ("assistant", ""))}, "has no text"),
        ({"messages": chat(("tool", "Q"), ("assistant", "A"))}, "role 'tool'"),
        ({"messages": chat(("user", [IMAGE, IMAGE]), ("assistant", "A")), "image": b"a"}, "marks 2 places"),
        ({"messages": "hello"}, "list of"),
        ({"question": "Q", "answer": "A", "problem_image_0": b"a"}, "no thought"),
    ],
)
def test_unusable_rows_say_why(row, message):
    with pytest.raises(RowError, match=message):
        read(row)


@pytest.mark.parametrize("column", ["image", "img"])
def test_pictures_can_be_ignored_on_purpose(column):
    assert read({"question": "Q", "answer": "A", "img": "a.png"}, columns={column: None})[0] == "user: Q"
