"""Rows for retrieval: a query, its target, and any negatives or candidates. Each is text, pictures or both."""

import re
from collections.abc import Collection
from itertools import count, takewhile
from typing import Any

from stillhouse.data.formats import mmeb
from stillhouse.data.formats.cells import Cells, as_list, as_text, is_empty, looks_like_picture
from stillhouse.data.sample import Image, Part, Role, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.schema import Source

SIDES: dict[Role, tuple[str, ...]] = {
    "query": ("query", "query_text", "query_image", "anchor", *mmeb.QUERY),
    "target": ("target", "target_text", "target_image", "positive", *mmeb.TARGET),
}
"""The fields that can make each up."""
FIELDS = (
    *(*SIDES["query"], *SIDES["target"], "negatives", "negative", "candidates"),
    *("id", "instruction", "target_instruction", *mmeb.FIELDS),
)
_HOLDS_PICTURES = re.compile(r"(^|_)(image|img|picture|photo)s?(_?(path|url|file|name)s?)?$", re.IGNORECASE)


def read(cells: Cells, source: Source) -> list[Turn]:
    """Where no answer is needed, either side may be absent."""
    turns = mmeb.read(cells, source) if any(map(cells.has, mmeb.QUERY + mmeb.TARGET)) else _plain(cells, source)
    for role in SIDES:
        if not any(turn.role == role for turn in turns) and (cells.needs_answer or not turns):
            raise RowError(f"The row has no {role}.")
    return turns


def lacking(present: Collection[str], needs_both: bool) -> list[str]:
    """The sides for which a file with these columns has none."""
    absent: list[str] = [role for role, fields in SIDES.items() if not set(fields) & set(present)]
    return absent if needs_both or len(absent) == len(SIDES) else []


def refuse_ignored_pictures(cells: Cells, _: Source) -> None:
    for column, value in cells.unread().items():
        if cells.needs_answer and looks_like_picture(value, by_name=True):
            raise RowError(
                f"Column {column!r} holds pictures that would be ignored. On the source, set columns: "
                f"{{query_image: {column}}} or {{target_image: {column}}}, or {{{column}: null}} to ignore them."
            )


def _plain(cells: Cells, source: Source) -> list[Turn]:
    items: list[tuple[Role, list[Part]]] = [(role, _side(cells, role)) for role in SIDES]
    numbered = takewhile(cells.has_column, (f"negative_{number}" for number in count(1)))
    for field in ("negatives", "negative", *numbered, "candidates"):
        role: Role = "candidate" if field == "candidates" else "negative"
        items += [(role, _parts(cells, field, value)) for value in as_list(cells.get(field, []))]
    of_query, of_others = cells.text("instruction", source.prompt or ""), cells.text("target_instruction", "")
    return [_item(role, parts, of_query if role == "query" else of_others) for role, parts in items if parts]


def _side(cells: Cells, role: Role) -> list[Part]:
    own = [field for field in SIDES[role][:3] if cells.has(field)] or [SIDES[role][3]]
    by_column = {cells.column(field): field for field in own}
    return [part for field in by_column.values() for part in _parts(cells, field, cells.get(field))]


def _parts(cells: Cells, field: str, value: Any) -> list[Part]:
    """A picture is known by its bytes, by its file's ending or by its column's name."""
    if is_empty(value):
        return []
    if field.endswith("_text"):
        return [Text(as_text(value, field))]
    is_picture = field.endswith("_image") or bool(_HOLDS_PICTURES.search(cells.column(field)))
    items = as_list(value, "[{")
    holds_pictures = is_picture or looks_like_picture(items, by_name=True) or any(map(_is_compound, items))
    if isinstance(value, list) or (holds_pictures and items != [value]):
        return [part for item in items for part in _parts(cells, field, item)]
    if _is_compound(value):
        return [part for key in ("image", "text") for part in _parts(cells, f"{field}_{key}", value.get(key))]
    if holds_pictures or isinstance(value, bytes | dict):
        return [Image(cells.picture(value))]
    return [Text(as_text(value, field))]


def _is_compound(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys() <= {"text", "image"}


def _item(role: Role, parts: list[Part], instruction: str) -> Turn:
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) > 1:
        raise RowError(f"The {role} holds {len(texts)} texts. Join them, or give each a row of its own.")
    text = "\n".join(filter(None, [instruction, *texts]))
    return Turn(role, (*(part for part in parts if isinstance(part, Image)), *([Text(text)] if text else [])))
