"""From logits to each row's next token: the likeliest, or one drawn with that row's own random numbers."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from stillhouse.models.model import Model

_GROUP = 256


@dataclass(frozen=True)
class Sampling:
    min_new_tokens: int = 0
    temperature: float = 0
    """0 is greedy."""
    attempts: int = 1
    """At a first token that does not end the turn."""


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """Without the end token."""
    end: int | None = None
    entropy: float = 0
    """Of the distributions that its tokens were drawn from, summed."""

    @property
    def finished(self) -> bool:
        """False if a length limit cut it off."""
        return self.end is not None

    @property
    def tokens(self) -> list[int]:
        return self.ids if self.end is None else [*self.ids, self.end]


class Writer:
    """No media placeholder is ever chosen, nor a row that only pads the head."""

    def __init__(self, model: Model, sampling: Sampling, limits: list[int], seeds: list[int]) -> None:
        self._model, self._sampling, self.limits = model, sampling, limits
        self._random = [np.random.RandomState(divmod(seed, 2**32)) for seed in seeds if sampling.temperature]
        self.completions = [Completion() for _ in limits]

    def is_done(self, row: int) -> bool:
        return self.completions[row].finished or len(self.completions[row].ids) >= self.limits[row]

    def write(self, logits: Tensor, rows: list[int]) -> Tensor:
        """The next token of each of these rows. That of a row which is done is not recorded."""
        model, length = self._model, max(len(self.completions[row].ids) for row in rows)
        logits = logits[:, : model.renderer.vocabulary_size]
        for token in model.banned_tokens + model.stop_tokens * (length < self._sampling.min_new_tokens):
            logits[:, token] = -torch.inf
        if self._sampling.temperature:
            probabilities = (logits / self._sampling.temperature).softmax(-1)
            tokens, entropies = self._draw(probabilities, rows), torch.special.entr(probabilities).sum(-1).tolist()
            for _ in range(self._sampling.attempts - 1 if length == 0 else 0):
                is_empty = torch.isin(tokens, model.put(torch.tensor(model.stop_tokens)))
                tokens = self._draw(probabilities, rows).where(is_empty, tokens)
        else:
            tokens, entropies = logits.argmax(-1), [0.0] * len(rows)
        for row, token, entropy in zip(rows, tokens.tolist(), entropies, strict=True):
            if not self.is_done(row):
                completion = self.completions[row]
                completion.entropy += entropy
                if token in model.stop_tokens:
                    completion.end = token
                else:
                    completion.ids.append(token)
        return tokens

    def _draw(self, probabilities: Tensor, rows: list[int]) -> Tensor:
        """A race of exponential clocks between groups of tokens, and then within the winner.

        Rounding changes a race's winner only on a near tie, whereas it would move every boundary of a
        cumulative sum. Two levels need hundreds of random numbers where one would need the whole vocabulary.
        """
        groups = pad(probabilities, (0, -probabilities.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
        times = np.stack([self._random[row].standard_exponential(groups.shape[1] + _GROUP) for row in rows])
        outer, inner = self._model.put(torch.from_numpy(times).float().clamp(min=1e-30)).tensor_split([-_GROUP], dim=1)
        group = (groups.sum(-1) / outer).argmax(-1)
        return group * _GROUP + (groups[torch.arange(len(rows), device=group.device), group] / inner).argmax(-1)
