import io
import random
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.store.documents import DamagedError
from stillhouse.traces.shard import Trace, decode, encode


def make(lengths, k):
    numbers = np.random.RandomState(k)
    return [
        Trace(
            2 * position,
            f"{position:032x}",
            numbers.randint(0, 200_000, tokens).astype(np.int32),
            numbers.randint(0, 200_000, (tokens, k)).astype(np.int32),
            -numbers.rand(tokens, k).astype(np.float16),
            np.full((tokens, 2), -np.inf, np.float16),
            numbers.rand(tokens).astype(np.float16),
        )
        for position, tokens in enumerate(lengths)
    ]


@given(st.lists(st.integers(1, 40), max_size=6), st.integers(1, 30))
def test_a_shard_gives_back_what_went_in(lengths, k):
    traces = make(lengths, k)
    data = encode(traces, "name")
    np.testing.assert_equal([vars(trace) for trace in decode(data, "name").values()], list(map(vars, traces)))
    assert pq.read_table(io.BytesIO(data))["position"].to_pylist() == [trace.position for trace in traces]


def test_damage_to_the_values_never_goes_unnoticed():
    traces = make([200, 300], 24)
    data, choose = encode(traces, "name"), random.Random(0)
    for _ in range(100):
        damaged = bytearray(data)
        damaged[choose.randrange(len(data))] ^= 1 << choose.randrange(8)
        with suppress(DamagedError):
            np.testing.assert_equal([vars(t) for t in decode(bytes(damaged), "name").values()], list(map(vars, traces)))
    with pytest.raises(DamagedError):
        decode(data[:-10], "name")
    with pytest.raises(DamagedError, match="holds the traces of name"):
        decode(data, "another")
