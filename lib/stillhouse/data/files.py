"""The files that a source names, and the samples in each."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath

from stillhouse.data.formats import parse_row
from stillhouse.data.globs import glob_pattern, split_glob
from stillhouse.data.hub import hub_root, split_files
from stillhouse.data.robots.lerobot import LeRobot, robot_tables
from stillhouse.data.robots.metadata import INFO
from stillhouse.data.sample import Sample
from stillhouse.data.tables import TABLES, Row, Table
from stillhouse.data.tables.mimicit import Joined
from stillhouse.data.web import Web
from stillhouse.errors import InputError, RowError
from stillhouse.recipe.data import Source
from stillhouse.store import Entry, StorePath, locate
from stillhouse.telemetry import warn

_OTHER_TABLES = (".arrow", ".gz", ".zst", ".xlsx")
_METADATA = ("dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class Reading:
    """What a job wants of its rows."""

    hints: bool = False
    """Whether samples keep what the teacher alone sees."""
    web: Web | None = None
    answers: bool = True
    """Whether a row needs one."""
    channels: int = 2
    """Of audio, that the model takes."""
    horizon: int = 0
    """The actions in a robot's row."""


_PLAINLY = Reading()


@dataclass(frozen=True)
class DataFile:
    entry: Entry
    table: Table
    source: Source
    key: str
    """The source's place in the recipe, such as `data.train.0`."""
    reading: Reading

    @property
    def entries(self) -> tuple[Entry, ...]:
        """This file, and those that it is joined with."""
        return (self.entry, *(self.table.companions if isinstance(self.table, Joined | LeRobot) else ()))

    def sample(self, row: Row, unread: set[str] | None = None) -> Sample:
        cells, reading = row[1], self.reading
        if isinstance(cells, RowError):
            raise cells
        if isinstance(self.table, LeRobot):
            if not reading.horizon:
                raise InputError(f"{self.key}: {self.source.path} is robot data, which needs objective.kind action.")
            return self.table.sample(cells, reading.horizon)
        folder = locate(self.source.media_root) if self.source.media_root else self.entry.path.parent
        return parse_row(
            cells, self.source, folder, reading.hints, unread, reading.web, reading.answers, reading.channels
        )

    def require_unchanged(self, when: str) -> None:
        for entry in self.entries:
            if entry.path.stat() != entry:
                raise InputError(f"{entry.path} changed while {when}. Run again once it is complete.")


def find_files(source: Source, key: str, reading: Reading = _PLAINLY) -> list[DataFile]:
    if root := _robot_root(source):
        return [DataFile(table.entry, table, source, key, reading) for table in robot_tables(root, source, key)]
    if source.robot:
        raise InputError(f"{key}.robot is for a LeRobot data set, and {source.path} has no {INFO}.")
    entries = sorted(_matches(source, key), key=lambda entry: str(entry.path))
    if source.files:
        found = {name_in(source, entry): entry for entry in entries}
        for name in set(source.files) - found.keys():
            raise InputError(f"{key}.files: {source.path} does not take in {name}. It may have been removed.")
        entries = [found[name] for name in sorted(set(source.files))]
    if not entries:
        raise InputError(
            f"{key}.path: found no data file ({', '.join(TABLES)}) at {source.path}. "
            "Fix the path; a relative one starts at the recipe's folder."
        )
    return [DataFile(entry, _table(entry, source, key), source, key, reading) for entry in entries]


def _robot_root(source: Source) -> StorePath | None:
    if PurePosixPath(source.path).suffix.lower() in TABLES:
        return None
    root = hub_root(source) if source.is_on_hub else locate(source.path)
    return root if (root / INFO).exists() else None


def _table(entry: Entry, source: Source, key: str) -> Table:
    table = TABLES[_suffix(entry)](entry.path)
    return Joined(table, source.mimicit, source.frames, key) if source.mimicit else table


def fixed_part(pattern: str) -> str:
    """The file or folder in which all of a glob's matches lie."""
    return split_glob(pattern)[0]


def name_in(source: Source, entry: Entry) -> str:
    """As `Source.files` lists it."""
    root = hub_root(source) if source.is_on_hub else locate(fixed_part(source.path))
    return entry.path.below(root) or entry.path.name


def refuse_swept_in(train: Sequence[Source], held_out: Sequence[Source]) -> None:
    """A folder or glob of training files often holds the test file too, which would inflate every score."""
    for source, other in product(train, held_out):
        if source.path == other.path and _robot_root(source):
            starts, stops = zip(
                *((each.robot and each.robot.episodes) or (0, math.inf) for each in (source, other)), strict=True
            )
            if max(starts) < min(stops):
                warn(f"Episodes of {source.path} are in both data.train and data.eval. Part them with robot.episodes.")
    reserved = {e.path: other.path for n, other in enumerate(held_out) for e in _matches(other, f"data.eval.{n}")}
    for number, source in enumerate(train if reserved else ()):
        for entry in _matches(source, f"data.train.{number}"):
            if entry.path not in reserved:
                continue
            if str(entry.path) != source.path and reserved[entry.path] != source.path:
                raise InputError(
                    f"data.train.{number}.path also takes in {entry.path}, which data.eval holds out. "
                    "Narrow it with a glob such as *train*."
                )
            warn(f"{entry.path} is in both data.train and data.eval, so its scores are not held out.")


def _suffix(entry: Entry) -> str:
    return PurePosixPath(entry.path.name).suffix.lower()


def _matches(source: Source, key: str) -> Iterable[Entry]:
    pattern = source.path
    if _robot_root(source):
        return ()
    if source.is_on_hub:
        root = hub_root(source)
        tables = [entry for entry in root.list() if _is_visible(entry.path.below(root)) and _is_table(entry)]
        return _readable(pattern, split_files(source, key, tables))
    if entry := locate(pattern).stat():
        if _suffix(entry) not in TABLES:
            raise InputError(f"{pattern}: the name of a data file ends in one of {', '.join(TABLES)}.")
        return [entry]
    fixed, wild = split_glob(pattern)
    folder, wanted = locate(fixed), glob_pattern(wild)
    named = ((entry.path.below(folder), entry) for entry in folder.list())
    return _readable(pattern, (e for name, e in named if wanted.fullmatch(name) and _is_visible(name) and _is_table(e)))


def _is_visible(name: str) -> bool:
    return "/." not in f"/{name}"


def _is_table(entry: Entry) -> bool:
    return _suffix(entry) in (*TABLES, *_OTHER_TABLES) and entry.path.name not in _METADATA


def _readable(pattern: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        if _suffix(entry) not in TABLES:
            raise InputError(
                f"{pattern} takes in {entry.path.name}, and only {', '.join(TABLES)} files are read. "
                "Convert it, or leave it out with a glob such as *.parquet."
            )
        yield entry
