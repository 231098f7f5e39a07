"""What a query is searched among: the distinct targets, negatives and candidates of some rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.sample import Origin, Sample, Turn
from stillhouse.data.spool import Spool

Matrix = NDArray[np.float32]
VectorsByKey = Mapping[str, Matrix]


@dataclass(frozen=True)
class Member:
    item: Turn
    id: str
    origin: Origin
    """Of the first row that has it."""


class Pool:
    """Members are numbered as they first appear, and wait on disk."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._numbers: dict[str, int] = {}
        self._right: dict[str, set[int]] = defaultdict(set)
        self.members = Spool[Member]()
        for sample in samples:
            query, target, *others = sample.turns
            for item in (target, *others):
                if item.key not in self._numbers:
                    self._numbers[item.key] = self.members.append(Member(item, sample.id, sample.origin))
            self._right[query.key].add(self._numbers[target.key])

    def __len__(self) -> int:
        return len(self._numbers)

    def numbers(self, items: Iterable[Turn]) -> list[int]:
        """Each once."""
        return list(dict.fromkeys(self._numbers[item.key] for item in items))

    def right_for(self, query: Turn) -> list[int]:
        """The targets of every row with this query."""
        return sorted(self._right[query.key])

    def matrix(self, tables: Iterable[VectorsByKey]) -> Matrix:
        """A row for each member. Where several tables have one, the last counts."""
        matrix = None
        for table in tables:
            for key, vector in table.items():
                matrix = np.zeros((len(self), len(vector)), np.float32) if matrix is None else matrix
                if key in self._numbers:
                    matrix[self._numbers[key]] = vector
        assert matrix is not None
        return matrix
