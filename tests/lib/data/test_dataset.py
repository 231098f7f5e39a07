import json
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stillhouse.data.dataset import Dataset
from stillhouse.data.facts import Size
from stillhouse.data.files import Reading
from stillhouse.data.index import Inspector, Shelf
from stillhouse.data.plan import Plan
from stillhouse.data.tables import base
from stillhouse.errors import InputError
from stillhouse.recipe.data import Source
from stillhouse.store import locate
from tests.support.data import jsonl, parquet, samples, scan
from tests.support.rows import png

ROWS = [{"id": str(i), "question": f"q{i}", "answer": f"a{i}"} for i in range(150)]


@pytest.mark.parametrize("group", [None, 1, 50, 100, 1000])
def test_reading_in_order_and_picking_give_the_same_usable_rows(store, group):
    rows = [row | {"answer": None} if row["id"] in ("3", "70") else row for row in ROWS]
    path = store / ("rows.parquet" if group else "rows.jsonl")
    path.write(parquet(rows, row_group_size=group) if group else jsonl(rows))
    data = scan(path)
    expected = [(row["id"], number) for number, row in enumerate(rows, 1) if row["answer"]]
    assert [(sample.id, sample.origin.row) for sample in samples(data)] == expected
    assert [failure.row for _, failure in data.failures] == [4, 71]
    pick, plan = data.picker(), Plan([segment.usable for segment in data.segments], 1000, 0)
    assert sorted((pick(*place) for place in plan.picks(1)), key=lambda s: s.origin.row) == samples(data)


def test_folders_globs_and_limits(store):
    for name, rows in {"d/a.jsonl": ROWS[:2], "d/sub/b.jsonl": ROWS[2:5], "d/.hidden/c.jsonl": ROWS}.items():
        (store / name).write(jsonl(rows))
    (store / "d/README.md").write(b"")
    found = {pattern: len(scan(f"{store}/{pattern}")) for pattern in ("d", "d/*.jsonl", "d/**/*.jsonl", "d/s?b")}
    assert found == {"d": 5, "d/*.jsonl": 2, "d/**/*.jsonl": 5, "d/s?b": 3}
    assert [[s.id for s in samples(scan(store / "d", limit=n))] for n in (1, 2, 3)] == [
        ["0"],
        ["0", "1"],
        ["0", "1", "2"],
    ]


def test_a_folder_with_data_that_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("a.jsonl", "b.xlsx"):
        (tmp_path / "d" / name).write_bytes(jsonl(ROWS))
    with pytest.raises(InputError, match=r"takes in b\.xlsx"):
        scan(tmp_path / "d")
    assert len(scan(tmp_path / "d/*.jsonl")) == 150


def test_parquet_answers_as_their_writer_meant_them(tmp_path):
    labels = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    columns = {"question": ["q"] * 2, "answer": pa.array([0.1, float("nan")], pa.float32()), "label": [1, -1]}
    pq.write_table(pa.table(columns, metadata=labels), tmp_path / "a.parquet")
    for column, expected in {"answer": ["0.1"], "label": ["dog"]}.items():
        data = scan(tmp_path / "a.parquet", columns={"answer": column})
        assert [sample.turns[-1].text for sample in samples(data)] == expected


def test_blocks_are_named_by_content_wherever_it_lies(store):
    (store / "pictures/a.png").write(png(0))
    (store / "by-path.jsonl").write(jsonl([ROWS[0] | {"image": "pictures/a.png"}]))
    (store / "embedded.parquet").write(parquet([ROWS[0] | {"image": {"bytes": png(0), "path": "gone.png"}}]))
    assert scan(store / "by-path.jsonl").digest == scan(store / "embedded.parquet").digest
    (store / "pictures/a.png").write(png(1))
    assert scan(store / "by-path.jsonl").digest != scan(store / "embedded.parquet").digest


def test_the_index_is_reused_until_a_file_or_a_picture_changes(store):
    path, inspected = store / "rows.jsonl", []
    path.write(jsonl([ROWS[0], ROWS[1] | {"image": "late.png"}]))
    assert [len(scan(path, inspected)) for _ in range(2)] == [1, 1]
    assert len(inspected) == 1
    (store / "late.png").write(png(0))
    data = scan(path)
    assert len(data) == 2
    path.write(jsonl(ROWS[:3]))
    assert len(scan(path)) == 3
    with pytest.raises(InputError, match="changed while"):
        samples(data)


def test_json_lines_as_windows_saves_them(tmp_path):
    (tmp_path / "clean.jsonl").write_bytes(jsonl(ROWS))
    (tmp_path / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + jsonl(ROWS).replace(b"\n", b"\r\n\r\n").rstrip())
    saved = scan(tmp_path / "saved.jsonl")
    assert saved.digest == scan(tmp_path / "clean.jsonl").digest
    assert [sample.origin.row for sample in samples(saved)] == list(range(1, 300, 2))


def test_numbers_keep_their_spelling_and_broken_lines_fail_alone(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(b'{"question": "q", "answer": 1.50}\n{broken\n[1]\n{"question": "\xe9"}\n')
    data = scan(tmp_path / "rows.jsonl")
    assert [sample.turns[-1].text for sample in samples(data)] == ["1.50"]
    assert [failure.row for _, failure in data.failures] == [2, 3, 4]


@pytest.mark.parametrize(
    ("name", "content", "source", "message"),
    [
        ("a.jsonl", jsonl([{"query": "q", "answer": "a"}]), {}, "no column 'question'. Its columns are: answer, query"),
        ("a.parquet", parquet(ROWS), {"columns": {"teacher_images": "crop"}}, "has no column 'crop'"),
        ("a.parquet", parquet(ROWS), {"columns": {"query": "question"}}, "unknown field 'query'"),
        ("a.parquet", parquet(ROWS)[:-20], {}, "not readable Parquet"),
        ("a.jsonl", jsonl(ROWS).decode().encode("utf-16"), {}, "UTF-16"),
        ("a.jsonl", b"", {}, "holds no rows"),
        ("a.jsonl", b"x" * 2000, {}, "row 1 is longer than"),
        ("a.jsonl", json.dumps(ROWS, indent=1).encode(), {}, "JSON array"),
        ("a.txt", b"question,answer", {}, "ends in one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_get_one_message(tmp_path, monkeypatch, name, content, source, message):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        scan(tmp_path / name, **source)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_rows_are_not_held_in_memory(tmp_path, name):
    """30 MB of rows, in Parquet as one row group, scanned and then picked at random."""
    rows = [{"question": os.urandom(5000).hex(), "answer": "a"} for _ in range(3000)]
    pages = {"write_batch_size": 16, "use_dictionary": False}
    (tmp_path / name).write_bytes(parquet(rows, **pages) if name.endswith("parquet") else jsonl(rows))
    arrow = []
    inspector = Inspector("any", lambda _: arrow.append(pa.total_allocated_bytes()) or Size(1, 1, {}))
    tracemalloc.start()
    data = Dataset.scan(
        "data.train", [Source(path=str(tmp_path / name))], Reading(hints=True), inspector, Shelf(locate(str(tmp_path)))
    )
    pick, plan = data.picker(), Plan([segment.usable for segment in data.segments], 100, 0)
    picked = sum(len([pick(*place) for place in plan.picks(step)]) for step in range(1, 31))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert picked == 3000
    assert peak + max(arrow) < 12e6
