"""Pictures to embeddings. Stages before the first trainable one see each distinct picture once."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import takewhile
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stillhouse.background import parallel
from stillhouse.data.images import DECODING_VERSION, Picture
from stillhouse.digests import digest
from stillhouse.models.cache import FeatureCache
from stillhouse.models.family import Family, Network, Stage
from stillhouse.models.hardware import to_device
from stillhouse.models.onednn import prepack
from stillhouse.telemetry import metrics

BLANK = Picture(b"P5 16 1 255 " + bytes(16))


@dataclass(frozen=True)
class Media:
    digest: str
    tensor: Tensor
    encoded: bool
    """Whether it has been through the frozen stages. If not, it is pixels."""


def is_trainable(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def split_stages(family: Family, network: Network) -> tuple[list[Stage], list[Stage]]:
    """Those before the first trainable one, and the rest."""
    stages = family.stages(network)
    frozen = list(takewhile(lambda stage: not is_trainable(stage.module), stages))
    return frozen, stages[len(frozen) :]


class Features:
    def __init__(
        self, family: Family, network: Network, dtype: torch.dtype, device: torch.device, cache: FeatureCache
    ) -> None:
        self.frozen, self.live = split_stages(family, network)
        self.tiles_encoded = 0
        """By the frozen stages, so far."""
        self.tiles_live = 0
        """That have been through the other stages, so far."""
        self._family, self._dtype, self._device, self._cache = family, dtype, device, cache
        self._key = self._fingerprint() if cache.enabled else ""
        self._decoded = WeakValueDictionary[str, Media]()  # What the packs in flight hold.
        # One tile at a time stays in a CPU's cache.
        self._tiles_at_once = 64 if device.type == "cuda" else 1

    def load(self, pictures: list[Picture]) -> list[Media]:
        """The host's share of the work, which may run in the background."""
        return list(parallel(self._load, pictures))

    def embed(self, media: list[Media], in_one_call: bool = False) -> Tensor:
        """One row for each image token, in order."""
        hidden = torch.cat([to_device(tensor, self._device) for tensor in self._through_frozen(media)])
        self.tiles_live += len(hidden)
        for stage in self.live:
            hidden = self._run(stage, hidden) if stage.attention_width and not in_one_call else stage.run(hidden)
        return hidden.flatten(0, -2)

    def touch(self) -> Tensor:
        """Zero, by way of one call to every stage that is not frozen."""
        hidden = self._blank
        for stage in self.live:
            hidden = stage.run(hidden)
        return 0 * hidden.flatten()[0]

    @cached_property
    def _blank(self) -> Tensor:
        return to_device(self._through_frozen([self._load(BLANK)])[0][:1], self._device)

    def _load(self, picture: Picture) -> Media:
        if (features := self._cached(picture.digest)) is not None:
            return Media(picture.digest, features, encoded=True)
        if (media := self._decoded.get(picture.digest)) is None:
            media = Media(picture.digest, self._family.pixels(picture).to(self._dtype), encoded=not self.frozen)
            self._decoded[picture.digest] = media
        return media

    def _cached(self, picture: str) -> Tensor | None:
        return self._cache.get(self._key, picture) if self.frozen else None

    def _through_frozen(self, media: list[Media]) -> list[Tensor]:
        # An earlier pack may have encoded a picture since this one was loaded.
        known = {item.digest: item.tensor if item.encoded else self._cached(item.digest) for item in media}
        ready = {name: tensor for name, tensor in known.items() if tensor is not None}
        fresh = [item for item in media if item.digest not in ready]
        if self.frozen:
            metrics.add("feature_cache_hits", len(ready))
            metrics.add("feature_cache_misses", len(fresh))
        if fresh:
            hidden = torch.cat([to_device(item.tensor, self._device) for item in fresh])
            if not self.tiles_encoded:
                for stage in self.frozen:
                    prepack(stage.module, stage.tokens_per_tile)
            self.tiles_encoded += len(hidden)
            # Without autocast, so that the result does not depend on what else is trained.
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                for stage in self.frozen:
                    hidden = self._run(stage, hidden)
            outputs = hidden.split([len(item.tensor) for item in fresh])
            ready |= {item.digest: output for item, output in zip(fresh, outputs, strict=True)}
            list(parallel(lambda item: self._cache.put(self._key, item.digest, ready[item.digest]), fresh))
        return [ready[item.digest] for item in media]

    def _run(self, stage: Stage, hidden: Tensor) -> Tensor:
        return torch.cat([stage.run(tiles) for tiles in hidden.split(self._tiles_at_once)])

    def _fingerprint(self) -> str:
        weights = hashlib.sha256()
        for stage in self.frozen:
            for tensor in stage.module.state_dict().values():
                weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        config = self._family.config.vision_config.to_dict()
        return digest(
            weights.hexdigest(),
            {key: value for key, value in config.items() if key not in ("dtype", "_name_or_path")},
            self._family.image_settings(),
            [DECODING_VERSION, *map(version, ("transformers", "torchvision", "pillow"))],
            str(self._dtype),
            self._device.type,
        )
