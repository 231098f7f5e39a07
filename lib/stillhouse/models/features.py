"""Pictures to embeddings. Stages before the first trainable one see each distinct picture once."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.metadata import version
from itertools import takewhile
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stillhouse.background import parallel
from stillhouse.data.images import DECODING_VERSION, Noise, Picture
from stillhouse.data.spool import Spool
from stillhouse.digests import digest
from stillhouse.models.cache import FeatureCache
from stillhouse.models.family import Family, Grid, Network, Stage, is_trainable
from stillhouse.models.flops import StageFlops
from stillhouse.models.hardware import to_device
from stillhouse.models.onednn import prepack
from stillhouse.telemetry import metrics

BLANK = Picture(b"P5 16 1 255 " + bytes(16))


@dataclass(frozen=True)
class Media:
    digest: str
    grid: Grid
    tensor: Tensor
    encoded: bool
    """Whether it has been through the frozen stages. If not, it is pixels."""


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
        self.flops = 0
        """Of all stages, so far."""
        self._costs = lru_cache(StageFlops)
        self._family, self._network, self._dtype, self._device, self._cache = family, network, dtype, device, cache
        self._key = self._fingerprint() if cache.enabled and self.frozen else ""
        self._decoded = WeakValueDictionary[str, Media]()  # What the packs in flight hold.
        self._spare: tuple[Spool[Tensor], dict[str, int]] | None = None
        # One tile at a time stays in a CPU's cache.
        self._tiles_at_once = 64 if device.type == "cuda" else 1

    def load(self, pictures: list[Picture]) -> list[Media]:
        """The host's share of the work, which may run in the background."""
        return list(parallel(self._load, pictures))

    def embed(self, media: list[Media], in_one_call: bool = False) -> Tensor:
        """One row for each image token, in order."""
        tiles = self._through_frozen(media)
        self.flops += sum(
            self._costs(stage, torch.is_grad_enabled()).of(len(each)) for stage in self.live for each in tiles
        )
        return self._through_live(tiles, [item.grid for item in media], in_one_call)

    @contextmanager
    def kept(self, wanted: bool) -> Iterator[None]:
        """Inside, what the cache does not admit waits on the scratch disk, so no picture is encoded twice."""
        self._spare = (Spool(), {}) if wanted else None
        try:
            yield
        finally:
            self._spare = None

    def touch(self) -> Tensor:
        """Zero, by way of one call to every stage that is not frozen."""
        return 0 * self._through_live(*self._blank, in_one_call=True).flatten()[0]

    @cached_property
    def _blank(self) -> tuple[list[Tensor], list[Grid]]:
        media = self._load(BLANK)
        return self._through_frozen([media]), [media.grid]

    def _through_live(self, tiles: list[Tensor], grids: list[Grid], in_one_call: bool) -> Tensor:
        sizes, hidden = list(map(len, tiles)), torch.cat([to_device(each, self._device) for each in tiles])
        for stage in self.live:
            in_parts = stage.attention_width and not in_one_call
            hidden = self._run(stage, hidden, sizes, grids) if in_parts else stage.run(hidden, grids)
        pictures = zip(hidden.split(sizes), grids, strict=True)
        return torch.cat([self._family.arrange(self._network, *picture) for picture in pictures])

    def _load(self, picture: Picture) -> Media:
        grid = self._family.grid(picture)
        if (features := self._cached(picture.digest)) is not None:
            return Media(picture.digest, grid, features, encoded=True)
        if (media := self._decoded.get(picture.digest)) is None:
            media = Media(picture.digest, grid, self._pixels(picture).to(self._dtype), encoded=not self.frozen)
            self._decoded[picture.digest] = media
        return media

    def _pixels(self, picture: Picture) -> Tensor:
        pixels = self._family.pixels(picture)
        if isinstance(picture, Noise):
            return torch.randn(pixels.shape, generator=torch.Generator().manual_seed(picture.seed))
        return pixels

    def _cached(self, picture: str) -> Tensor | None:
        if (spare := self._spare) and picture in spare[1]:
            return spare[0][spare[1][picture]]
        return self._cache.get(self._key, picture) if self.frozen else None

    def _keep(self, features: dict[str, Tensor]) -> None:
        admitted = parallel(lambda picture: self._cache.put(self._key, picture, features[picture]), features)
        for picture, is_admitted in zip(features, admitted, strict=True):
            if self._spare and not is_admitted:
                self._spare[1][picture] = self._spare[0].append(features[picture].to("cpu", copy=True))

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
                    prepack(stage.module, stage.tokens_per_tile * (len(fresh[0].tensor) if stage.whole_pictures else 1))
            sizes = [len(item.tensor) for item in fresh]
            self.tiles_encoded += len(hidden)
            self.flops += sum(self._costs(stage, False).of(size) for stage in self.frozen for size in sizes)
            # Without autocast, so that the result does not depend on what else is trained.
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                for stage in self.frozen:
                    hidden = self._run(stage, hidden, sizes, [item.grid for item in fresh])
            encoded = {item.digest: output for item, output in zip(fresh, hidden.split(sizes), strict=True)}
            self._keep(encoded)
            ready |= encoded
        return [ready[item.digest] for item in media]

    def _run(self, stage: Stage, hidden: Tensor, sizes: list[int], grids: list[Grid]) -> Tensor:
        if not stage.whole_pictures:
            return torch.cat([stage.run(tiles, []) for tiles in hidden.split(self._tiles_at_once)])
        if self._device.type == "cuda":
            return stage.run(hidden, grids)
        return torch.cat([stage.run(tiles, [grid]) for tiles, grid in zip(hidden.split(sizes), grids, strict=True)])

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
