"""CSV and TSV. Every cell is text, and a row's number is that of its first line."""

import codecs
import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from io import BytesIO, TextIOWrapper
from itertools import islice
from typing import BinaryIO

from stillhouse.data.tables import base
from stillhouse.data.tables.base import NOT_UTF8, Extent, Row, in_extents, open_text, refuse_long
from stillhouse.errors import InputError, RowError
from stillhouse.store import StorePath

_DELIMITERS = ",\t;"
_MARK = codecs.BOM_UTF8.decode("latin-1")
_Record = tuple[int, list[str]]


class Delimited:
    def __init__(self, path: StorePath) -> None:
        self._path = path
        csv.field_size_limit(base.MAX_ROW_BYTES)  # The default is less than a picture in base64.

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        with open_text(self._path) as file:
            for extent, records in in_extents(islice(self._records(file, 1), 1, None)):
                yield extent, self._parse(records)

    def rows(self, extent: Extent) -> Iterator[Row]:
        file = BytesIO(self._path.read((extent.start, extent.stop)))
        return self._parse(record for _, record in self._records(file, extent.first_row))

    @cached_property
    def _dialect(self) -> tuple[str, bool]:
        """The delimiter, and whether a space follows it. Spreadsheets write `;` where `,` is the decimal mark."""
        with open_text(self._path) as file:
            header = b"".join(file.read(base.BUFFER_BYTES).lstrip(b"\r\n ").splitlines()[:1]).decode("latin-1")
        delimiter = max(_DELIMITERS, key=header.count)
        return delimiter, f"{delimiter} " in header

    @cached_property
    def _columns(self) -> list[str]:
        with open_text(self._path) as file:
            _, (_, cells) = next(self._records(file, 1))
        names = [cell.encode("latin-1").decode(errors="replace").strip() for cell in cells]
        for name, times in Counter(filter(None, names)).items():
            if times > 1:
                raise InputError(f"{self._path} has {times} columns named {name[:80]!r}. Give each its own name.")
        return [name or f"column {number}" for number, name in enumerate(names, 1)]

    def _records(self, file: BinaryIO, first_row: int) -> Iterator[tuple[Extent, _Record]]:
        """Those that are not blank. In Latin-1, a place in the text is a place in the file."""
        number, start = first_row, file.tell()
        stop, text = start, TextIOWrapper(file, "latin-1", newline="")

        def lines() -> Iterator[str]:
            nonlocal stop
            while line := text.readline(base.MAX_ROW_BYTES + 1):
                stop += len(line)
                refuse_long(stop - start, f"{self._path}, row {number}")
                yield line

        delimiter, is_spaced = self._dialect
        reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in reader:
                if any(cell.strip(" \t") for cell in cells):
                    yield Extent(number, start, stop), (number, cells)
                number, start = first_row + reader.line_num, stop
        except csv.Error as error:
            raise InputError(
                f"{self._path}, row {number} has a quote that does not end with its cell ({error}). "
                'Put such a cell in quotes as a whole, and write each quote in it twice: "a ""b"" c".'
            ) from None

    def _parse(self, records: Iterable[_Record]) -> Iterator[Row]:
        for number, cells in records:
            # Files that were joined end to end repeat their header.
            if [cell.removeprefix(_MARK).strip() for cell in cells] != self._columns:
                yield number, self._row(cells)

    def _row(self, cells: list[str]) -> dict[str, str] | RowError:
        columns = self._columns
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            return RowError(
                f"The row has {len(cells)} cells, and the first line names {len(columns)} columns. That line must "
                f"be the header, and a cell that holds {self._dialect[0]!r} or a line break needs double quotes."
            )
        try:
            texts = (cell.encode("latin-1").decode().replace("\r\n", "\n") for cell in cells)
            return dict(zip(columns, texts, strict=False))
        except UnicodeDecodeError:
            return RowError(NOT_UTF8)
