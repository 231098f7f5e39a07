"""Rows for retrieval: a query, its target, and any negatives or candidates. Each is text, pictures, audio or a mix."""

import re
from collections.abc import Collection
from typing import Any

from stillhouse.data.formats import mmeb
from stillhouse.data.formats.cells import Cells, as_list, as_text, is_empty
from stillhouse.data.formats.ignored import looks_like_audio, looks_like_picture
from stillhouse.data.media import VIDEO_NAME
from stillhouse.data.sample import Image, Part, Role, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

SIDES: dict[Role, tuple[str, ...]] = {
    "query": ("query", "query_text", "query_image", "query_audio", "anchor", *mmeb.QUERY),
    "target": ("target", "target_text", "target_image", "target_audio", "positive", *mmeb.TARGET),
}
"""The fields that can make each up."""
FIELDS = (
    *(*SIDES["query"], *SIDES["target"], "negatives", "candidates"),
    *("id", "instruction", "target_instruction", *mmeb.FIELDS),
)
NEGATIVE = r"negative(_text|_image|_audio)?(_\d+)?"
_KINDS = ("image", "audio", "text")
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


def refuse_ignored_media(cells: Cells, _: Source) -> None:
    for column, value in cells.unread().items():
        is_audio = looks_like_audio(value, by_name=True)
        if cells.needs_answer and (is_audio or looks_like_picture(value, by_name=True)):
            what, kind = ("audio", "audio") if is_audio else ("pictures", "image")
            raise RowError(
                f"Column {column!r} holds {what} that would be ignored. On the source, set columns: "
                f"{{FIELD: {column}}} with query_{kind}, target_{kind} or negative_{kind} for FIELD, "
                f"or {{{column}: null}} to ignore them."
            )


def _plain(cells: Cells, source: Source) -> list[Turn]:
    sides = {
        role: fields[:4] if any(map(cells.has_column, fields[:4])) else fields[4:5] for role, fields in SIDES.items()
    }
    items = [(role, _joined(cells, fields)) for role, fields in sides.items()]
    items += [("negative", parts) for parts in _listed(cells, "negatives")]
    items += [("negative", parts) for parts in _listed(cells, "negative")]
    items.append(("negative", _joined(cells, tuple(f"negative_{kind}" for kind in _KINDS))))
    found = (re.fullmatch(NEGATIVE, name.strip().lower()) for name in (*cells.unread(), *source.columns))
    for number in sorted({match[2] for match in found if match and match[2]}):
        fields = (f"negative{number}", *(f"negative_{kind}{number}" for kind in _KINDS))
        items.append(("negative", _joined(cells, fields)))
    if cells.needs_answer and cells.has_column("candidates"):
        listed = cells.get("candidates")
        if not isinstance(listed, list) and as_list(listed) in ([listed], []):
            raise RowError('The candidates must be a list, such as ["a", "b"], in every row of a file that has them.')
        items += [("candidate", parts) for parts in _listed(cells, "candidates")]
    of_query, of_others = cells.text("instruction", source.prompt or ""), cells.text("target_instruction", "")
    return [_item(role, parts, of_query if role == "query" else of_others) for role, parts in items if parts]


def _joined(cells: Cells, fields: tuple[str, ...]) -> list[Part]:
    """One item from several columns, each of which counts once."""
    by_column = {cells.column(field): field for field in fields}
    return [part for field in by_column.values() for part in _parts(cells, field, cells.get(field))]


def _listed(cells: Cells, field: str) -> list[list[Part]]:
    return [_parts(cells, field, value) for value in as_list(cells.get(field, []))]


def _parts(cells: Cells, field: str, value: Any) -> list[Part]:
    """A picture or a sound is known by its bytes, by its file's ending or by its field's name."""
    if is_empty(value):
        return []
    kind = field.rstrip("_0123456789").rpartition("_")[2]
    if kind == "text":
        return [_text(value, field)]
    items = as_list(value, "[{")
    if kind == "audio" or all(looks_like_audio(item, by_name=True) for item in items):
        return [part for item in items for part in cells.audio(item)]
    is_picture = kind == "image" or bool(_HOLDS_PICTURES.search(cells.column(field)))
    holds_pictures = is_picture or looks_like_picture(items, by_name=True) or any(map(_is_compound, items))
    if isinstance(value, list) or (holds_pictures and items != [value]):
        return [part for item in items for part in _parts(cells, field, item)]
    if _is_compound(value):
        return [part for key in _KINDS for part in _parts(cells, f"{field}_{key}", value.get(key))]
    if isinstance(value, dict) and not value.keys() & {"bytes", "path", "url"}:
        raise RowError(f"The {field} has the keys {', '.join(value)[:200]}, and only text, image and audio are read.")
    if isinstance(value, str) and VIDEO_NAME.search(value):
        raise RowError(f"The {field} names a video, which retrieval does not read.")
    return [Image(cells.picture(value)) if holds_pictures or isinstance(value, bytes | dict) else _text(value, field)]


def _text(value: Any, field: str) -> Text:
    """One empty cell makes pandas write a column's labels as 1.0 and 2.0, which must equal 1 and 2 elsewhere."""
    return Text(re.sub(r"\A(-?\d+)\.0\Z", r"\1", as_text(value, field).strip()))


def _is_compound(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys() <= set(_KINDS)


def _item(role: Role, parts: list[Part], instruction: str) -> Turn:
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) > 1:
        raise RowError(f"The {role} holds {len(texts)} texts. Join them, or give each a row of its own.")
    text = "\n".join(filter(None, [instruction, *texts]))
    return Turn(role, (*(part for part in parts if not isinstance(part, Text)), *([Text(text)] if text else [])))
