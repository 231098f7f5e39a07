"""A JSON file of rows: an array, objects one after another, or either an array or rows by id under `data`."""

from collections.abc import Iterable, Iterator
from io import BytesIO

from stillhouse.data.tables.base import Extent, Row, in_extents, open_text
from stillhouse.data.tables.json_cursor import Cursor, key_of
from stillhouse.data.tables.json_lines import parse_object
from stillhouse.store import StorePath

_Item = tuple[str | None, bytes]
"""A row's id, where rows are keyed by it, and its text."""
_CLOSING = {"[": "]", "{": "}"}


class JsonDocument:
    def __init__(self, path: StorePath) -> None:
        self._path = path

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        for extent, items in in_extents(self._items()):
            yield extent, _parse(items, extent.first_row)

    def rows(self, extent: Extent) -> Iterator[Row]:
        cursor = Cursor(BytesIO(self._path.read((extent.start, extent.stop))), self._path)
        return _parse((_item(cursor) for _ in _to_the_end(cursor)), extent.first_row)

    def _items(self) -> Iterator[tuple[Extent, _Item]]:
        with open_text(self._path) as file:
            first = file.tell()
            is_wrapped = _is_wrapped(Cursor(file, self._path))
            file.seek(first)
            cursor = Cursor(file, self._path)
            for number, _ in enumerate(_under_data(cursor) if is_wrapped else _at_the_top(cursor), 1):
                start, item = cursor.offset, _item(cursor)
                yield Extent(number, start, cursor.offset), item
            if cursor.peek():
                raise cursor.error("More follows the end of the rows")


def _is_wrapped(cursor: Cursor) -> bool:
    for _ in cursor.items("}") if cursor.skip("{") else ():
        if cursor.key() == "data":
            if cursor.skip("{") and cursor.peek() == '"':
                return bool(cursor.key()) and cursor.peek() == "{"
            return cursor.skip("[") and cursor.peek() == "{"
        cursor.value()
    return False


def _under_data(cursor: Cursor) -> Iterator[None]:
    cursor.skip("{")
    for _ in cursor.items("}"):
        if cursor.key() == "data" and (opening := cursor.peek()) in _CLOSING:
            cursor.skip(opening)
            yield from cursor.items(_CLOSING[opening])
        else:
            cursor.value()


def _at_the_top(cursor: Cursor) -> Iterator[None]:
    return cursor.items("]") if cursor.skip("[") else _to_the_end(cursor)


def _to_the_end(cursor: Cursor) -> Iterator[None]:
    while cursor.peek():
        yield
        cursor.skip(",")


def _item(cursor: Cursor) -> _Item:
    text = cursor.value()
    if text[:1] == b'"' and cursor.skip(":"):
        return key_of(text), cursor.value()
    return None, text


def _parse(items: Iterable[_Item], first_row: int) -> Iterator[Row]:
    for number, (key, text) in enumerate(items, first_row):
        row = parse_object(text, "Write each row as an object of its columns.")
        yield number, row | {"id": key} if key is not None and isinstance(row, dict) else row
