"""The usable rows of some sources, read in order or as a plan picks them."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, islice
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from stillhouse.data.facts import read_facts
from stillhouse.data.files import DataFile, Reading, find_files
from stillhouse.data.formats import check_fields
from stillhouse.data.index import Block, Failure, Inspector, Shelf, index_file
from stillhouse.data.mixing import Ingredient, Mixture
from stillhouse.data.plan import WINDOW_SEGMENTS, Plan
from stillhouse.data.sample import Origin, Sample
from stillhouse.data.spool import Spool
from stillhouse.data.tables import Extent
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.recipe.data import Source
from stillhouse.store import StorePath
from stillhouse.telemetry import log, progress


@dataclass(frozen=True)
class Segment:
    """An extent of a file, with what the index knows of it."""

    source: str
    file: DataFile
    extent: Extent
    blocks: list[Block]
    facts: StorePath
    """Of the whole file."""

    @property
    def usable(self) -> int:
        return sum(block.usable for block in self.blocks)

    def read(self, wanted: Callable[[Block], bool] = lambda _: True) -> Iterator[tuple[Block, list[Sample]]]:
        """The wanted blocks that have a usable row. Nothing after the last of them is fetched."""
        if not (chosen := {number for number, block in enumerate(self.blocks) if block.usable and wanted(block)}):
            return
        path = self.file.entry.path
        self.file.require_unchanged("the job was running")
        rows = self.file.table.rows(self.extent)
        for number, block in enumerate(self.blocks[: max(chosen) + 1]):
            if number not in chosen:
                deque(islice(rows, block.rows), maxlen=0)
                continue
            usable, samples = set(block.positions), []
            for position, row in enumerate(islice(rows, block.rows)):
                if position in usable:
                    origin = Origin(self.source, str(path), row[0], block.digest, position)
                    samples.append(replace(self.file.sample(row), origin=origin))
            yield block, samples


@dataclass(frozen=True)
class Dataset:
    key: str
    """`data.train` or `data.eval`."""
    segments: list[Segment]

    @classmethod
    def scan(
        cls, key: str, sources: Sequence[Source], reading: Reading, inspector: Inspector, shelf: Shelf
    ) -> "Dataset":
        """Index every file, keeping the indexes on the `shelf` for later jobs."""
        files = []
        for number, source in enumerate(sources):
            check_fields(source, f"{key}.{number}")
            files.append(find_files(source, f"{key}.{number}", reading))
        segments = []
        with progress(f"Reading {key}", None) as advance:
            for name, source, its_files in zip(_names(sources), sources, files, strict=True):
                rows, unread = 0, set[str]()
                for file in its_files:
                    if rows != source.limit:
                        index, facts = index_file(file, source.limit and source.limit - rows, inspector, shelf, advance)
                        segments += [Segment(name, file, extent, blocks, facts) for extent, blocks in index.extents]
                        rows += index.rows
                        unread.update(index.unread_columns)
                if unread:
                    log(f"{key}, {name}: these columns are not used: {', '.join(sorted(unread))[:500]}.")
                if not rows:
                    raise InputError(f"{its_files[0].key}.path: {source.path} holds no rows.")
        return cls(key, segments)

    def __len__(self) -> int:
        return sum(segment.usable for segment in self.segments)

    @property
    def blocks(self) -> list[Block]:
        """Those with a usable row."""
        return [block for segment in self.segments for block in segment.blocks if block.usable]

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(segment.source for segment in self.segments))

    @property
    def failures(self) -> list[tuple[StorePath, Failure]]:
        return [(s.file.entry.path, failure) for s in self.segments for b in s.blocks for failure in b.failures]

    @property
    def digest(self) -> str:
        """Of the usable rows and how they are grouped, wherever the files lie."""
        return digest([[block.digest for block in segment.blocks] for segment in self.segments])

    @property
    def files(self) -> list[dict[str, object]]:
        """Exactly what was read."""
        read = dict.fromkeys((segment.source, segment.file.entry) for segment in self.segments)
        return [{"source": name, "path": str(e.path), "size": e.size, "version": e.version} for name, e in read]

    def facts(self) -> Any:
        """An Arrow table with a line for each usable row, in order. `facts.py` has its columns."""
        tables = []
        for (_, place), segments in groupby(self.segments, lambda segment: (segment.file.key, segment.facts)):
            blocks = [block for segment in segments for block in segment.blocks]
            table, usable, start = read_facts(place), np.zeros(sum(block.rows for block in blocks), bool), 0
            for block in blocks:
                usable[[start + position for position in block.positions]] = True
                start += block.rows
            tables.append(table.filter(usable))
        return pa.concat_tables(tables)

    def plan(self, batch_size: int, seed: int, one_source: bool = False) -> Plan | Mixture:
        groups = [list(segments) for _, segments in groupby(self.segments, lambda segment: segment.file.key)]
        sources = [([segment.usable for segment in group], group[0].file.source) for group in groups]
        if one_source or any(source.weight or source.samples for _, source in sources):
            return Mixture(
                [Ingredient(sizes, s.weight, s.samples) for sizes, s in sources], batch_size, seed, one_source
            )
        return Plan([segment.usable for segment in self.segments], batch_size, seed)

    def without(self, failures: Mapping[str, Iterable[Failure]]) -> "Dataset":
        """The same blocks, less some rows that failed later. The keys are the blocks' digests."""

        def reduced(block: Block) -> Block:
            return replace(block, failures=(*block.failures, *failures.get(block.digest, ())))

        return replace(self, segments=[replace(s, blocks=list(map(reduced, s.blocks))) for s in self.segments])

    def read(self, wanted: Callable[[Block], bool] = lambda _: True) -> Iterator[tuple[Block, list[Sample]]]:
        """The wanted blocks in order. Segments that have none are not fetched."""
        for segment in self.segments:
            yield from segment.read(wanted)

    def samples(self) -> Iterator[Sample]:
        return (sample for _, samples in self.read() for sample in samples)

    def by_source(self) -> list["Dataset"]:
        """Those with a usable row."""
        sources = (replace(self, segments=[s for s in self.segments if s.source == name]) for name in self.sources)
        return [source for source in sources if len(source)]

    def read_once(self, digests: Collection[str]) -> Iterator[tuple[Block, list[Sample]]]:
        """Blocks with equal rows have one digest, and only the first of them is read."""
        left = set(digests)
        for block, samples in self.read(lambda block: block.digest in left):
            if block.digest in left:
                left.remove(block.digest)
                yield block, samples

    def rows_in(self, digests: Collection[str]) -> int:
        """As many as `read_once` gives."""
        return sum({block.digest: block.usable for block in self.blocks if block.digest in digests}.values())

    def portions(self, digests: Collection[str], ranks: int) -> list[list[Block]]:
        """These blocks, each once, in lots to share out: a segment's together, unless that would leave ranks idle."""
        left, lots = set(digests), []
        for segment in self.segments:
            if lot := {block.digest: block for block in segment.blocks if block.usable and block.digest in left}:
                lots.append(list(lot.values()))
                left -= lot.keys()
        size = max(1, sum(map(len, lots)) // (8 * ranks))
        return [lot[start : start + size] for lot in lots for start in range(0, len(lot), size)]

    def picker(self, at_hand: int = WINDOW_SEGMENTS) -> Callable[[int, int], Sample]:
        """Random access by segment and usable row. The segments in use wait on disk, not in memory."""

        @lru_cache(2 * at_hand)
        def spooled(segment: int) -> Spool[Sample]:
            spool = Spool[Sample]()
            for _, samples in self.segments[segment].read():
                for sample in samples:
                    spool.append(sample)
            pa.default_memory_pool().release_unused()  # It would keep the pages' memory, which nothing else can use.
            return spool

        return lambda segment, row: spooled(segment)[row]


def _names(sources: Sequence[Source]) -> list[str]:
    """Each source's given name or its file's, lengthened where two would be the same."""
    paths = [PurePosixPath(_spelt_out(source)) for source in sources]
    stems = Counter(path.stem for path in paths)
    names = [p.stem if stems[p.stem] == 1 and p.stem != "*" else f"{p.parent.name}/{p.stem}" for p in paths]
    return [
        source.name or (name if names.count(name) == 1 else f"{name} ({number})")
        for number, (source, name) in enumerate(zip(sources, names, strict=True))
    ]


def _spelt_out(source: Source) -> str:
    """As a file's path. A dot in the name of a data set on the hub does not start an ending."""
    return "-".join(filter(None, (source.path, source.subset, source.split))) + ".hub" * source.is_on_hub
