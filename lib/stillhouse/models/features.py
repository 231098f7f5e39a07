"""Pictures or clips to embeddings. Stages before the first trainable one are given each distinct one once."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stillhouse.background import parallel
from stillhouse.data.audio import Clip
from stillhouse.data.images import Picture
from stillhouse.data.spool import Spool
from stillhouse.digests import digest
from stillhouse.models.cache import FeatureCache
from stillhouse.models.family import Grid, Stage
from stillhouse.models.flops import StageFlops
from stillhouse.models.hardware import to_device
from stillhouse.models.onednn import prepack
from stillhouse.models.senses import Sense
from stillhouse.telemetry import metrics


@dataclass(frozen=True)
class Media:
    digest: str
    grid: Grid
    tensor: Tensor
    encoded: bool
    """Whether it has been through the frozen stages. If not, it is pixels or a spectrum."""


class Features:
    def __init__(self, sense: Sense, dtype: torch.dtype, device: torch.device, cache: FeatureCache) -> None:
        self.frozen, self.live = sense.frozen, sense.live
        self.tiles_encoded = 0
        """By the frozen stages, so far."""
        self.flops = 0
        """Of all stages so far, without `touch`."""
        self._costs = lru_cache(StageFlops)
        self._sense, self._dtype, self._device, self._cache = sense, dtype, device, cache
        self._key = self._fingerprint() if cache.enabled and self.frozen else ""
        self._decoded = WeakValueDictionary[str, Media]()  # What the packs in flight hold.
        self._spare: tuple[Spool[Tensor], dict[str, int]] | None = None
        # One tile at a time stays in a CPU's cache, but AMX is a fifth faster on two.
        self._at_once = 64 if device.type == "cuda" else 1
        self._in_pairs = device.type == "cpu" and dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()

    def load[Item: (Picture, Clip)](self, items: list[Item]) -> list[Media]:
        """The host's share of the work, which may run in the background."""
        return list(parallel(self._load, items))

    def embed(self, media: list[Media], in_one_call: bool = False) -> Tensor:
        """One row for each slot, in order."""
        return self._through_live(self._through_frozen(media), [item.grid for item in media], in_one_call)

    def cost(self, embeddings: int, is_new: bool) -> int:
        """The FLOPs of training on a picture or a clip of that size."""
        tiles, flops = max(1, self._sense.tiles(embeddings)), 0
        for stage in self._sense.stages:
            if stage in self.live or is_new or not self._cache.enabled:
                flops += self._costs(stage, stage in self.live).of(tiles)
            tiles = embeddings if stage.gives_slots else tiles
        return flops

    @contextmanager
    def kept(self, wanted: bool) -> Iterator[None]:
        """Inside, what the cache does not admit waits on the scratch disk, so nothing is encoded twice."""
        self._spare = (Spool(), {}) if wanted else None
        try:
            yield
        finally:
            self._spare = None

    def touch(self) -> Tensor:
        """Zero, by way of one call to every stage that is not frozen."""
        useful = self.flops
        zero = 0 * self._through_live(*self._blank, in_one_call=True).flatten()[0]
        self.flops = useful
        return zero

    @cached_property
    def _blank(self) -> tuple[list[Tensor], list[Grid]]:
        media = self._load(self._sense.blank())
        return self._through_frozen([media]), [media.grid]

    def _through_live(self, tiles: list[Tensor], grids: list[Grid], in_one_call: bool) -> Tensor:
        outputs = self._through(self.live, tiles, grids, in_one_call)
        return torch.cat([self._sense.arrange(*pair) for pair in zip(outputs, grids, strict=True)])

    def _load(self, item: Picture | Clip) -> Media:
        grid = self._sense.grid(item)
        if (features := self._cached(item.digest)) is not None:
            return Media(item.digest, grid, features, encoded=True)
        if (media := self._decoded.get(item.digest)) is None:
            media = Media(item.digest, grid, self._sense.read(item).to(self._dtype), encoded=not self.frozen)
            self._decoded[item.digest] = media
        return media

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
            tiles = [item.tensor for item in fresh]
            if not self.tiles_encoded:
                for stage in self.frozen:
                    prepack(stage.module, stage.tokens_per_tile * (len(tiles[0]) if stage.whole_pictures else 1))
            self.tiles_encoded += sum(map(len, tiles))
            # Without autocast, so that the result does not depend on what else is trained.
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                outputs = self._through(self.frozen, tiles, [item.grid for item in fresh], in_one_call=False)
            encoded = {item.digest: output for item, output in zip(fresh, outputs, strict=True)}
            self._keep(encoded)
            ready |= encoded
        return [ready[item.digest] for item in media]

    def _through(self, stages: list[Stage], tiles: list[Tensor], grids: list[Grid], in_one_call: bool) -> list[Tensor]:
        sizes, hidden = list(map(len, tiles)), torch.cat([to_device(each, self._device) for each in tiles])
        for stage in stages:
            self.flops += sum(map(self._costs(stage, torch.is_grad_enabled()).of, sizes))
            in_parts = not in_one_call and (stage.attention_width or stage in self.frozen)
            hidden = self._in_parts(stage, hidden, sizes, grids) if in_parts else stage.run(hidden, grids)
            sizes = [grid[0] for grid in grids] if stage.gives_slots else sizes
        return list(hidden.split(sizes))

    def _in_parts(self, stage: Stage, hidden: Tensor, sizes: list[int], grids: list[Grid]) -> Tensor:
        if not (stage.whole_pictures or stage.gives_slots):
            if self._in_pairs and stage.attention_width:
                return torch.cat([self._pair(stage, tiles) for tiles in hidden.split(2)])
            return torch.cat([stage.run(tiles, []) for tiles in hidden.split(self._at_once)])
        parts = [slice(start, start + self._at_once) for start in range(0, len(sizes), self._at_once)]
        pieces = zip(hidden.split([sum(sizes[part]) for part in parts]), parts, strict=True)
        return torch.cat([stage.run(tiles, grids[part]) for tiles, part in pieces])

    def _pair(self, stage: Stage, tiles: Tensor) -> Tensor:
        """A kernel's rounding depends on its shape, so a tile for the cache is doubled if it has no partner."""
        is_cached = self._cache.enabled and stage in self.frozen
        return stage.run(tiles.expand(2, *tiles.shape[1:]) if is_cached else tiles, [])[: len(tiles)]

    def _fingerprint(self) -> str:
        weights = hashlib.sha256()
        for stage in self.frozen:
            for tensor in stage.module.state_dict().values():
                weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest(weights.hexdigest(), *self._sense.settings(), str(self._dtype), self._device.type)
