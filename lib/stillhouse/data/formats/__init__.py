"""Row formats. Each is a function from a row's cells to turns, chosen row by row from its columns."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from stillhouse.data.formats import completion, ignored, messages, mimicit, pairs, plain, search, sharegpt, thinkmorph
from stillhouse.data.formats.cells import MEDIA_FIELDS, Cells, Hearing
from stillhouse.data.media import Places
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.data.web import Web
from stillhouse.errors import InputError, RowError, suggest
from stillhouse.recipe.data import Source
from stillhouse.store import StorePath

READERS: dict[str, Callable[[Cells, Source], list[Turn]]] = {
    "plain": plain.read,
    "messages": messages.read,
    "sharegpt": sharegpt.read,
    "completion": completion.read,
    "mimicit": mimicit.read,
    "thinkmorph": thinkmorph.read,
    "search": search.read,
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
    ("search", search.NEEDS),
)
"""The fields with which a format can read a row. Of two formats that can, the first does."""
_PROMPTS = ("question", "prompt", "query", "instruction")
_ANSWERS = ("answer", "completion", "response", "output", "answers")
_FIELDS = (
    *("id", "system", "question", "answer", "messages", "conversations", "prompt", "completion"),
    *("history", "objects", "teacher_text", *MEDIA_FIELDS, *search.FIELDS),
)
"""Those that `columns` can map."""


def parse_row(
    row: dict[str, Any],
    source: Source,
    folder: StorePath,
    hints: bool,
    unread: set[str] | None = None,
    web: Web | None = None,
    answers: bool = True,
    channels: int = 2,
) -> Sample:
    """Reads no picture, unless boxes need its size. Adds the columns that it has no use for to `unread`."""
    hearing = Hearing(channels, source.track, source.audio_seconds)
    cells = Cells(row, source.columns, Places(folder, web), hints, answers, hearing)
    if (cells.has("completion") or cells.has("messages")) and cells.unread().get("label") is False:
        raise RowError(
            "The row's label is false, which in TRL marks a bad answer. Remove such rows, "
            "or set columns: {label: null} on the source to train on them."
        )
    turns = READERS[name := _given_format(source) or _detect(cells, source)](cells, source)
    if source.format != "pairs" and (system := cells.text("system", source.system or "")) and turns[0].role != "system":
        turns.insert(0, Turn("system", (Text(system),)))
    decision = search.decision(cells) if name == "search" else None
    sample = Sample(tuple(turns), id=str(cells.get("id", cells.get("pid", ""))), decision=decision)
    (pairs if name == "pairs" else ignored).refuse_ignored_media(cells, source)
    if unread is not None:
        unread.update(cells.unread(), cells.passed_over)
    return sample if hints else sample.student_view()


def _given_format(source: Source) -> str | None:
    return source.format or ("mimicit" if source.mimicit else None)


def _detect(cells: Cells, source: Source) -> str:
    if cells.has("messages"):
        return "messages"
    if cells.has_column("observations") and (cells.has_column("pose") or cells.has_column("history_actions")):
        return "search"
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
