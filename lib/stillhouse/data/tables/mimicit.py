"""MIMIC-IT's instructions, joined with the files that hold their images and their in-context examples."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from stillhouse.data.media import from_base64
from stillhouse.data.tables.base import Extent, Row, Table, every_row, open_text
from stillhouse.data.tables.json_cursor import Cursor
from stillhouse.data.tables.lookup import Lookup
from stillhouse.data.tables.parquet import Parquet
from stillhouse.data.video import evenly_spaced
from stillhouse.errors import InputError, RowError
from stillhouse.recipe.data import MimicIt
from stillhouse.store import Entry, StorePath, locate

_VIDEO_FRAMES = 32


class Joined:
    """Gives each row the cells `images` and `in_context`. A train configuration also chooses the rows."""

    def __init__(self, table: Table, settings: MimicIt, frames: int | None, key: str) -> None:
        self._table, self._settings, self._frames = table, settings, frames or _VIDEO_FRAMES
        images = _files(settings.images_path, f"{key}.mimicit.images_path")
        config = _files(settings.train_config_path, f"{key}.mimicit.train_config_path")
        self.companions = images + config
        self._images = _images(images) if images and settings.group != "TEXT_ONLY" else None
        self._contexts = Lookup(lambda: _members(config[0].path)) if config else None
        self._instructions = Lookup(lambda: _by_id(table))

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        return ((extent, self._joined(rows)) for extent, rows in self._table.scan())

    def rows(self, extent: Extent) -> Iterator[Row]:
        return self._joined(self._table.rows(extent))

    def _joined(self, rows: Iterable[Row]) -> Iterator[Row]:
        for number, row in rows:
            try:
                if isinstance(row, dict):
                    row = _in_lower_case(row)
                    if (context := self._context(row)) is None:
                        continue
                    row = self._with_images(row) | {"in_context": list(map(self._example, context))}
            except RowError as error:
                row = error
            yield number, row

    def _context(self, row: dict[str, Any]) -> list[str] | None:
        if not self._contexts:
            return _ids(row.get("rel_ins_ids"), "rel_ins_ids") if self._settings.populate_rel_ins else []
        listed = self._contexts.get(str(row.get("id")))
        return None if listed is None else _ids(_parsed(listed), "Its entry in the train configuration")

    def _example(self, name: str) -> dict[str, Any]:
        if not (text := self._instructions.get(name)):
            raise RowError(f"The in-context example {name!r} is not among the file's instructions.")
        row = json.loads(text)
        return self._with_images(row) if self._settings.group in (None, "IMAGE_TEXT_IN_CONTEXT") else row

    def _with_images(self, row: dict[str, Any]) -> dict[str, Any]:
        if not self._images:
            return row
        names, images = _ids(row.get("image_ids"), "image_ids"), []
        for name in evenly_spaced(names, self._frames) if self._settings.group == "VIDEO_TEXT" else names:
            if not (image := self._images.get(name)):
                raise RowError(f"The image {name!r} is not in {self._settings.images_path}, or is not base64 there.")
            images.append(image)
        return row | {"images": images}


def _in_lower_case(row: dict[str, Any]) -> dict[str, Any]:
    return {column.strip().lower(): cell for column, cell in row.items()}


def _by_id(table: Table) -> Iterator[tuple[str, bytes]]:
    rows = (_in_lower_case(row) for _, row in every_row(table) if isinstance(row, dict))
    return ((str(row.get("id")), json.dumps(row, default=str).encode()) for row in rows)


def _ids(value: Any, what: str) -> list[str]:
    if not isinstance(value, list | None):
        raise RowError(f"{what} must be a list of ids.")
    return list(map(str, value or ()))


def _files(path: str | None, key: str) -> tuple[Entry, ...]:
    """Large sets of images come as a folder of Parquet files."""
    if not path:
        return ()
    place = locate(path)
    found = [entry] if (entry := place.stat()) else [e for e in place.list() if e.path.name.endswith(".parquet")]
    if not found:
        raise InputError(f"{key}: {path} does not exist. Fix the path.")
    return tuple(sorted(found, key=lambda entry: str(entry.path)))


@lru_cache(16)
def _images(files: tuple[Entry, ...]) -> Lookup:
    """Several sources often name the same images."""

    def pairs() -> Iterator[tuple[str, bytes]]:
        for path in (file.path for file in files):
            texts = _in_parquet(path) if path.name.endswith(".parquet") else _in_json(path)
            for name, text in texts:
                with suppress(RowError):  # Only the rows that name this image fail.
                    yield name, from_base64(str(text))

    return Lookup(pairs)


def _in_json(path: StorePath) -> Iterator[tuple[str, Any]]:
    return ((name, _parsed(text)) for name, text in _members(path))


def _in_parquet(path: StorePath) -> Iterator[tuple[str, Any]]:
    for _, row in every_row(Parquet(path)):
        assert isinstance(row, dict)
        # pandas stores the index as one more column, the last.
        names = sorted((column for column in row if column != "base64"), key=lambda name: name in ("id", "image_id"))
        if "base64" not in row or not names:
            raise InputError(f"{path} needs a column base64 and an index of image ids. It has: {', '.join(row)}.")
        yield str(row[names[-1]]), row["base64"]


def _members(path: StorePath) -> Iterator[tuple[str, bytes]]:
    with open_text(path) as file:
        cursor = Cursor(file, path)
        if not cursor.skip("{"):
            raise InputError(f"{path} must hold one JSON object, with ids as its keys.")
        for _ in cursor.items("}"):
            yield cursor.key(), cursor.value()


def _parsed(text: bytes) -> Any:
    return json.loads(text.decode(errors="replace"), strict=False, parse_int=str)
