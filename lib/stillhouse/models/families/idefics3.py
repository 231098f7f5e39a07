"""SmolVLM, SmolVLM2 and Idefics3: a SigLIP encoder over square tiles, a pixel-shuffle projector and a Llama decoder."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from stillhouse.data.images import Picture
from stillhouse.models.family import Family, Grid, Network, Stage
from stillhouse.recipe.model import Group


class Idefics3(Family):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "vision": ("model.vision_model",),
        "projector": ("model.connector",),
    }

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, config, settings)
        self.image_token, self.slots_per_tile = self.processor.image_token_id, self.processor.image_seq_len
        side = self.processor.image_processor.max_image_size["longest_edge"]
        self._patches = (side // config.vision_config.patch_size) ** 2
        if self._patches != self.processor.image_seq_len * config.scale_factor**2:
            raise ValueError(
                f"tiles of {side} pixels give {self._patches / config.scale_factor**2:g} embeddings, "
                f"but image_seq_len is {self.processor.image_seq_len}."
            )

    def processor_keys(self) -> set[str]:
        return set(self.processor.image_processor.valid_kwargs.__annotations__) | {"image_seq_len"}

    def image_settings(self) -> dict[str, Any]:
        return super().image_settings() | {"image_seq_len": self.processor.image_seq_len}

    def expand(self, picture: Picture) -> str:
        images = self.processor.image_processor
        if not images.do_image_splitting:
            return self._text(0, 0)
        # The processor's own resizing, on a batch of no images. Its `get_number_of_image_patches`
        # rounds differently and would be a tile off for some shapes.
        width, height = picture.size
        shape = torch.empty(0, 3, height, width)
        if images.do_resize:
            shape = images.resize(shape, images.size)
        tile = images.max_image_size["longest_edge"]
        rows, columns = (side // tile for side in images.resize_for_vision_encoder(shape, tile).shape[2:])
        return self._text(rows, columns) if rows * columns > 1 else self._text(0, 0)

    def _text(self, rows: int, columns: int) -> str:
        return self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def pixels(self, picture: Picture) -> Tensor:
        # All tiles have one size, so padding would only copy them.
        inputs = self.processor.image_processor([[picture.decode()]], do_pad=False, return_tensors="pt")
        return inputs["pixel_values"][0]

    def stages(self, network: Network) -> list[Stage]:
        vision, connector, config = (
            network.model.vision_model,
            network.model.connector,
            self.config.vision_config,
        )
        width = config.num_hidden_layers * config.hidden_size

        def encode(pixels: Tensor, _: list[Grid]) -> Tensor:
            # The patches then come out in rows. Otherwise every layer's residual is added transposed.
            return vision(pixels.contiguous(memory_format=torch.channels_last)).last_hidden_state

        slots = self.slots_per_tile
        return [
            Stage("vision", vision, encode, self._patches, self._patches * config.hidden_size, width),
            Stage("projector", connector, lambda x, _: connector(x), slots, slots * self.text_config.hidden_size),
        ]
