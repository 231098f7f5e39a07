import json
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data.tables import TABLES, base, json_cursor
from stillhouse.errors import InputError
from stillhouse.store import LocalPath
from tests.support.data import delimited, jsonl, parquet, reasons, samples, scan, spelt
from tests.support.rows import inline, png

ROWS = [{"id": str(i), "question": f'is "{i}", é\nor; not?', "answer": f"a{i}"} for i in range(70)]
WRITERS = {
    "lines.jsonl": jsonl,
    "lines.json": jsonl,
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows, "more": [{}]}).encode(),
    "keyed.json": lambda rows: json.dumps({"meta": {}, "data": {row["id"]: row for row in rows}}).encode(),
    "commas.csv": lambda rows: delimited(rows, lineterminator="\n"),
    "semicolons.csv": lambda rows: delimited(rows, delimiter=";", lineterminator="\n"),
    "tabs.tsv": lambda rows: delimited(rows, delimiter="\t", lineterminator="\n"),
    "columns.parquet": parquet,
}
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0") | st.sampled_from('",;\t\n\\[]{}:'), max_size=12)


@given(st.lists(TEXT, min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 40))
def test_every_table_gives_back_what_was_written_in_one_pass_and_by_extent(texts, block, buffer):
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    small = patch.object(base, "BLOCK_ROWS", block), patch.object(json_cursor, "BUFFER_BYTES", buffer)
    with TemporaryDirectory() as folder, small[0], small[1]:
        for name, write in WRITERS.items():
            (path := Path(folder, name)).write_bytes(write(rows))
            scanned = [(extent, list(found)) for extent, found in TABLES[path.suffix](LocalPath(path)).scan()]
            assert [row for _, found in scanned for _, row in found] == rows, name
            assert all(list(TABLES[path.suffix](LocalPath(path)).rows(extent)) == found for extent, found in scanned)


@given(st.sampled_from(sorted(WRITERS)), st.integers(0, 300), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_table_gives_rows_or_a_message(name, place, cut, inserted):
    content = WRITERS[name](ROWS[:3])
    with TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content[:place] + inserted + content[place + cut :])
        try:
            numbers = [number for number, _ in base.every_row(TABLES[path.suffix](LocalPath(path)))]
        except InputError as error:
            assert name in str(error)
        else:
            assert numbers == sorted(set(numbers))


@pytest.mark.parametrize("name", WRITERS)
def test_the_kind_of_file_and_the_way_windows_saves_it_do_not_change_the_blocks(store, name):
    (store / "clean.jsonl").write(jsonl(ROWS))
    content = WRITERS[name](ROWS)
    if not name.endswith("parquet"):
        content = b"\xef\xbb\xbf" + content.replace(b"question", b"Question").replace(b"\n", b"\r\n") + b"\r\n\r\n"
    (store / name).write(content)
    data, clean = scan(store / name), scan(store / "clean.jsonl")
    assert [block.digest for block in data.blocks] == [block.digest for block in clean.blocks]
    assert [(sample.id, sample.turns) for sample in samples(data)] == [(s.id, s.turns) for s in samples(clean)]


def test_cells_of_a_spreadsheet(tmp_path):
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(png(0))
    lines = [
        "image, question, answer,",
        "\"['a.png', 'b.png']\", q, 007,",
        ",,,",
        '"[""b.png""]","two\nlines",NA,',
        ",text only,1.50,",
        "a.png,one, two,three,four",
        "a.png,short",
        "a.png,caf\xe9,x,",
    ]
    (tmp_path / "a.csv").write_bytes("\n".join(lines).encode("latin-1"))
    data = scan(tmp_path / "a.csv")
    assert [(sample.origin.row, spelt(sample)) for sample in samples(data)] == [
        (2, ["user: [a.png][b.png]q", "assistant: 007"]),
        (4, ["user: [b.png]two\nlines", "assistant: NA"]),
        (6, ["user: text only", "assistant: 1.50"]),
    ]
    assert [(f.row, f.reason[:20]) for _, f in data.failures] == [
        (7, "The row has 5 cells,"),
        (8, "The row has 2 cells,"),
        (9, "The row is not UTF-8"),
    ]


def test_files_that_were_joined_end_to_end(tmp_path):
    (tmp_path / "a.csv").write_bytes(2 * (b"\xef\xbb\xbf" + delimited(ROWS[:2])))
    assert [sample.id for sample in samples(scan(tmp_path / "a.csv"))] == ["0", "1", "0", "1"]


def test_a_cell_may_hold_a_large_picture(tmp_path):
    picture = png(0) + bytes(200_000)
    (tmp_path / "a.tsv").write_bytes(delimited([ROWS[0] | {"image": inline(picture)}], delimiter="\t"))
    assert samples(scan(tmp_path / "a.tsv"))[0].pictures[0].data == picture


def test_an_item_that_is_no_row_fails_alone(tmp_path):
    (tmp_path / "a.json").write_text('[{"question": "q", "answer": 1.50}, null, 7,]')
    data = scan(tmp_path / "a.json")
    assert [sample.turns[-1].text for sample in samples(data)] == ["1.50"]
    assert [reason[:28] for reason in reasons(data)] == ["The row is not a JSON object"] * 2


def test_a_file_of_endless_brackets_gets_a_message(tmp_path):
    (tmp_path / "a.json").write_text("[" * 1_000_000)
    with pytest.raises(InputError, match="nested too deeply"):
        scan(tmp_path / "a.json")


@pytest.mark.parametrize("column", ["question", "answer", "image", "messages", "notes"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_a_cell_nested_deeper_than_python_recurses_costs_at_most_its_row(tmp_path, column, opening, closing):
    good = '{"question": "q", "answer": "a"}'
    (tmp_path / "a.jsonl").write_text(f'{good}\n{good[:-1]}, "{column}": {opening * 3000}1{closing * 3000}}}\n')
    data = scan(tmp_path / "a.jsonl")
    assert len(list(samples(data))) + len(reasons(data)) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"a": 1}\n{"a": 2}]', "line 3 is not valid JSON: Expecting ','"),
        ("a.json", b'[{"a": 1},\n{"a": "cut', "line 2 is not valid JSON: Unterminated"),
        ("a.json", b"[{}] [{}]", "More follows"),
        ("a.json", b'{"annotations": [{"question": "q", "answer": "a"}]}', "Its columns are: annotations"),
        ("a.json", b'[{"a": "' + b"x" * 20000 + b'"}]', "a row is longer than"),
        ("a.csv", b'question,answer\nq,"' + b"x\n" * 10000, "row 2 is longer than"),
        ("a.parquet", parquet([{"question": "x" * 20000}]), "a row from 1 on is longer than"),
        ("a.csv", b'question,answer\n"a" b,c\n', "row 2 has a quote"),
        ("a.csv", b"question,answer,answer\nq,a,b\n", "2 columns named 'answer'"),
        ("a.csv", "question,answer\nq,a".encode("utf-16"), "UTF-16"),
        ("a.csv", b"Results,\nquestion,answer\nq,a", "remove any title"),
        ("a.csv", b"question,answer\n", "holds no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_get_one_message(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(base, "MAX_ROW_BYTES", 10000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        scan(tmp_path / name)


@pytest.mark.parametrize("name", ["array.json", "keyed.json", "commas.csv"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    (path := tmp_path / name).write_bytes(WRITERS[name]([{"id": str(i), "a": "x" * 10_000} for i in range(2000)]))
    tracemalloc.start()
    count = sum(1 for _ in base.every_row(TABLES[path.suffix](LocalPath(path))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < 8e6
