"""The files that a source names, and the samples in each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from stillhouse.data.formats import parse_row
from stillhouse.data.sample import Sample
from stillhouse.data.tables import TABLES, Row, Table
from stillhouse.errors import InputError, RowError
from stillhouse.recipe.schema import Source
from stillhouse.store import Entry, locate
from stillhouse.telemetry import warn

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_OTHER_TABLES = (".json", ".csv", ".tsv", ".arrow", ".gz", ".zst", ".xlsx")
_METADATA = ("dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class DataFile:
    entry: Entry
    table: Table
    source: Source
    key: str
    """The source's place in the recipe, such as `data.train.0`."""
    hints: bool
    """Whether samples keep what the teacher alone sees."""

    def sample(self, row: Row, unread: set[str] | None = None) -> Sample:
        cells = row[1]
        if isinstance(cells, RowError):
            raise cells
        return parse_row(cells, self.source, self.entry.path.parent, self.hints, unread)


def find_files(source: Source, key: str, hints: bool) -> list[DataFile]:
    entries = sorted(_matches(source.path), key=lambda entry: str(entry.path))
    if source.files:
        found = {name_in(source, entry): entry for entry in entries}
        for name in set(source.files) - found.keys():
            raise InputError(f"{key}.files: {source.path} does not take in {name}. It may have been removed.")
        entries = [found[name] for name in sorted(set(source.files))]
    if not entries:
        raise InputError(
            f"{key}.path: found no {' or '.join(TABLES)} file at {source.path}. "
            "Fix the path; a relative one starts at the recipe's folder."
        )
    return [DataFile(entry, TABLES[_suffix(entry)](entry.path), source, key, hints) for entry in entries]


def fixed_part(pattern: str) -> str:
    """The file or folder in which all of a glob's matches lie."""
    return _split(pattern)[0]


def name_in(source: Source, entry: Entry) -> str:
    """As `Source.files` lists it."""
    return entry.path.below(locate(fixed_part(source.path))) or entry.path.name


def _split(pattern: str) -> tuple[str, str]:
    fixed, *wild = re.split(r"/(?=[^/]*[*?])", pattern, maxsplit=1)
    return fixed or "/", wild[0] if wild else "**"


def refuse_swept_in(train: Sequence[Source], held_out: Sequence[Source]) -> None:
    """A folder or glob of training files often holds the test file too, which would inflate every score."""
    reserved = {entry.path: other.path for other in held_out for entry in _matches(other.path)}
    for number, source in enumerate(train if reserved else ()):
        for entry in _matches(source.path):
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


def _matches(pattern: str) -> Iterator[Entry]:
    if entry := locate(pattern).stat():
        if _suffix(entry) not in TABLES:
            raise InputError(f"{pattern}: the name of a data file ends in one of {', '.join(TABLES)}.")
        yield entry
        return
    fixed, wild = _split(pattern)
    pieces = re.split(r"(\*\*/|\*\*|\*|\?)", wild)
    wanted = re.compile("".join(_WILDCARDS.get(piece, re.escape(piece)) for piece in pieces) + "(?:/.*)?")
    folder = locate(fixed)
    for entry in folder.list():
        relative = entry.path.below(folder)
        if not wanted.fullmatch(relative) or "/." in f"/{relative}":
            continue
        if _suffix(entry) in TABLES:
            yield entry
        elif _suffix(entry) in _OTHER_TABLES and entry.path.name not in _METADATA:
            raise InputError(
                f"{pattern} takes in {relative}, and only {', '.join(TABLES)} files are read. "
                "Convert it, or leave it out with a glob such as *.parquet."
            )
