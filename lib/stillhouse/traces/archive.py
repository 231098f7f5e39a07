"""All traces of one teacher and its settings, shared by every run that uses them."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.dataset import Dataset
from stillhouse.data.index import Block, Failure
from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.errors import InputError, MissingError
from stillhouse.store import StorePath, read_document, write_document
from stillhouse.store.documents import DamagedError
from stillhouse.traces.shard import Trace, decode, encode
from stillhouse.traces.tables import WAY_OUT, Shards, SpooledRows


class Archive(Shards):
    def __init__(self, root: StorePath, settings: dict[str, Any]) -> None:
        """`settings` is everything that decides what a trace holds."""
        super().__init__(root / digest(settings))
        self.settings = settings
        self._rows = SpooledRows[Trace](self)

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
        block, trace = sample.origin.block, self._rows.of(sample.origin)
        if trace is None or trace.sample != sample.digest() or not np.array_equal(trace.targets, targets):
            raise InputError(
                f"{sample.origin} has no trace that matches its content and its tokens. "
                f"Delete {self._shard(block)}. {WAY_OUT}"
            )
        return trace

    def read(self, block: str) -> dict[int, Trace]:
        return decode(self._shard(block).read(), self._name(block))

    def _part(self, block: str) -> StorePath:
        return self.place / f"parts/{block}.part"

    def _failures(self, block: str) -> StorePath:
        return self.place / f"failures/{block}.json"
