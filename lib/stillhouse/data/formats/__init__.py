"""Row formats. Each is a function from a row's cells to turns, chosen row by row from its columns."""

import re
from collections.abc import Callable, Collection
from typing import Any

from stillhouse.data.formats import messages, plain, thinkmorph
from stillhouse.data.formats.cells import Cells, looks_like_picture
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.errors import InputError, RowError, suggest
from stillhouse.recipe.schema import Source
from stillhouse.store import StorePath

READERS: dict[str, Callable[[Cells, Source], list[Turn]]] = {
    "plain": plain.read,
    "messages": messages.read,
    "thinkmorph": thinkmorph.read,
}
_FIELDS = ("id", "image", "images", "question", "answer", "messages", "teacher_images", "teacher_text")


def parse_row(row: dict[str, Any], source: Source, folder: StorePath, hints: bool) -> Sample:
    cells = Cells(row, source.columns, folder, hints)
    if cells.get("audio") or cells.get("audios") or cells.get("video") or cells.get("videos"):
        raise RowError("The row has audio or video, and only text and images are supported.")
    turns = READERS[source.format or _detect(cells)](cells, source)
    if source.system and turns[0].role != "system":
        turns.insert(0, Turn("system", (Text(source.system),)))
    sample = Sample(tuple(turns), id=str(cells.get("id", cells.get("pid", ""))))
    if not sample.student_view().pictures:
        _refuse_ignored_pictures(cells, source)
    return sample if hints else sample.student_view()


def _detect(cells: Cells) -> str:
    if cells.get("messages"):
        return "messages"
    return "thinkmorph" if any(cells.get(field) for field in thinkmorph.SIGNS) else "plain"


def _refuse_ignored_pictures(cells: Cells, source: Source) -> None:
    """Training on the text alone, because a column has another name, would be a silent wrong result."""
    if None in (source.columns.get("image", ""), source.columns.get("images", "")):
        return
    if cells.has_column("image") or cells.has_column("images"):
        return
    for column, value in cells.unread().items():
        if looks_like_picture(value):
            raise RowError(
                f"Column {column!r} holds pictures that would be ignored. Set columns: {{image: {column}}} "
                "on the source, or columns: {image: null} to use the text alone."
            )


def check_fields(source: Source, key: str) -> None:
    known = (*_FIELDS, "audio", "audios", "video", "videos")
    for field in source.columns:
        if field not in known and not re.fullmatch(thinkmorph.FIELDS, field):
            raise InputError(
                f"{key}.columns: unknown field {field!r}. Our field is the key, and the file's column "
                f"the value. {suggest(field, _FIELDS)}"
            )


def check_columns(source: Source, key: str, file: StorePath, columns: Collection[str]) -> None:
    """Refuse a file in which no row could be read, in one message that names the column."""
    present = {column.strip().lower() for column in columns}
    listing = f"Its columns are: {', '.join(sorted(columns))}."
    for field, column in source.columns.items():
        if column is not None and column.strip().lower() not in present:
            raise InputError(f"{key}.columns.{field}: {file} has no column {column!r}. {listing}")
    present |= {field for field, column in source.columns.items() if column}
    if source.prompt:
        present.add("question")
    if source.format == "messages" or (source.format is None and "messages" in present):
        needed = ["messages"]
    else:
        needed = ["question", "answer"]
    for field in needed:
        if field not in present:
            prompt = f", or give a fixed {key}.prompt" if field == "question" else ""
            raise InputError(
                f"{file} has no column {field!r}. {listing} Name the right one with "
                f"{key}.columns: {{{field}: ...}}{prompt}."
            )
