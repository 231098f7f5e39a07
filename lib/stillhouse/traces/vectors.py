"""One model's vectors of each block's distinct queries and targets."""

import numpy as np
import pyarrow as pa

from stillhouse.data.pool import VectorsByKey
from stillhouse.traces.tables import Shards, decoded_table, encode_table


class Vectors(Shards):
    def write(self, block: str, vectors: VectorsByKey) -> None:
        columns = {"key": list(vectors), "vector": pa.array(vectors.values(), pa.list_(pa.float32()))}
        self._shard(block).write(encode_table(columns, self._name(block)))

    def read(self, block: str) -> VectorsByKey:
        with decoded_table(self._shard(block).read(), self._name(block)) as table:
            values = np.array(table["vector"].combine_chunks().flatten())
            return dict(zip(table["key"].to_pylist(), values.reshape(len(table), -1), strict=True))
