from pathlib import Path

import pytest

from stillhouse.data.formats import parse_row
from stillhouse.errors import InputError, RowError
from stillhouse.recipe.data import Source
from stillhouse.store import LocalPath
from tests.support.data import delimited, jsonl, parquet, samples, scan, spelt
from tests.support.rows import png


def read(row, **source):
    return spelt(parse_row(row, Source(path="x", format="pairs", **source), LocalPath(Path("/data")), hints=False))


@pytest.mark.parametrize(
    ("row", "source", "expected"),
    [
        ({"query": "a", "target": "b.png"}, {}, ["query: a", "target: [b.png]"]),
        ({"query_text": "see a.png", "target": 7}, {}, ["query: see a.png", "target: 7"]),
        ({"query": "2.0 m", "target": 2.0, "negative": " -3.0"}, {}, ["query: 2.0 m", "target: 2", "negative: -3"]),
        (
            {"query": "a", "target": "b", "negative_text": "c", "negative_image": "d", "negative_image_1": "e"},
            {},
            ["query: a", "target: b", "negative: [d]c", "negative: [e]"],
        ),
        (
            {"query": "a", "target": "b", "Negative_0": "c", "wrong": "d"},
            {"columns": {"negative_7": "wrong"}},
            ["query: a", "target: b", "negative: c", "negative: d"],
        ),
        ({"query": "[1, 2]", "target": "{a}"}, {}, ["query: [1, 2]", "target: {a}"]),
        (
            {"caption": "a", "image": "123"},
            {"columns": {"query": "caption", "target": "image"}, "prompt": "Find:"},
            ["query: Find:\na", "target: [123]"],
        ),
        (
            {"query": "a", "query_image": "q", "target": ["b", "1.png", "2.png"], "target_instruction": "As:"},
            {},
            ["query: [q]a", "target: [1.png][2.png]As:\nb"],
        ),
        (
            {"query": "a.png", "instruction": "Name it", "target": "b", "negatives": ["c", "", {"image": "d"}]},
            {"prompt": "unused"},
            ["query: [a.png]Name it", "target: b", "negative: c", "negative: [d]"],
        ),
        (
            {"anchor": "a", "positive": "b", "negative_1": None, "negative_2": "c", "candidates": ["d"]},
            {},
            ["query: a", "target: b", "negative: c", "candidate: d"],
        ),
        (
            {"qry": "<|image_1|>\nWhat?", "qry_image_path": "a.jpg", "pos_text": "b", "pos_image_path": ""}
            | {"neg_text": "", "neg_image_path": ""},
            {},
            ["query: [a.jpg]\nWhat?", "target: b"],
        ),
        (
            {"qry": "a", "qry_image_path": "", "pos_text": "It is <|image_1|>.", "pos_image_path": "b"}
            | {"hard_neg_text": ["c", ""], "hard_neg_image_path": ["", "d"], "neg_text": "e", "neg_image_path": "f"},
            {},
            ["query: a", "target: It is [b].", "negative: [f]e", "negative: c", "negative: [d]"],
        ),
        (
            {"qry_text": "a", "qry_img_path": "", "tgt_text": ["<|image_1|>x"] * 2, "tgt_img_path": ["b", "c"]},
            {},
            ["query: a", "target: [b]x", "candidate: [c]x"],
        ),
    ],
)
def test_rows(row, source, expected):
    assert read(row, **source) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "a", "target": " "}, "no target"),
        ({"query": "a", "target": None, "positive": "b"}, "no target"),
        ({"target": "a", "instruction": "b"}, "no query"),
        ({"query": "a", "target": ["b", "c"]}, "holds 2 texts"),
        ({"query": "a", "target": "b", "image": "c.png"}, "{FIELD: image}"),
        ({"query": "a", "target": "b", "candidates": "c|d"}, "must be a list"),
        ({"query": "a", "target": "b", "candidates": None}, "must be a list"),
        ({"query": "a", "target": "b.mp4"}, "names a video"),
        ({"query": "a", "target": {"caption": "b", "image": "c"}}, "the keys caption, image"),
        ({"qry": "<|image_1|>", "pos_text": "b"}, "1 <|image_1|> markers and 0 pictures"),
        ({"qry": "a", "tgt_text": ["b", "c"], "tgt_img_path": [""]}, "tgt_text has 2 entries"),
        ({"qry": "a", "tgt_text": ["", "c"]}, "no target"),
    ],
)
def test_what_would_be_misread_is_refused(row, message):
    with pytest.raises(RowError) as refusal:
        read(row)
    assert message in str(refusal.value)


def test_every_kind_of_file_gives_the_same_rows(tmp_path):
    (tmp_path / "a.png").write_bytes(png(1))
    rows = [{"query": {"text": "it's é", "image": "a.png"}, "target": "b, c", "negatives": ["a.png", "d"]}]
    for name, write in {"a.jsonl": jsonl, "a.parquet": parquet, "a.csv": delimited}.items():
        (tmp_path / name).write_bytes(write(rows))
        [sample] = samples(scan(tmp_path / name, format="pairs"))
        assert spelt(sample) == ["query: [a.png]it's é", "target: b, c", "negative: [a.png]", "negative: d"]


def test_a_file_without_a_side_names_its_columns(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"caption": "a", "target": "b"}]))
    with pytest.raises(InputError, match=r"no column 'query'.*caption, target.*columns: \{query: \.\.\.\}\."):
        scan(tmp_path / "a.jsonl", format="pairs")
