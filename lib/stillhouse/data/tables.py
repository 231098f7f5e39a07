"""Parquet and JSON Lines files as streams of rows, readable again from the start of any extent."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, BinaryIO, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.errors import InputError, RowError, first_line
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
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), extent.first_row)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._path.open() as stream:
                file = pq.ParquetFile(stream, metadata=self._metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                self._metadata = file.metadata
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{self._path} is not readable Parquet ({first_line(error)}). Write or copy it again."
            ) from error


class JsonLines:
    def __init__(self, path: StorePath) -> None:
        self._path = path

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        first_row, start = 1, 0
        with BufferedReader(self._path.open(), _BUFFER_BYTES) as file:
            if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise InputError(f"{self._path} is UTF-16. Save it as UTF-8.")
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
