"""LLaVA, with one CLIP or SigLIP tile a picture, and LLaVA-NeXT, which adds a grid of tiles cut to its shape."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, unpad_image

from stillhouse.data.images import Picture
from stillhouse.models.families.generic import can_pack
from stillhouse.models.family import Family, Grid, Network, Stage
from stillhouse.recipe.model import Group


class Llava(Family):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "vision": ("model.vision_tower",),
        "projector": ("model.multi_modal_projector", "model.image_newline"),
    }

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, config, settings)
        vision, chosen = config.vision_config, config.vision_feature_layer
        self._side = vision.image_size // vision.patch_size
        self._chosen = [chosen] if isinstance(chosen, int) else list(chosen)
        self._dropped = int(config.vision_feature_select_strategy == "default")
        self.slots_per_tile = self._side**2 + (vision.model_type == "clip_vision_model") - self._dropped

    @classmethod
    def fits(cls, config: Any) -> bool:
        is_tiled = config.vision_config.model_type in ("clip_vision_model", "siglip_vision_model")
        return is_tiled and can_pack(config.text_config)

    def image_settings(self) -> dict[str, Any]:
        return super().image_settings() | {"layers": self._chosen, "dropped": self._dropped}

    def stages(self, network: Network) -> list[Stage]:
        tower, projector, config = (
            network.model.vision_tower,
            network.model.multi_modal_projector,
            self.config.vision_config,
        )

        def encode(pixels: Tensor, _: list[Grid]) -> Tensor:
            states = tower(pixels, output_hidden_states=True).hidden_states
            return torch.cat([states[layer][:, self._dropped :] for layer in self._chosen], dim=-1)

        slots, width = self.slots_per_tile, config.hidden_size
        return [
            Stage("vision", tower, encode, slots, slots * width * len(self._chosen), config.num_hidden_layers * width),
            Stage("projector", projector, lambda x, _: projector(x), slots, slots * self.text_config.hidden_size),
        ]


class LlavaNext(Llava):
    def processor_keys(self) -> set[str]:
        return super().processor_keys() - {"image_grid_pinpoints"}  # The model's configuration has its own copy.

    def image_settings(self) -> dict[str, Any]:
        return super().image_settings() | {"grids": self.config.image_grid_pinpoints}

    def grid(self, picture: Picture) -> Grid:
        return picture.size[::-1]

    def expand(self, picture: Picture) -> str:
        """The whole picture, and then the grid without its padding, with one more slot after each row."""
        assert self.marker
        size = self.grid(picture)
        tiles = get_anyres_image_grid_shape(
            size, self.config.image_grid_pinpoints, self.config.vision_config.image_size
        )
        _, rows, columns = unpad_image(torch.empty(0, *(count * self._side for count in tiles)), size).shape
        return self.marker * (self.slots_per_tile + rows * (columns + 1))

    def pixels(self, picture: Picture) -> Tensor:
        return super().pixels(picture)[0]

    def arrange(self, network: Network, tiles: Tensor, grid: Grid) -> Tensor:
        strategy, model = self.config.vision_feature_select_strategy, network.model
        return model.pack_image_features([tiles], [grid], strategy, model.image_newline)[0][0]
