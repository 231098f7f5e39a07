"""Sight and hearing in one shape, so that one cache and one path serve both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from stillhouse.data.audio import Clip, encode_sound
from stillhouse.data.images import DECODING_VERSION, Noise, Picture
from stillhouse.models.family import Family, Grid, Network, Stage, is_trainable, settings_of

BLANK = Picture(b"P5 16 1 255 " + bytes(16))


@dataclass(frozen=True)
class Sense:
    stages: list[Stage]
    grid: Callable[[Any], Grid]
    read: Callable[[Any], Tensor]
    """The first stage's input."""
    arrange: Callable[[Tensor, Grid], Tensor]
    settings: Callable[[], list[Any]]
    """All but the weights that decides the stages' output."""
    blank: Callable[[], Picture | Clip]
    tiles: Callable[[int], int]
    """How many the first stage takes for that many embeddings, roughly."""

    @property
    def frozen(self) -> list[Stage]:
        """The stages before the first trainable one."""
        return list(takewhile(lambda stage: not is_trainable(stage.module), self.stages))

    @property
    def live(self) -> list[Stage]:
        return self.stages[len(self.frozen) :]


def sight(family: Family, network: Network) -> Sense:
    def pixels(picture: Picture) -> Tensor:
        values = family.pixels(picture)
        if isinstance(picture, Noise):
            return torch.randn(values.shape, generator=torch.Generator().manual_seed(picture.seed))
        return values

    def settings() -> list[Any]:
        libraries = map(version, ("transformers", "torchvision", "pillow"))
        return [settings_of(family.config.vision_config), family.image_settings(), [DECODING_VERSION, *libraries]]

    return Sense(
        family.stages(network),
        family.grid,
        pixels,
        partial(family.arrange, network),
        settings,
        lambda: BLANK,
        lambda embeddings: embeddings // family.slots_per_tile,
    )


def hearing(family: Family, network: Network) -> Sense:
    """Without ears it has no stages, and is never used."""
    ears: Any = family.ears
    stages = ears.stages(network) if ears else []
    return Sense(
        stages,
        lambda clip: ears.grid(clip),
        lambda clip: ears.spectrum(clip),
        lambda rows, _: rows,
        lambda: [ears.settings(), *map(version, ("transformers", "soundfile", "soxr"))],
        lambda: Clip(encode_sound([0.0], ears.rate)),
        lambda embeddings: ears.encoder_positions(embeddings) // stages[0].tokens_per_tile,
    )
