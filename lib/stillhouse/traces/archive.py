"""All traces of one teacher and its settings, shared by every run that uses them."""

from array import array
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.dataset import Dataset
from stillhouse.data.index import Block, Failure
from stillhouse.data.sample import Sample
from stillhouse.data.spool import Spool
from stillhouse.data.tables import BLOCK_ROWS
from stillhouse.digests import digest
from stillhouse.errors import InputError, MissingError
from stillhouse.store import StorePath, read_document, write_document
from stillhouse.store.documents import DamagedError
from stillhouse.traces.shard import Trace, decode, encode
from stillhouse.traces.tables import SPOOLED_SHARDS, WAY_OUT, Shards


class Archive(Shards):
    def __init__(self, root: StorePath, settings: dict[str, Any]) -> None:
        """`settings` is everything that decides what a trace holds."""
        super().__init__(root / digest(settings))
        self.settings = settings
        self._start_spool()

    def describe(self) -> None:
        write_document(self.place / "teacher.json", self.settings)

    def write(self, block: Block, traces: list[Trace], failures: list[Failure]) -> None:
        """The shard goes last: once it exists, the block is done."""
        if failures:
            write_document(self._failures(block.digest), {"failures": list(map(asdict, failures))})
        else:
            self._failures(block.digest).delete()
        self._shard(block.digest).write(encode(traces, self._name(block.digest)))

    def write_part(self, block: Block, traces: list[Trace]) -> None:
        """The first rows of a block, for the next attempt to go on from. Training never reads these."""
        self._part(block.digest).write(encode(traces, self._name(block.digest)))

    def read_part(self, block: Block) -> dict[int, Trace]:
        try:
            return decode(self._part(block.digest).read(), self._name(block.digest))
        except (DamagedError, MissingError):
            return {}

    def drop_parts(self, blocks: Collection[str]) -> None:
        """Once these blocks have their shards."""
        for entry in (self.place / "parts").list():
            if entry.path.name.removesuffix(".part") in blocks:
                entry.path.delete()

    def failures(self, blocks: set[str]) -> dict[str, list[Failure]]:
        """The rows of these blocks that the teacher could not score."""
        documents = {block: read_document(self._failures(block)) for block in self._present(".json") & blocks}
        return {block: [Failure(**item) for item in found["failures"]] for block, found in documents.items() if found}

    def covered(self, data: Dataset) -> Dataset:
        """The data less the rows that are listed as failed. Every other row must have been collected."""
        blocks = {block.digest for block in data.blocks}
        if missing := blocks - self._present(".parquet"):
            raise InputError(
                f"{self.place} lacks the traces of {len(missing):,} of {len(blocks):,} blocks of rows, for "
                f"this teacher in {self.settings['precision']}. {WAY_OUT}"
            )
        return data.without(self.failures(blocks))

    def trace(self, sample: Sample, targets: NDArray[np.int64]) -> Trace:
        """The sample's trace, which must be of exactly this content and these tokens."""
        block = sample.origin.block
        if block not in self._spooled:
            self._spool_shard(block)
        index = self._spooled[block][sample.origin.position]
        trace = None if index < 0 else self._spool[index]
        if trace is None or trace.sample != sample.digest() or not np.array_equal(trace.targets, targets):
            raise InputError(
                f"{sample.origin} has no trace that matches its content and its tokens. "
                f"Delete {self._shard(block)}. {WAY_OUT}"
            )
        return trace

    def _start_spool(self) -> None:
        self._spool = Spool[Trace]()
        self._spooled: dict[str, array[int]] = {}

    def _spool_shard(self, block: str) -> None:
        """Training picks rows from many shards at a time, so those wait on disk and not in memory."""
        if len(self._spooled) >= SPOOLED_SHARDS:
            self._start_spool()
        traces = self._read_for_training(block)
        indices = (self._spool.append(traces[row]) if row in traces else -1 for row in range(BLOCK_ROWS))
        self._spooled[block] = array("i", indices)

    def read(self, block: str) -> dict[int, Trace]:
        return decode(self._shard(block).read(), self._name(block))

    def _part(self, block: str) -> StorePath:
        return self.place / f"parts/{block}.part"

    def _failures(self, block: str) -> StorePath:
        return self.place / f"failures/{block}.json"
