"""How a model hears: by its own encoder, which its family describes, or by one that is attached."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from stillhouse.data.audio import Clip
from stillhouse.errors import RowError
from stillhouse.models.family import Grid, Network, Stage


class Ears(ABC):
    modules: ClassVar[tuple[str, ...]]
    """Those that only audio passes through."""
    channels = 1
    marker: str
    """Stands for a whole clip in the chat template."""
    token: int
    """Stands for one embedding, once the marker is expanded."""

    def __init__(self, extractor: Any) -> None:
        self.extractor, self.rate = extractor, extractor.sampling_rate

    def part(self) -> dict[str, str]:
        """A clip in a message."""
        return {"type": "audio"}

    @abstractmethod
    def grid(self, clip: Clip) -> Grid:
        """Its embeddings, and then whatever else the stages must know."""

    def expand(self, clip: Clip) -> str:
        return self.marker * self.grid(clip)[0]

    @abstractmethod
    def spectrum(self, clip: Clip) -> Tensor:
        """The first stage's input."""

    @abstractmethod
    def stages(self, network: Network) -> list[Stage]: ...

    @abstractmethod
    def settings(self) -> Any:
        """All but the weights that decides a clip's features."""

    def encoder_positions(self, embeddings: int) -> int:
        return embeddings

    def _length_within(self, clip: Clip, longest: int) -> int:
        """The model's own processor would cut it without a word."""
        if (length := clip.length(self.rate)) > longest:
            raise RowError(
                f"{clip} lasts {length / self.rate:.2f} seconds, and the model hears at most {longest / self.rate:g}. "
                "Cut it into clips, or set data.audio_seconds to hear only its start."
            )
        return length


def in_tiles(frames: Tensor, size: int) -> Tensor:
    """The last is filled with zeros."""
    return torch.nn.functional.pad(frames, (0, 0, 0, -len(frames) % size)).unflatten(0, (-1, size))
