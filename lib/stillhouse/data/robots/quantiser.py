"""Residual k-means over windows of a few steps."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from stillhouse.data.robots.motion import Values

_ITERATIONS = 20


class Quantiser(BaseModel, frozen=True):
    """Code 0 of every book is zero, so no level adds to the error. Absent dimensions are NaN, and have no say."""

    window: int
    books: list[list[list[float]]]
    error: float
    """The RMS of a round trip, over the chunks that it was fitted to."""

    @classmethod
    def fit(cls, chunks: list[Values], window: int, levels: int, codes: int) -> "Quantiser":
        left, numbers, books = np.concatenate([_windows(each, window) for each in chunks]), np.random.RandomState(0), []
        known = ~np.isnan(left)
        for _ in range(levels):
            book = np.nan_to_num(left[numbers.choice(len(left), codes, replace=len(left) < codes)])
            book[0] = 0
            for _ in range(_ITERATIONS):
                members = np.eye(codes, dtype=np.float32)[_nearest(left, book), 1:].T
                counts = members @ known
                np.divide(members @ np.nan_to_num(left), counts, out=book[1:], where=counts > 0)
            books.append(book.astype(float).round(5))
            left = left - book[_nearest(left, book)]
        return cls(window=window, books=[book.tolist() for book in books], error=float(np.nanmean(left**2) ** 0.5))

    def encode(self, chunk: Values) -> NDArray[np.int64]:
        """Windows by levels."""
        left, codes = _windows(chunk, self.window), []
        for book in self._books:
            codes.append(_nearest(left, book))
            left = left - book[codes[-1]]
        return np.stack(codes, axis=1)

    def decode(self, codes: NDArray[np.int64]) -> Values:
        """Whole windows of steps."""
        return self._books[np.arange(codes.shape[1]), codes].sum(axis=1).reshape(len(codes) * self.window, -1)

    @cached_property
    def _books(self) -> Values:
        return np.array(self.books, np.float32)


def _windows(chunk: Values, window: int) -> Values:
    steps = np.pad(chunk, ((0, -len(chunk) % window), (0, 0)), constant_values=np.nan)
    return steps.reshape(len(steps) // window, -1)


def _nearest(points: Values, book: Values) -> NDArray[np.int64]:
    return (~np.isnan(points) @ (book**2).T - 2 * np.nan_to_num(points) @ book.T).argmin(axis=1)
