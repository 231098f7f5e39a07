"""JSON Lines. A row's number is its line's."""

import json
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import count
from typing import Any, BinaryIO

from stillhouse.data.tables import base
from stillhouse.data.tables.base import NOT_UTF8, Extent, Row, in_extents, open_text, refuse_long
from stillhouse.errors import InputError, RowError
from stillhouse.store import StorePath


class JsonLines:
    def __init__(self, path: StorePath) -> None:
        self._path = path

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        with open_text(self._path) as file:
            if file.peek(1)[:1] == b"[":
                raise InputError(f"{self._path} holds a JSON array. End its name in .json.")
            file.seek(0)  # A first line that holds only the byte-order mark counts towards its block.
            for extent, lines in in_extents(self._lines(file, 1)):
                yield extent, _parse(lines)

    def rows(self, extent: Extent) -> Iterator[Row]:
        file = BytesIO(self._path.read((extent.start, extent.stop)))
        return _parse(line for _, line in self._lines(file, extent.first_row))

    def _lines(self, file: BinaryIO, first_row: int) -> Iterator[tuple[Extent, tuple[int, bytes]]]:
        stop = file.tell()
        for number, line in zip(count(first_row), iter(lambda: file.readline(base.MAX_ROW_BYTES + 1), b"")):
            refuse_long(len(line), f"{self._path}, row {number}")
            stop += len(line)
            if not line.isspace():
                yield Extent(number, stop - len(line), stop), (number, line)


def _parse(lines: Iterable[tuple[int, bytes]]) -> Iterator[Row]:
    advice = "Write one JSON object a line, or end the file's name in .json."
    for number, line in lines:
        if line[:1] == b"{" or line.decode("utf-8-sig", "replace").strip():
            yield number, parse_object(line, advice)


def parse_object(text: bytes, advice: str) -> dict[str, Any] | RowError:
    try:
        row = json.loads(text.decode("utf-8-sig").strip(), parse_float=str)  # The answer 1.50 stays as it was written.
    except UnicodeDecodeError:
        return RowError(NOT_UTF8)
    except (ValueError, RecursionError) as error:
        return RowError(f"The row is not valid JSON ({error}). {advice}")
    return row if isinstance(row, dict) else RowError(f"The row is not a JSON object. {advice}")
