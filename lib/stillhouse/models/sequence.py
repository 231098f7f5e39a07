"""A rendered sample: what a model reads, and where it is scored."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.audio import Clip
from stillhouse.data.images import Picture

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Slots[Item: (Picture, Clip)]:
    """The positions that the embeddings of one picture or one clip fill."""

    item: Item
    positions: Indices


@dataclass(frozen=True, eq=False)
class Sequence:
    ids: Indices
    """Exactly what the model's own processor gives for the whole conversation."""
    scored: Indices
    """The positions whose output is read. Each predicts the token after it."""
    answer: NDArray[np.bool_]
    """Which of the targets are the final answer. Empty where the outputs are pooled, and predict nothing."""
    prompt_length: int
    """Where the last assistant turn starts."""
    slots: tuple[Slots[Picture], ...]
    heard: tuple[Slots[Clip], ...] = ()

    @property
    def targets(self) -> Indices:
        return self.ids[self.scored + 1]

    def __len__(self) -> int:
        """The positions that have to be computed: nothing after the last scored one."""
        return int(self.scored[-1]) + 1

    @property
    def embeddings(self) -> tuple[dict[str, int], dict[str, int]]:
        """Their number for each picture and for each clip, by digest."""
        pictures = {slots.item.digest: len(slots.positions) for slots in self.slots}
        return pictures, {slots.item.digest: len(slots.positions) for slots in self.heard}

    def prompt(self) -> "Sequence":
        """Up to the last assistant turn, scored only where that turn's first token is predicted."""
        slots = tuple(slots for slots in self.slots if slots.positions[0] < self.prompt_length)
        return replace(self, scored=np.array([self.prompt_length - 1]), answer=np.zeros(1, bool), slots=slots)

    def answered_by(self, tokens: list[int]) -> "Sequence":
        """A prompt with these targets after it."""
        ids, scored = np.append(self.ids[: self.prompt_length], tokens), np.arange(len(tokens)) + self.prompt_length - 1
        return replace(self, ids=ids, scored=scored, answer=np.ones(len(tokens), bool))

    def followed_by(self, tokens: list[int]) -> "Sequence":
        """A longer prompt."""
        return replace(self.answered_by([*tokens, 0]), prompt_length=self.prompt_length + len(tokens)).prompt()
