"""FAST (Pertsch and others, 2025): a cosine transform along time, rounding, and byte-pair encoding."""

import json
import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from pydantic import BaseModel
from tokenizers import Tokenizer, models, trainers

from stillhouse.data.robots.motion import Values

_SCALE = 10
_FEWEST_USES = 32
"""On little data, rarer merges would give most chunks a token of their own, which no model can learn."""
_ZERO = 0x1000
"""The character for a coefficient of 0."""


class Fast(BaseModel, frozen=True):
    """For chunks within ±1, every coefficient has a token, so a round trip is off by at most 0.05 in RMS."""

    horizon: int
    words: list[str]
    merges: list[tuple[str, str]]

    @classmethod
    def fit(cls, chunks: Iterable[Values], horizon: int, vocabulary: int) -> "Fast":
        largest = math.ceil(_SCALE * math.sqrt(horizon))
        alphabet = [chr(_ZERO + value) for value in range(-largest, largest + 1)]
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary, min_frequency=_FEWEST_USES, initial_alphabet=alphabet, show_progress=False
        )
        (tokenizer := Tokenizer(models.BPE())).train_from_iterator(map(_spelt, chunks), trainer)
        model = json.loads(tokenizer.to_str())["model"]
        return cls(horizon=horizon, words=sorted(model["vocab"], key=model["vocab"].get), merges=model["merges"])

    def encode(self, chunk: Values) -> list[int]:
        return self._tokenizer.encode(_spelt(chunk)).ids

    def decode(self, tokens: Iterable[int]) -> Values:
        values = np.array([ord(each) - _ZERO for token in tokens for each in self.words[token]]) / _SCALE
        return (_transform(self.horizon).T @ values.reshape(self.horizon, len(values) // self.horizon)).astype(
            np.float32
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(models.BPE({word: number for number, word in enumerate(self.words)}, self.merges))


def _transform(size: int) -> np.ndarray:
    """The orthonormal DCT-II."""
    matrix = np.cos(np.pi * np.arange(size)[:, None] * (np.arange(size) + 0.5) / size) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix


def _spelt(chunk: Values) -> str:
    """The lowest frequency of every dimension comes first."""
    return "".join(map(chr, _ZERO + np.rint(_SCALE * _transform(len(chunk)) @ chunk).astype(int).ravel()))
