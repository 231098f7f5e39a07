"""One pass over a file that fixes, before any work is planned, its blocks and the rows that cannot be used."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from pydantic import TypeAdapter

from stillhouse.background import READERS, ahead, parallel
from stillhouse.data.facts import FactsWriter, Size, facts_of, writing_facts
from stillhouse.data.files import DataFile
from stillhouse.data.formats import check_columns
from stillhouse.data.images import DECODING_VERSION
from stillhouse.data.robots.lerobot import LeRobot
from stillhouse.data.sample import Sample
from stillhouse.data.tables import BLOCK_ROWS, Extent, Row
from stillhouse.data.tables.base import every_row
from stillhouse.digests import digest
from stillhouse.errors import InputError, RowError
from stillhouse.store import Entry, StorePath, read_document, write_document

READING_VERSION = 3
"""Raise it when the same row would give another sample, so that stored indexes are made again."""


@dataclass(frozen=True)
class Inspector:
    """Decides whether the models at hand can use a sample."""

    key: str
    """Changes whenever a verdict might."""
    inspect: Callable[[Sample], Size]
    """Raises `RowError`."""


@dataclass(frozen=True)
class Shelf:
    """Where indexes are kept."""

    place: StorePath
    is_fresh: bool = False
    """Whether another rank has just compared them with the pictures' files."""


@dataclass(frozen=True)
class Failure:
    position: int
    """Within the block."""
    row: int
    id: str
    reason: str


@dataclass(frozen=True)
class Block:
    """Consecutive rows, named by the content of the usable ones."""

    digest: str
    rows: int
    pictured: int
    hinted: int
    failures: tuple[Failure, ...]
    aside: int = 0
    """A bit for each position whose row is on the other side of a split."""

    @property
    def usable(self) -> int:
        return self.rows - len(self.failures) - self.aside.bit_count()

    @property
    def positions(self) -> list[int]:
        """Of the usable rows."""
        failed = {failure.position for failure in self.failures}
        return [position for position in range(self.rows) if position not in failed and not self.aside >> position & 1]


@dataclass(frozen=True)
class FileIndex:
    extents: list[tuple[Extent, list[Block]]]
    media_stamp: str | None
    """Of the sizes and versions of the files that rows refer to by path, if there are any."""
    unread_columns: list[str]

    @property
    def rows(self) -> int:
        return sum(block.rows for _, blocks in self.extents for block in blocks)


_CODEC = TypeAdapter(FileIndex)
# An index of another layout is never opened: it has another name, so the file is read again.
_VERSIONS = digest(READING_VERSION, DECODING_VERSION, _CODEC.json_schema())


def index_file(
    file: DataFile, limit: int | None, inspector: Inspector, shelf: Shelf, advance: Callable[[int], None]
) -> tuple[FileIndex, StorePath]:
    """The index and the place of its facts. They are made anew if the file or one that it names has changed."""
    settings = file.source.model_dump(exclude={"path", "files", "name", "limit", "weight", "samples", "revision"})
    identity = [(str(entry.path), entry.size, entry.version) for entry in file.entries]
    reading = file.reading
    wanted = reading.hints, reading.answers, reading.channels, reading.horizon, repr(file.source.robot)
    name = digest(_VERSIONS, identity, settings, limit, wanted, reading.web and reading.web.hosts, inspector.key)
    place, facts = shelf.place / f"{name}.json", shelf.place / f"{name}.facts"
    if (stored := read_document(place)) and facts.exists():
        index = _CODEC.validate_python(stored)
        if shelf.is_fresh or index.media_stamp is None or index.media_stamp == _media_stamp(file, index.rows):
            return index, facts
    with writing_facts(facts) as writer:
        index = _scan(file, limit, inspector, writer, advance)
    write_document(place, _CODEC.dump_python(index, mode="json"), indent=None)
    return index, facts


@dataclass(frozen=True)
class _Verdict:
    row: int
    columns: tuple[str, ...]
    id: str
    facts: dict[str, Any]
    """None are known of a row that failed."""
    reason: str | None
    unread: set[str]
    refers_to_files: bool
    marks: dict[str, bool]
    """For each marker: whether the row has what it stands for, or else has the marker alone."""


def _judge(file: DataFile, inspector: Inspector, row: Row) -> _Verdict:
    sample, facts, reason, unread = Sample(()), {}, None, set[str]()
    try:
        sample = file.sample(row, unread)
        for item in sample.media:
            item.verify()
        facts = facts_of(sample, inspector.inspect(sample))
    except RowError as error:
        reason = str(error)
    except RecursionError:
        reason = "A cell is nested too deeply."
    columns = tuple(row[1]) if isinstance(row[1], dict) and not isinstance(file.table, LeRobot) else ()
    refers = any(item.path for item in sample.media)
    questions, marks = [turn.text for turn in sample.turns if turn.role == "user"], {}
    for marker, items in () if reason else {"<image>": sample.student_view().pictures, "<audio>": sample.clips}.items():
        if items or any(text.startswith(marker) or text.endswith(f"\n{marker}") for text in questions):
            marks[marker] = bool(items)
    return _Verdict(row[0], columns, sample.id, facts, reason, unread, refers, marks)


def _block(verdicts: list[_Verdict]) -> Block:
    failures = tuple(Failure(i, v.row, v.id, v.reason) for i, v in enumerate(verdicts) if v.reason)
    name = digest([verdict.facts["content"].hex() if verdict.facts else None for verdict in verdicts])
    pictured, hinted = (sum(verdict.facts.get(flag, 0) for verdict in verdicts) for flag in ("pictured", "hinted"))
    return Block(name, len(verdicts), pictured, hinted, failures)


def _scan(
    file: DataFile, limit: int | None, inspector: Inspector, facts: FactsWriter, advance: Callable[[int], None]
) -> FileIndex:
    extents: dict[Extent, list[Block]] = {}
    columns, unread, refers, first_rows = set[str](), set[str](), False, dict[tuple[str, bool], int]()
    rows = islice(((extent, row) for extent, rows in file.table.scan() for row in rows), limit)
    judged = ahead(lambda pair: (pair[0], _judge(file, inspector, pair[1])), rows, 2 * READERS, READERS)
    for extent, pairs in groupby(judged, itemgetter(0)):
        while batch := [verdict for _, verdict in islice(pairs, BLOCK_ROWS)]:
            extents.setdefault(extent, []).append(_block(batch))
            facts.add([verdict.facts | {"row": verdict.row} for verdict in batch])
            columns.update(column for verdict in batch for column in verdict.columns)
            unread.update(*(verdict.unread for verdict in batch))
            refers |= any(verdict.refers_to_files for verdict in batch)
            first_rows = {mark: v.row for v in reversed(batch) for mark in v.marks.items()} | first_rows
            advance(len(batch))
    for marker, what in {"<image>": "picture", "<audio>": "clip"}.items():
        if (marker, True) in first_rows and (row := first_rows.get((marker, False))):
            raise InputError(
                f"{file.entry.path}, row {row}: it has an {marker} marker and no {what}, while other rows have "
                f"{what}s. Add the {what}, or move the row to a file of text alone."
            )
    if columns:
        check_columns(file.source, file.key, file.entry.path, columns, file.reading.answers)
    file.require_unchanged("it was being read")
    index = FileIndex(list(extents.items()), None, sorted(unread))
    return replace(index, media_stamp=_media_stamp(file, index.rows)) if refers else index


def _media_stamp(file: DataFile, count: int) -> str:
    def paths() -> Iterator[StorePath]:
        for row in islice(every_row(file.table), count):
            with suppress(RowError):
                yield from dict.fromkeys(item.path for item in file.sample(row).media if item.path)

    def stat(path: StorePath) -> Entry | None:
        with suppress(RowError):  # An address that cannot be fetched.
            return path.stat()
        return None

    stamp = ""
    for entry in parallel(stat, paths()):
        stamp = digest(stamp, entry and (entry.size, entry.version))
    return stamp
