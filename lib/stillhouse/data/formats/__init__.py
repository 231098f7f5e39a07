"""Row formats. Each is a function from a row's cells to turns, chosen row by row from its columns."""

import re
from collections.abc import Callable, Collection
from typing import Any

from stillhouse.data.formats import messages, plain, thinkmorph
from stillhouse.data.formats.cells import PICTURE_FIELDS, Cells, looks_like_picture
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.errors import InputError, RowError, suggest
from stillhouse.recipe.schema import Source
from stillhouse.store import StorePath

READERS: dict[str, Callable[[Cells, Source], list[Turn]]] = {
    "plain": plain.read,
    "messages": messages.read,
    "thinkmorph": thinkmorph.read,
}
_FIELDS = ("id", "system", "question", "answer", "messages", "teacher_text", *PICTURE_FIELDS)
_ANOTHER_PICTURE = re.compile(r"\d$|teacher")


def parse_row(
    row: dict[str, Any], source: Source, folder: StorePath, hints: bool, unread: set[str] | None = None
) -> Sample:
    """Adds the columns that it has no use for to `unread`."""
    cells = Cells(row, source.columns, folder, hints)
    if any(cells.get(field) for field in ("audio", "audios", "video", "videos")):
        raise RowError("The row has audio or video, and only text and images are supported.")
    turns = READERS[source.format or _detect(cells)](cells, source)
    if (system := cells.text("system", source.system or "")) and turns[0].role != "system":
        turns.insert(0, Turn("system", (Text(system),)))
    sample = Sample(tuple(turns), id=str(cells.get("id", cells.get("pid", ""))))
    _refuse_ignored_pictures(cells, source)
    if unread is not None:
        unread.update(cells.unread())
    return sample if hints else sample.student_view()


def _detect(cells: Cells) -> str:
    if cells.get("messages"):
        return "messages"
    return "thinkmorph" if any(cells.get(field) for field in thinkmorph.SIGNS) else "plain"


def _refuse_ignored_pictures(cells: Cells, source: Source) -> None:
    """Training without a picture, because its column has another name, would be a silent wrong result."""
    if None in (source.columns.get("image", ""), source.columns.get("images", "")):
        return
    has_its_own = cells.expects_pictures() or cells.has_column("problem_image_0")
    for column, value in cells.unread().items():
        # Beside a picture, a file name such as `image_path` only says where that picture came from.
        if looks_like_picture(value, by_name=not has_its_own or bool(_ANOTHER_PICTURE.search(column))):
            raise RowError(
                f"Column {column!r} holds pictures that would be ignored. On the source, set columns: "
                f"{{{'images' if has_its_own else 'image'}: {column}}} to show them to the student, "
                f"{{teacher_images: {column}}} for the teacher alone, or {{{column}: null}} to ignore them."
            )


def check_fields(source: Source, key: str) -> None:
    for field, column in source.columns.items():
        if column is not None and field not in _FIELDS and not re.fullmatch(thinkmorph.FIELDS, field):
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
