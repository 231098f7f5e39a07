"""What all kinds of table have in common."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, Protocol

from stillhouse.errors import InputError, RowError
from stillhouse.store import StorePath

BLOCK_ROWS = 64
MAX_ROW_BYTES = 256 << 20
BUFFER_BYTES = 1 << 20
NOT_UTF8 = "The row is not UTF-8. Save the file as UTF-8."
_EXTENT_BYTES = 32 << 20

Row = tuple[int, dict[str, Any] | RowError]
"""A row's number, counted from 1, and its cells or what is wrong with it."""


@dataclass(frozen=True)
class Extent:
    """A stretch of a file that can be read by itself: row groups of Parquet, bytes of text."""

    first_row: int
    start: int
    stop: int


class Table(Protocol):
    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        """Every extent in order, with its rows."""

    def rows(self, extent: Extent) -> Iterator[Row]: ...


def every_row(table: Table) -> Iterator[Row]:
    return (row for _, rows in table.scan() for row in rows)


def open_text(path: StorePath) -> "BufferedReader[Any]":
    """The bytes of a text file, from after its byte-order mark."""
    file = BufferedReader(path.open(), BUFFER_BYTES)
    start = file.peek(3)[:3]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        file.close()
        raise InputError(f"{path} is UTF-16. Save it as UTF-8.")
    file.read(3 if start == codecs.BOM_UTF8 else 0)
    return file


def refuse_long(size: int, row: str) -> None:
    if size > MAX_ROW_BYTES:
        raise InputError(f"{row} is longer than {MAX_ROW_BYTES >> 20} MiB. Refer to large pictures by path.")


def in_extents[T](records: Iterable[tuple[Extent, T]]) -> Iterator[tuple[Extent, list[T]]]:
    """Joins the extents of single rows into those of a block, or of fewer rows where they are large."""
    first, batch = None, []
    for place, record in records:
        first = first or place
        batch.append(record)
        joined = Extent(first.first_row, first.start, place.stop)
        if len(batch) == BLOCK_ROWS or joined.stop - joined.start >= _EXTENT_BYTES:
            yield joined, batch
            first, batch = None, []
    if batch:
        yield joined, batch
