import random

import pytest

from stillhouse.data.split import split_off
from stillhouse.errors import InputError
from stillhouse.store import locate
from tests.support.data import jsonl, samples, scan
from tests.support.rows import inline, png


def row(number):
    """Pictures are shared by three rows, and so are questions without one."""
    if number % 2:
        return {"id": number, "question": f"q{number // 6}", "answer": number}
    return {"id": number, "image": inline(png(number // 6)), "question": f"q{number}", "answer": "A"}


def split(folder, rows, share, name="rows.jsonl"):
    (folder / name).write_bytes(jsonl(rows))
    return split_off(scan(folder / name), share)


def ids(data):
    return {int(sample.id) for sample in samples(data)}


def test_held_out_rows_stay_held_out_as_the_data_and_the_share_grow(tmp_path):
    train, held_out = split(tmp_path, map(row, range(300)), 0.25)
    assert sorted([*ids(train), *ids(held_out)]) == list(range(300))
    assert 45 < len(held_out) == len(ids(held_out)) < 105
    assert not {(n % 2, n // 6) for n in ids(train)} & {(n % 2, n // 6) for n in ids(held_out)}
    grown = list(map(row, random.Random(0).sample(range(400), 400)))
    assert {n for n in ids(split(tmp_path, grown, 0.25, "moved.jsonl")[1]) if n < 300} == ids(held_out)
    assert ids(split(tmp_path, grown, 0.4, "moved.jsonl")[1]) > ids(held_out)


def test_no_picture_is_on_both_sides_and_failed_rows_count_once(tmp_path):
    pair = [{"images": [inline(png(n)), inline(png(n + 1))], "question": "Q", "answer": "A"} for n in range(70)]
    hinted = [row(6 * n) | {"teacher_images": inline(png(n + 7))} for n in range(30)]
    for name, rows in {"a.jsonl": [{"question": "Q"}, *pair], "b.jsonl": hinted}.items():
        (locate(str(tmp_path)) / f"data/{name}").write(jsonl(rows))
    train, held_out = sides = split_off(scan(tmp_path / "data"), 0.1)
    pictures = [{picture.digest for sample in samples(side) for picture in sample.pictures} for side in sides]
    assert all(pictures)
    assert not pictures[0] & pictures[1]
    assert (len(train.failures), len(held_out.failures)) == (1, 0)
    assert not {block.digest for block in train.blocks} & {block.digest for block in held_out.blocks}
    for side in sides:
        assert side.facts()["row"].to_pylist() == [sample.origin.row for sample in samples(side)]
        assert sum(block.hinted for block in side.blocks) == sum(sample.has_hints for sample in samples(side))


def test_a_share_that_leaves_a_side_empty_is_refused(tmp_path):
    with pytest.raises(InputError, match="Rows with a picture or audio in common stay together"):
        split(tmp_path, map(row, (0, 2, 4)), 0.5)
