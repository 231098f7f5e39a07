"""A row's cells under our field names, read as text or as pictures."""

import base64
import binascii
import math
import re
from decimal import Decimal
from typing import Any

from stillhouse.data.images import Picture
from stillhouse.data.sample import Image, Part, Text
from stillhouse.errors import InputError, RowError
from stillhouse.store import StorePath, locate

PICTURE_FIELDS = ("image", "images", "teacher_image", "teacher_images")
MARKER = "<image>"
_PICTURE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)


class Cells:
    def __init__(self, row: dict[str, Any], columns: dict[str, str | None], folder: StorePath, hints: bool) -> None:
        self._row = row
        self._cells = {column.strip().lower(): value for column, value in row.items()} | row
        self._columns = columns
        self._taken = {column.strip().lower() for column in columns.values() if column}
        self._folder = folder
        self._read = {field.lower() for field, column in columns.items() if column is None}
        self.wants_hints = hints

    def has_column(self, field: str) -> bool:
        return self._column(field) in self._cells

    def expects_pictures(self) -> bool:
        return self.has_column("image") or self.has_column("images")

    def get(self, field: str, default: Any = None) -> Any:
        """The cell, or the default where it is absent, null, NaN or empty."""
        column = self._column(field)
        self._read.add(column.strip().lower())
        value = self._cells.get(column)
        blank = isinstance(value, str) and not value.strip()
        if value is None or value == [] or blank or (isinstance(value, float) and math.isnan(value)):
            return default
        return value

    def unread(self) -> dict[str, Any]:
        """Cells that nothing asked for, and that the source does not ignore on purpose."""
        return {name: value for name, value in self._row.items() if name.strip().lower() not in self._read}

    def text(self, field: str, default: str | None = None) -> str:
        """Without a default, the cell is required."""
        value = self.get(field, default)
        if value is None:
            raise RowError(f"The row has no {field}.")
        return as_text(value, field)

    def images(self, *fields: str, privileged: bool = False) -> list[Image]:
        values: list[Any] = []
        for field in fields:
            value = self.get(field, [])
            values += value if isinstance(value, list) else [value]
        if privileged and not self.wants_hints:
            return []
        empty = (None, "", {"bytes": None, "path": None})
        return [Image(self.picture(value), privileged) for value in values if value not in empty]

    def hints(self) -> list[Part]:
        text = self.text("teacher_text", "")
        return [*self.images("teacher_image", "teacher_images", privileged=True), *([Text(text, True)] if text else [])]

    def picture(self, value: Any) -> Picture:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return Picture(value)
        if not isinstance(value, str) or "\0" in value:
            raise RowError("An image must be bytes, {bytes, path}, a path or a data: address.")
        try:
            if value.startswith("data:"):
                return Picture(base64.b64decode(value.partition(",")[2]))
            if "://" in value or value.startswith("/"):
                return Picture(locate(value))
        except (binascii.Error, ValueError, InputError) as error:
            raise RowError(f"An image cannot be loaded: {error}") from error
        return Picture(self._folder / as_text(value, "image path").replace("\\", "/"))

    def _column(self, field: str) -> str:
        column = self._columns.get(field, field)
        # With {teacher_images: images}, the student must not get that column under its own name.
        taken = field in PICTURE_FIELDS and field not in self._columns and field in self._taken
        if column is None or taken:
            return "\0"
        return column if column in self._cells else column.strip().lower()


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str | int | float | Decimal):
        raise RowError(f"The {field} must be text or a number, not {type(value).__name__}.")
    text = str(value)
    if re.search("[\ud800-\udfff]", text):
        raise RowError(f"The {field} holds half of a Unicode surrogate pair.")
    return text


def looks_like_picture(value: Any, by_name: bool) -> bool:
    """`by_name` also counts text that ends like a picture's file name."""
    if isinstance(value, list):
        return any(looks_like_picture(item, by_name) for item in value)
    if isinstance(value, dict):
        return "bytes" in value and looks_like_picture(value["bytes"] or value.get("path"), by_name=True)
    if isinstance(value, str):
        return value.startswith("data:image/") or (by_name and bool(_PICTURE_NAME.search(value)))
    return isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8", b"RIFF", b"GIF8", b"BM", b"II*"))
