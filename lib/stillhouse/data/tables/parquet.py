"""Parquet. An extent is a run of row groups."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.data.tables.base import BLOCK_ROWS, BUFFER_BYTES, Extent, Row, refuse_long
from stillhouse.errors import InputError, gist
from stillhouse.store import StorePath

_LARGE_BATCH_BYTES = 1 << 18


class Parquet:
    def __init__(self, path: StorePath) -> None:
        self._path = path
        self._metadata: Any = None

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        with self._open() as file:
            groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        first_row, start, count = 1, 0, 0
        for stop, group in enumerate(groups, 1):
            if group.num_rows:
                refuse_long(group.total_byte_size // group.num_rows, f"{self._path}, a row from {first_row + count} on")
            count += group.num_rows
            if count >= BLOCK_ROWS or stop == len(groups):
                extent = Extent(first_row, start, stop)
                yield extent, self.rows(extent)
                first_row, start, count = first_row + count, stop, 0

    def rows(self, extent: Extent) -> Iterator[Row]:
        with self._open() as file:
            # Small batches: a row group of pictures may not fit in memory, or in one Arrow array.
            batches = file.iter_batches(16, row_groups=range(extent.start, extent.stop), use_threads=False)
            labels = _class_labels(file.schema_arrow)
            rows = (row for batch in map(_after_release, batches) for row in _as_written(batch, labels).to_pylist())
            yield from enumerate((row | _whole_numbers(row, self._gappy) for row in rows), extent.first_row)

    @cached_property
    def columns(self) -> list[str]:
        with self._open() as file:
            return file.schema_arrow.names

    def read(self, columns: list[str], start: int, stop: int) -> Any:
        """An Arrow table of some rows, counted from 0. Only the row groups that hold them are fetched."""
        with self._open() as file:
            ends = [0, *accumulate(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))]
            groups = [group for group in range(file.num_row_groups) if ends[group] < stop and ends[group + 1] > start]
            place, batches = ends[groups[0]] if groups else 0, []
            for batch in file.iter_batches(256, row_groups=groups, columns=columns, use_threads=False):
                if place + len(batch) > start:
                    batches.append(batch[max(0, start - place) : stop - place])
                if (place := place + len(batch)) >= stop:
                    break
            return pa.Table.from_batches(batches, pa.schema(map(file.schema_arrow.field, columns)))

    @cached_property
    def _gappy(self) -> set[str]:
        """Floating-point columns with a null. One empty cell makes pandas store whole numbers so."""
        with self._open() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = (group.column(number) for group in groups for number in range(group.num_columns))
            floats = (chunk for chunk in chunks if chunk.physical_type == "DOUBLE" and chunk.statistics)
            return {chunk.path_in_schema for chunk in floats if chunk.statistics.null_count}

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._path.open() as stream:
                file = pq.ParquetFile(stream, metadata=self._metadata, buffer_size=BUFFER_BYTES, pre_buffer=False)
                self._metadata = file.metadata
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{self._path} is not readable Parquet ({gist(error)}). Write or copy it again."
            ) from error


def _after_release(batch: Any) -> Any:
    """Arrow would keep the memory of each page of pictures that it has outgrown, which nothing else can use."""
    if batch.nbytes > _LARGE_BATCH_BYTES:
        pa.default_memory_pool().release_unused()
    return batch


def _whole_numbers(row: dict[str, Any], columns: set[str]) -> dict[str, int]:
    return {name: int(value) for name in columns if isinstance(value := row.get(name), float) and value.is_integer()}


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """Hugging Face datasets stores a class as a number, and the names in the file's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}


def _as_written(batch: Any, labels: dict[str, list[str]]) -> Any:
    """Classes by name, and the float32 0.1 as 0.1 and not 0.10000000149."""
    for number, (name, column) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
        if pa.types.is_float32(column.type):
            batch = batch.set_column(number, name, column.cast(pa.string()).cast(pa.float64()))
        elif name in labels and pa.types.is_integer(column.type):
            names = dict(enumerate(labels[name]))
            batch = batch.set_column(number, name, pa.array(map(names.get, column.to_pylist()), pa.string()))
    return batch
