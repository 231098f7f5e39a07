"""Parquet and JSON Lines files as streams of rows, readable again from the start of any extent."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, BinaryIO, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.errors import InputError, RowError, gist
from stillhouse.store import StorePath

BLOCK_ROWS = 64
MAX_LINE_BYTES = 256 << 20
_EXTENT_BYTES = 32 << 20
_BUFFER_BYTES = 1 << 20

Row = tuple[int, dict[str, Any] | RowError]
"""A row's number, counted from 1, and its cells or what is wrong with it."""


@dataclass(frozen=True)
class Extent:
    """A stretch of a file that can be read by itself: row groups of Parquet, bytes of JSON Lines."""

    first_row: int
    start: int
    stop: int


class Table(Protocol):
    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        """Every extent in order, with its rows."""

    def rows(self, extent: Extent) -> Iterator[Row]: ...


class Parquet:
    def __init__(self, path: StorePath) -> None:
        self._path = path
        self._metadata: Any = None

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        with self._open() as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        first_row, start, count = 1, 0, 0
        for stop, size in enumerate(sizes, 1):
            count += size
            if count >= BLOCK_ROWS or stop == len(sizes):
                extent = Extent(first_row, start, stop)
                yield extent, self.rows(extent)
                first_row, start, count = first_row + count, stop, 0

    def rows(self, extent: Extent) -> Iterator[Row]:
        with self._open() as file:
            # Small batches: a row group of pictures may not fit in memory, or in one Arrow array.
            batches = file.iter_batches(16, row_groups=range(extent.start, extent.stop), use_threads=False)
            labels = _class_labels(file.schema_arrow)
            rows = (row for batch in batches for row in _as_written(batch, labels).to_pylist())
            yield from enumerate(rows, extent.first_row)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._path.open() as stream:
                file = pq.ParquetFile(stream, metadata=self._metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                self._metadata = file.metadata
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{self._path} is not readable Parquet ({gist(error)}). Write or copy it again."
            ) from error


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """Hugging Face datasets stores a class as a number, and the names in the file's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}


def _as_written(batch: Any, labels: dict[str, list[str]]) -> Any:
    """Classes by name, and the float32 0.1 as 0.1 and not 0.10000000149."""
    for number, (name, column) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
        if pa.types.is_float32(column.type):
            batch = batch.set_column(number, name, column.cast(pa.string()).cast(pa.float64()))
        elif name in labels and pa.types.is_integer(column.type):
            names = dict(enumerate(labels[name]))
            batch = batch.set_column(number, name, pa.array(map(names.get, column.to_pylist()), pa.string()))
    return batch


class JsonLines:
    def __init__(self, path: StorePath) -> None:
        self._path = path

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        first_row, start = 1, 0
        with BufferedReader(self._path.open(), _BUFFER_BYTES) as file:
            if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise InputError(f"{self._path} is UTF-16. Save it as UTF-8.")
            if file.peek(8).lstrip(b"\xef\xbb\xbf")[:1] == b"[":
                raise InputError(f"{self._path} holds a JSON array. Write one JSON object a line.")
            while lines := self._next_lines(file, first_row):
                stop = start + sum(map(len, lines))
                yield Extent(first_row, start, stop), self._parse(lines, first_row)
                first_row, start = first_row + len(lines), stop

    def rows(self, extent: Extent) -> Iterator[Row]:
        return self._parse(self._path.read((extent.start, extent.stop)).split(b"\n"), extent.first_row)

    def _next_lines(self, file: BinaryIO, first_row: int) -> list[bytes]:
        lines: list[bytes] = []
        rows = size = 0
        while rows < BLOCK_ROWS and size < _EXTENT_BYTES and (line := file.readline(MAX_LINE_BYTES + 1)):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self._path}, row {first_row + len(lines)} is longer than {MAX_LINE_BYTES >> 20} MiB. "
                    "Write one JSON object a line, and refer to large pictures by path."
                )
            lines.append(line)
            rows += not line.isspace()
            size += len(line)
        return lines

    @staticmethod
    def _parse(lines: Iterable[bytes], first_row: int) -> Iterator[Row]:
        for number, line in enumerate(lines, first_row):
            try:
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                row = json.loads(text, parse_float=str)  # The answer 1.50 stays as it was written.
            except UnicodeDecodeError:
                row = RowError("The line is not UTF-8. Save the file as UTF-8.")
            except (ValueError, RecursionError) as error:
                row = RowError(f"The line is not valid JSON ({error}). Write one JSON object a line.")
            if not isinstance(row, dict | RowError):
                row = RowError("The line is not a JSON object. Write one JSON object a line.")
            yield number, row


TABLES: dict[str, type[Parquet | JsonLines]] = {
    ".parquet": Parquet,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
}
