"""Row formats. Each is a function from a row's cells to turns, chosen row by row from its columns."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from stillhouse.data.formats import completion, messages, mimicit, pairs, plain, sharegpt, thinkmorph
from stillhouse.data.formats.cells import PICTURE_FIELDS, Cells, as_list, looks_like_picture
from stillhouse.data.media import VIDEO_NAME, Places
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.data.web import Web
from stillhouse.errors import InputError, RowError, suggest
from stillhouse.recipe.schema import Source
from stillhouse.store import StorePath

READERS: dict[str, Callable[[Cells, Source], list[Turn]]] = {
    "plain": plain.read,
    "messages": messages.read,
    "sharegpt": sharegpt.read,
    "completion": completion.read,
    "mimicit": mimicit.read,
    "thinkmorph": thinkmorph.read,
    "pairs": pairs.read,
}
_NEEDS: tuple[tuple[str, tuple[str, ...]], ...] = (
    ("plain", ("question", "answer")),
    ("messages", ("messages",)),
    ("sharegpt", ("conversations",)),
    ("sharegpt", ("conversation",)),
    *(("completion", pair) for pair in completion.PAIRS),
    ("mimicit", ("instruction", "answer")),
    ("thinkmorph", ("question", "answer")),
)
"""The fields with which a format can read a row. Of two formats that can, the first does."""
_PROMPTS = ("question", "prompt", "query", "instruction")
_ANSWERS = ("answer", "completion", "response", "output")
_FIELDS = (
    *("id", "system", "question", "answer", "messages", "conversations", "prompt", "completion"),
    *("history", "objects", "teacher_text", *PICTURE_FIELDS),
)
"""Those that `columns` can map."""
_ANOTHER_PICTURE = re.compile(r"\d$|teacher")


def parse_row(
    row: dict[str, Any],
    source: Source,
    folder: StorePath,
    hints: bool,
    unread: set[str] | None = None,
    web: Web | None = None,
    answers: bool = True,
) -> Sample:
    """Reads no picture, unless boxes need its size. Adds the columns that it has no use for to `unread`."""
    cells = Cells(row, source.columns, Places(folder, web), hints, answers)
    if any(as_list(cells.get(field, [])) for field in ("audio", "audios")):
        raise RowError("The row has audio, and only text, images and video are supported.")
    if (cells.has("completion") or cells.has("messages")) and cells.unread().get("label") is False:
        raise RowError(
            "The row's label is false, which in TRL marks a bad answer. Remove such rows, "
            "or set columns: {label: null} on the source to train on them."
        )
    turns = READERS[_given_format(source) or _detect(cells, source)](cells, source)
    if source.format != "pairs" and (system := cells.text("system", source.system or "")) and turns[0].role != "system":
        turns.insert(0, Turn("system", (Text(system),)))
    sample = Sample(tuple(turns), id=str(cells.get("id", cells.get("pid", ""))))
    (pairs.refuse_ignored_pictures if source.format == "pairs" else _refuse_ignored_pictures)(cells, source)
    if unread is not None:
        unread.update(cells.unread())
    return sample if hints else sample.student_view()


def _given_format(source: Source) -> str | None:
    return source.format or ("mimicit" if source.mimicit else None)


def _detect(cells: Cells, source: Source) -> str:
    if cells.has("messages"):
        return "messages"
    if any(map(cells.has, thinkmorph.SIGNS)):
        return "thinkmorph"
    return _nearest(_NEEDS, cells.has, source)[0]


def _nearest(
    needs: Iterable[tuple[str, tuple[str, ...]]], has: Callable[[str], bool], source: Source
) -> tuple[str, list[str]]:
    """The first format that has all that it needs, or else that which comes closest, with the fields that it lacks."""
    begun, others = list[tuple[str, list[str]]](), list[tuple[str, list[str]]]()
    for name, fields in needs:
        lacking = [field for field in fields if not has(field) and not (source.prompt and field in _PROMPTS)]
        if not lacking:
            return name, lacking
        (begun if any(map(has, fields)) else others).append((name, lacking))
    return (begun or others)[0]


def _refuse_ignored_pictures(cells: Cells, source: Source) -> None:
    """Training without a picture, because its column has another name, would be a silent wrong result."""
    if None in (source.columns.get("image", ""), source.columns.get("images", "")):
        return
    has_its_own = cells.expects_media() or cells.has_column("problem_image_0")
    for column, value in cells.unread().items():
        # Beside a picture, a file name such as `image_path` only says where that picture came from.
        if looks_like_picture(value, by_name=not has_its_own or bool(_ANOTHER_PICTURE.search(column))):
            is_video = any(VIDEO_NAME.search(item) for item in as_list(value) if isinstance(item, str))
            field = "video" if is_video else "images" if has_its_own else "image"
            raise RowError(
                f"Column {column!r} holds pictures that would be ignored. On the source, set columns: "
                f"{{{field}: {column}}} to show them to the student, "
                f"{{teacher_images: {column}}} for the teacher alone, or {{{column}: null}} to ignore them."
            )


def check_fields(source: Source, key: str) -> None:
    fields, pattern = (pairs.FIELDS, pairs.NEGATIVE) if source.format == "pairs" else (_FIELDS, thinkmorph.FIELDS)
    for field, column in source.columns.items():
        if column is not None and field not in fields and not re.fullmatch(pattern, field):
            raise InputError(
                f"{key}.columns: unknown field {field!r}. Our field is the key, and the file's column "
                f"the value. {suggest(field, fields)}"
            )


def check_columns(source: Source, key: str, file: StorePath, columns: Collection[str], answers: bool) -> None:
    """Refuse a file in which no row could be read, in one message that names the column."""
    present = {column.strip().lower() for column in columns}
    listing = f"Its columns are: {', '.join(sorted(columns))[:500]}."
    if file.name.lower().endswith((".csv", ".tsv")):
        listing += " They come from its first line, so remove any title above the header."
    for field, column in source.columns.items():
        if column is not None and column.strip().lower() not in present:
            setting = f"{key}.columns.{field}" if key.startswith("data.") else f"--column {field}"
            raise InputError(f"{setting}: {file} has no column {column!r}. {listing}")
    present |= {field for field, column in source.columns.items() if column}
    if source.format == "pairs":
        lacking = pairs.lacking(present, answers)
    else:
        needs = [need for need in _NEEDS if _given_format(source) in (None, need[0])]
        lacking = [
            field for field in _nearest(needs, present.__contains__, source)[1] if answers or field not in _ANSWERS
        ]
    for field in lacking:
        prompt = f", or give a fixed {key}.prompt" if field in _PROMPTS and source.format != "pairs" else ""
        way = f"{key}.columns: {{{field}: ...}}{prompt}" if key.startswith("data.") else f"--column {field}=..."
        raise InputError(f"{file} has no column {field!r}. {listing} Name the right one with {way}.")
