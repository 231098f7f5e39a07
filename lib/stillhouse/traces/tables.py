"""Parquet files that name their version and their place, and a folder with one for each block of rows."""

import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.background import parallel
from stillhouse.data.plan import WINDOW_ROWS
from stillhouse.data.sample import Origin
from stillhouse.data.spool import Spool
from stillhouse.data.tables import BLOCK_ROWS
from stillhouse.errors import InputError, MissingError
from stillhouse.store import StorePath
from stillhouse.store.documents import FORMAT_VERSION, DamagedError, check_version
from stillhouse.telemetry import warn

_SPOOLED_SHARDS = 2 * WINDOW_ROWS // BLOCK_ROWS
WAY_OUT = "Run `stillhouse collect` with this recipe."


def encode_table(columns: dict[str, Any], name: str, **options: Any) -> bytes:
    """`name` says which model and block it is for, so that a misplaced file is noticed."""
    output = io.BytesIO()
    table = pa.table(columns, metadata={"format_version": str(FORMAT_VERSION), "name": name})
    options |= {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, output, compression="zstd", **options)
    return output.getvalue()


@contextmanager
def decoded_table(data: bytes, name: str) -> Iterator[Any]:
    """A table that does not have what the block expects counts as damaged too."""
    try:
        table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(use_threads=False)
        metadata = table.schema.metadata or {}
        version, found = int(metadata[b"format_version"]), metadata[b"name"].decode()
        check_version(version, f"The shard {name}")
        if found != name:
            raise DamagedError(f"The shard {name} holds the traces of {found}.")
        yield table
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise DamagedError(f"The shard {name} is damaged.") from error


class Shards(ABC):
    """Blocks are given by their digests."""

    def __init__(self, place: StorePath) -> None:
        """`place` is named by a digest of everything that decides what a shard holds."""
        self.place = place

    @abstractmethod
    def read(self, block: str) -> Any:
        """Raises `DamagedError`."""

    def finished(self, blocks: Collection[str]) -> set[str]:
        """Those that have a sound shard."""

        def is_sound(block: str) -> bool:
            try:
                self.read(block)
            except DamagedError as error:
                warn(f"{error} It is collected again.", on_any_rank=True)
                return False
            return True

        present = sorted(self._present(".parquet").intersection(blocks))
        return {block for block, sound in zip(present, parallel(is_sound, present), strict=True) if sound}

    def read_for_training(self, block: str) -> Any:
        try:
            return self.read(block)
        except (DamagedError, MissingError) as error:
            raise InputError(f"{error} {WAY_OUT}") from error

    def _present(self, suffix: str) -> set[str]:
        names = (entry.path.name for entry in self.place.list())
        return {name.removesuffix(suffix) for name in names if name.endswith(suffix)}

    def _name(self, block: str) -> str:
        return f"{self.place.name}/{block}"

    def _shard(self, block: str) -> StorePath:
        return self.place / f"{block}.parquet"


class SpooledRows[T]:
    """Training picks rows from many shards at a time, so those wait on disk and not in memory."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._spool, self._starts = shards, Spool[T | None](), dict[str, int]()

    def of(self, origin: Origin) -> T | None:
        if origin.block not in self._starts:
            if len(self._starts) >= _SPOOLED_SHARDS:
                self._spool, self._starts = Spool(), {}
            rows = self._shards.read_for_training(origin.block)
            self._starts[origin.block] = min(self._spool.append(rows.get(row)) for row in range(BLOCK_ROWS))
        return self._spool[self._starts[origin.block] + origin.position]
