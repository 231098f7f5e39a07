"""Figures of a data set, from what its index knows. No row is read again."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from stillhouse.data.dataset import Dataset
from stillhouse.data.split import shares_media
from stillhouse.recipe.data import TRACKS, Track


@dataclass(frozen=True)
class SourceFigures:
    rows: int
    pictured: int
    hinted: int
    tokens: int
    supervised: int


@dataclass(frozen=True)
class Finding:
    """Some rows, and where the first of them are."""

    rows: int
    examples: list[str]


class Statistics:
    """Of the usable rows. Lengths are in tokens, as the student sees a row."""

    def __init__(self, data: Dataset) -> None:
        self.data, self._facts = data, data.facts()
        self.lengths: NDArray[np.int32] = self._facts["tokens"].to_numpy()
        self._segments = np.repeat(np.arange(len(data.segments)), [segment.usable for segment in data.segments])

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def embeddings(self, kind: Literal["picture", "clip"]) -> NDArray[np.int32]:
        """Of each distinct one. Each frame of a video is a picture, and what a teacher alone is given counts too."""
        items, tokens = (pc.list_flatten(self._facts[name]).to_numpy() for name in (f"{kind}s", f"{kind}_tokens"))
        return tokens[np.unique(items, return_index=True)[1]]

    @property
    def tracks(self) -> dict[Track, int]:
        return dict(zip(TRACKS, np.bincount(self._facts["track"].to_numpy(), minlength=3).tolist(), strict=True))

    @cached_property
    def sources(self) -> dict[str, SourceFigures]:
        numbers = {name: number for number, name in enumerate(self.data.sources)}
        of_rows = np.array([numbers[segment.source] for segment in self.data.segments])[self._segments]
        columns = [None, *(self._facts[name].to_numpy() for name in ("pictured", "hinted", "tokens", "supervised"))]
        sums = [np.bincount(of_rows, column, len(numbers)) for column in columns]
        return {name: SourceFigures(*(int(each[number]) for each in sums)) for name, number in numbers.items()}

    def histogram(self, bins: int = 8) -> list[tuple[int, int, int]]:
        """The shortest and the longest length of each bin, and its rows. Bins widen, so that outliers show."""
        edges = np.unique(np.geomspace(self.lengths.min(), self.longest + 1, bins + 1).round().astype(int))
        counts = np.histogram(self.lengths, edges)[0]
        return list(zip(edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts.tolist(), strict=True))

    def duplicates(self) -> Finding:
        """Rows that equal an earlier one."""
        contents = self._facts["content"].combine_chunks()
        firsts = pc.index_in(contents, contents).to_numpy()
        return self._finding(firsts != np.arange(len(firsts)), firsts, self)

    def also_in(self, other: "Statistics") -> Finding:
        """Rows that equal one of the other's."""
        found = pc.index_in(self._facts["content"], other._facts["content"].combine_chunks()).fill_null(-1).to_numpy()
        return self._finding(found >= 0, found, other)

    def same_subject_as(self, other: "Statistics") -> Finding:
        """Rows with a picture that one of the other's has, or without pictures and with the same user's words."""
        alike = np.isin(self._facts["subject"].to_numpy(), other._facts["subject"].to_numpy())
        return self._finding(alike | shares_media(self._facts, other._facts), None, other)

    def _finding(self, found: NDArray[np.bool_], partners: Any, other: "Statistics") -> Finding:
        examples = [
            self._place(row) + ("" if partners is None else f" equals {other._place(partners[row])}")
            for row in np.flatnonzero(found)[:3]
        ]
        return Finding(int(found.sum()), examples)

    def _place(self, row: Any) -> str:
        return f"{self.data.segments[self._segments[row]].file.entry.path}, row {self._facts['row'][int(row)]}"
