"""The shard format: one Parquet file for a block of rows, one Parquet row for a sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stillhouse.traces.tables import decoded_table, encode_table


@dataclass(frozen=True)
class Trace:
    """Every array has one entry for each target token."""

    position: int
    """The sample's, within its block."""
    sample: str
    """The digest of its content."""
    targets: NDArray[np.int32]
    ids: NDArray[np.int32]
    """[tokens, K]: the teacher's likeliest tokens."""
    log_probs: NDArray[np.float16]
    """[tokens, K], at temperature 1 and over the whole vocabulary."""
    log_tail: NDArray[np.float16]
    """[tokens, temperatures]: of the mass outside the top K."""
    weights: NDArray[np.float16]
    """KL(teacher with hints || teacher without), or 1 for a sample that has none."""


_ARRAYS = {
    "targets": pa.int32(),
    "ids": pa.int32(),
    "log_probs": pa.float16(),
    "log_tail": pa.float16(),
    "weights": pa.float16(),
}
_MATRICES = ("ids", "log_probs", "log_tail")
_SHARD_BYTES, _ROW_BYTES = 3000, 30


def estimated_bytes(shards: int, rows: int, tokens: int, top_k: int, temperatures: int) -> int:
    """Before compression, which depends on the teacher."""
    per_token = {"ids": top_k, "log_probs": top_k, "log_tail": temperatures}
    token_bytes = sum(kind.byte_width * per_token.get(field, 1) for field, kind in _ARRAYS.items())
    return shards * _SHARD_BYTES + rows * _ROW_BYTES + tokens * token_bytes


def encode(traces: list[Trace], name: str) -> bytes:
    columns = {
        "position": pa.array([trace.position for trace in traces], pa.int32()),
        "sample": pa.array([bytes.fromhex(trace.sample) for trace in traces], pa.binary(16)),
    }
    for field, kind in _ARRAYS.items():
        columns[field] = pa.array([getattr(trace, field).ravel() for trace in traces], pa.list_(kind))
    split = [f"{field}.list.element" for field in _ARRAYS]
    return encode_table(columns, name, compression_level=9, use_byte_stream_split=split)


def decode(data: bytes, name: str) -> dict[int, Trace]:
    """Traces by position."""
    with decoded_table(data, name) as table:
        return {trace.position: trace for trace in (_trace(table, row) for row in range(len(table)))}


def _trace(table: Any, row: int) -> Trace:
    arrays = {field: table[field][row].values.to_numpy() for field in _ARRAYS}
    for field in _MATRICES:
        arrays[field] = arrays[field].reshape(len(arrays["targets"]), -1)
    return Trace(table["position"][row].as_py(), table["sample"][row].as_py().hex(), **arrays)
