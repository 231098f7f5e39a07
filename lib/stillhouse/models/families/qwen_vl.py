"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: pictures at their own shape, and positions in time, height and width.

A tile here is the square of patches that becomes one embedding. Qwen3-VL also taps its encoder at several
depths, and adds those features to the decoder's first layers. They travel side by side on the last axis.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from stillhouse.data.images import Picture
from stillhouse.errors import RowError
from stillhouse.models.attention import WITH_BOUNDS
from stillhouse.models.family import Family, Grid, Network, Put, Stage
from stillhouse.models.sequence import Indices, Sequence
from stillhouse.recipe.model import Group

if TYPE_CHECKING:
    from stillhouse.models.pack import Pack

_MERGERS = ("merger", "deepstack_merger_list")


class QwenVL(Family):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "projector": tuple(f"model.visual.{name}" for name in _MERGERS),
        "vision": ("model.visual",),
    }

    def processor_keys(self) -> set[str]:
        return super().processor_keys() - {"do_resize"}

    def grid(self, picture: Picture) -> Grid:
        """In tiles."""
        images, (width, height) = self.processor.image_processor, picture.size
        side = images.patch_size * images.merge_size
        try:
            resized = smart_resize(height, width, side, images.size.shortest_edge, images.size.longest_edge)
        except ValueError as error:
            raise RowError(f"The model cannot take a picture of {width} by {height} pixels: {error}.") from error
        return resized[0] // side, resized[1] // side

    def expand(self, picture: Picture) -> str:
        assert self.marker
        rows, columns = self.grid(picture)
        return self.marker * (rows * columns)

    def pixels(self, picture: Picture) -> Tensor:
        return super().pixels(picture).unflatten(0, (-1, self.processor.image_processor.merge_size**2))

    def stages(self, network: Network) -> list[Stage]:
        visual, config = network.model.visual, self.config.vision_config
        side, width = config.spatial_merge_size, getattr(config, "embed_dim", config.hidden_size)
        mergers = nn.ModuleList([visual.merger, *getattr(visual, "deepstack_merger_list", ())])
        tower = nn.ModuleList(child for name, child in visual.named_children() if name not in _MERGERS)
        visual.config._attn_implementation_internal = WITH_BOUNDS

        def encode(pixels: Tensor, grids: list[Grid]) -> Tensor:
            bypass = nn.Unflatten(0, (-1, side**2))
            patches = torch.tensor([[1, rows * side, columns * side] for rows, columns in grids], device=pixels.device)
            with standing_in(visual, dict(zip(_MERGERS, (bypass, [bypass] * (len(mergers) - 1)), strict=True))):
                output = visual(pixels.flatten(0, 1), grid_thw=patches)
            return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=-1)

        def merge(hidden: Tensor, _: list[Grid]) -> Tensor:
            taps = zip(mergers, hidden.flatten(0, 1).split(width, dim=-1), strict=True)
            return torch.cat([merger(tap.contiguous()) for merger, tap in taps], dim=-1)

        # Qwen2.5-VL's other layers attend within small windows, which costs next to nothing.
        attention = width * len(getattr(config, "fullatt_block_indexes", range(config.depth)))
        return [
            Stage("vision", tower, encode, side**2, side**2 * width * len(mergers), attention, whole_pictures=True),
            Stage("projector", mergers, merge, 1, self.text_config.hidden_size * len(mergers)),
        ]

    def positions(self, sequence: Sequence) -> Indices:
        """A picture's slots lie on its grid, and the text goes on after its longer side."""
        steps, offsets = np.ones(len(sequence), np.int64), np.zeros((3, len(sequence)), np.int64)
        for slots in sequence.slots:
            rows, columns = self.grid(slots.item)
            offsets[1:, slots.positions] = np.divmod(np.arange(rows * columns), columns)
            steps[slots.positions] = 0
            steps[slots.positions[-1]] = max(rows, columns)
        return steps.cumsum() - steps + offsets

    def inputs(self, network: Network, pack: "Pack", fillers: Tensor | None, put: Put) -> dict[str, Any]:
        if fillers is None:
            return super().inputs(network, pack, None, put)
        first, *deeper = fillers.split(self.text_config.hidden_size, dim=-1)
        is_slot = torch.zeros(1, len(pack.ids), dtype=torch.bool).index_fill(1, pack.pictures.slots, True)
        stack = {"visual_pos_masks": put(is_slot), "deepstack_visual_embeds": deeper} if deeper else {}
        return super().inputs(network, pack, first, put) | stack


@contextmanager
def standing_in(encoder: nn.Module, children: dict[str, Any]) -> Iterator[None]:
    """A stock encoder ends in its projector, which may train while the rest is cached. So that steps aside."""
    own = encoder._modules
    encoder._modules = own | children
    try:
        yield
    finally:
        encoder._modules = own
