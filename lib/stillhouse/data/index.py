"""One pass over a file that fixes, before any work is planned, its blocks and the rows that cannot be used."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from pydantic import TypeAdapter

from stillhouse.background import parallel
from stillhouse.data.files import DataFile
from stillhouse.data.formats import check_columns
from stillhouse.data.images import DECODING_VERSION
from stillhouse.data.sample import Sample
from stillhouse.data.tables import BLOCK_ROWS, Extent, Row
from stillhouse.digests import digest
from stillhouse.errors import InputError, RowError
from stillhouse.store import StorePath, read_document, write_document

READING_VERSION = 1
"""Raise it when the same row would give another sample, so that stored indexes are made again."""


@dataclass(frozen=True)
class Inspector:
    """Decides whether the models at hand can use a sample."""

    key: str
    """Changes whenever a verdict might."""
    inspect: Callable[[Sample], None]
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

    @property
    def usable(self) -> int:
        return self.rows - len(self.failures)


@dataclass(frozen=True)
class FileIndex:
    extents: list[tuple[Extent, list[Block]]]
    media_stamp: str | None
    """Of the sizes and versions of the pictures that rows refer to by path, if there are any."""
    unread_columns: list[str]

    @property
    def rows(self) -> int:
        return sum(block.rows for _, blocks in self.extents for block in blocks)


_CODEC = TypeAdapter(FileIndex)
# An index of another layout is never opened: it has another name, so the file is read again.
_VERSIONS = digest(READING_VERSION, DECODING_VERSION, _CODEC.json_schema())


def index_file(
    file: DataFile, limit: int | None, inspector: Inspector, shelf: Shelf, advance: Callable[[int], None]
) -> FileIndex:
    """The index from `shelf` if neither the file nor its pictures have changed, and a new one otherwise."""
    settings = file.source.model_dump(exclude={"path", "files", "name", "limit"})
    identity = (str(file.entry.path), file.entry.size, file.entry.version)
    name = digest(_VERSIONS, identity, settings, limit, file.hints, inspector.key)
    place = shelf.place / f"{name}.json"
    if stored := read_document(place):
        index = _CODEC.validate_python(stored)
        if shelf.is_fresh or index.media_stamp is None or index.media_stamp == _media_stamp(file, index.rows):
            return index
    index = _scan(file, limit, inspector, advance)
    write_document(place, _CODEC.dump_python(index, mode="json"), indent=None)
    return index


@dataclass(frozen=True)
class _Verdict:
    row: int
    columns: tuple[str, ...]
    id: str
    digest: str | None
    reason: str | None
    unread: set[str]
    pictured: bool
    hinted: bool
    refers_to_files: bool


def _judge(file: DataFile, inspector: Inspector, row: Row) -> _Verdict:
    sample, content, reason, unread = Sample(()), None, None, set[str]()
    try:
        sample = file.sample(row, unread)
        for picture in sample.pictures:
            picture.decode()
        inspector.inspect(sample)
        content = sample.digest()
    except RowError as error:
        reason = str(error)
    columns = tuple(row[1]) if isinstance(row[1], dict) else ()
    refers = any(picture.path for picture in sample.pictures)
    pictured, hinted = (not reason and bool(fact) for fact in (sample.student_view().pictures, sample.has_hints))
    return _Verdict(row[0], columns, sample.id, content, reason, unread, pictured, hinted, refers)


def _scan(file: DataFile, limit: int | None, inspector: Inspector, advance: Callable[[int], None]) -> FileIndex:
    extents, columns, unread, total, refers = [], set[str](), set[str](), 0, False
    for extent, rows in file.table.scan():
        verdicts = parallel(lambda row: _judge(file, inspector, row), islice(rows, limit and limit - total))
        blocks = []
        while batch := list(islice(verdicts, BLOCK_ROWS)):
            failures = tuple(Failure(i, v.row, v.id, v.reason) for i, v in enumerate(batch) if v.reason)
            counts = len(batch), sum(v.pictured for v in batch), sum(v.hinted for v in batch)
            blocks.append(Block(digest([verdict.digest for verdict in batch]), *counts, failures))
            columns.update(column for verdict in batch for column in verdict.columns)
            unread.update(*(verdict.unread for verdict in batch))
            refers |= any(verdict.refers_to_files for verdict in batch)
            total += len(batch)
            advance(len(batch))
        if blocks:
            extents.append((extent, blocks))
        if total == limit:
            break
    if columns:
        check_columns(file.source, file.key, file.entry.path, columns)
    if file.entry.path.stat() != file.entry:
        raise InputError(f"{file.entry.path} changed while it was being read. Run again once it is complete.")
    return FileIndex(extents, _media_stamp(file, total) if refers else None, sorted(unread))


def _media_stamp(file: DataFile, count: int) -> str:
    def paths() -> Iterator[StorePath]:
        for row in islice((row for _, rows in file.table.scan() for row in rows), count):
            with suppress(RowError):
                yield from (picture.path for picture in file.sample(row).pictures if picture.path)

    stamp = ""
    for entry in parallel(lambda path: path.stat(), paths()):
        stamp = digest(stamp, entry and (entry.size, entry.version))
    return stamp
