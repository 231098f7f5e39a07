"""Gemma 3: one SigLIP tile a picture, pooled into a block of embeddings that attend to each other."""

from pathlib import Path
from typing import Any, ClassVar

from stillhouse.data.images import Picture
from stillhouse.models.family import Family, Network, Stage
from stillhouse.models.sequence import Sequence
from stillhouse.recipe.model import Group


class Gemma3(Family):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "vision": ("model.vision_tower",),
        "projector": ("model.multi_modal_projector",),
    }

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, config, settings)
        self.slots_per_tile = config.mm_tokens_per_image

    def expand(self, picture: Picture) -> str:
        return self.processor.full_image_sequence

    def stages(self, network: Network) -> list[Stage]:
        tower, projector, config = (
            network.model.vision_tower,
            network.model.multi_modal_projector,
            self.config.vision_config,
        )
        patches, slots = (config.image_size // config.patch_size) ** 2, self.slots_per_tile
        width = config.num_hidden_layers * config.hidden_size
        return [
            Stage(
                "vision", tower, lambda x, _: tower(x).last_hidden_state, patches, patches * config.hidden_size, width
            ),
            Stage("projector", projector, lambda x, _: projector(x), slots, slots * self.text_config.hidden_size),
        ]

    def blocks(self, sequence: Sequence) -> list[tuple[int, int]]:
        return [(int(slots.positions[0]), int(slots.positions[-1]) + 1) for slots in sequence.slots]
