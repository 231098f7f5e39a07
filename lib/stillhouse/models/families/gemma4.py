"""Gemma 4: pictures at their own shape, a Conformer for audio, and an embedding of each token for each layer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from stillhouse.data.audio import Clip
from stillhouse.data.images import Picture
from stillhouse.errors import RowError
from stillhouse.models.attention import IMPLEMENTATION
from stillhouse.models.ears import Ears, in_tiles
from stillhouse.models.family import Family, Grid, Network, Put, Stage, settings_of
from stillhouse.models.sequence import Sequence
from stillhouse.recipe.model import Group

if TYPE_CHECKING:
    from stillhouse.models.pack import Pack

_LONGEST_CLIP = 480_000
"""Samples."""


class Gemma4(Family):
    """A tile is as many patches as are pooled into one embedding."""

    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "vision": ("model.vision_tower",),
        "audio": ("model.audio_tower",),
        "projector": ("model.embed_vision", "model.embed_audio"),
    }
    blocks_need_window = True

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, config, settings)
        self._side = config.vision_config.pooling_kernel_size
        self.ears = _Ears(self.processor, config) if config.audio_config else None

    @classmethod
    def fits(cls, config: Any) -> bool:
        return config.vision_config is not None and config.text_config.use_bidirectional_attention != "all"

    def loading_options(self) -> dict[str, Any]:
        kinds = {"text_config": IMPLEMENTATION, "vision_config": "sdpa", "audio_config": "eager"}
        return {"attn_implementation": {key: kind for key, kind in kinds.items() if getattr(self.config, key)}}

    def grid(self, picture: Picture) -> Grid:
        """In tiles."""
        images, (width, height) = self.processor.image_processor, picture.size
        try:
            most = images.max_soft_tokens * self._side**2
            sides = get_aspect_ratio_preserving_size(height, width, images.patch_size, most, self._side)
        except ValueError as error:
            raise RowError(f"The model cannot take a picture of {width} by {height} pixels: {error}") from error
        return tuple(side // (images.patch_size * self._side) for side in sides)

    def expand(self, picture: Picture) -> str:
        rows, columns = self.grid(picture)
        return self.processor.replace_image_token({"num_soft_tokens_per_image": [rows * columns]}, 0)

    def pixels(self, picture: Picture) -> Tensor:
        rows, columns = self.grid(picture)
        return super().pixels(picture)[0].unflatten(0, (-1, self._side**2))[: rows * columns]

    def stages(self, network: Network) -> list[Stage]:
        tower, projector, config = network.model.vision_tower, network.model.embed_vision, self.config.vision_config

        def encode(tiles: Tensor, grids: list[Grid]) -> Tensor:
            pictures = [each.flatten(0, 1) for each in tiles.split([rows * columns for rows, columns in grids])]
            places = [torch.cartesian_prod(*(torch.arange(n * self._side) for n in grid)).flip(1) for grid in grids]
            positions = pad_sequence(places, batch_first=True, padding_value=-1).to(tiles.device)
            return tower(pad_sequence(pictures, batch_first=True), positions).last_hidden_state

        width = config.num_hidden_layers * config.hidden_size
        return [
            Stage("vision", tower, encode, self._side**2, config.hidden_size, width, whole_pictures=True),
            Stage("projector", projector, lambda x, _: projector(x), 1, self.text_config.hidden_size),
        ]

    def blocks(self, sequence: Sequence) -> list[tuple[int, int]]:
        pictures = sequence.slots if self.text_config.use_bidirectional_attention else ()
        return [(int(slots.positions[0]), int(slots.positions[-1]) + 1) for slots in pictures]

    def inputs(self, network: Network, pack: "Pack", fillers: Tensor | None, put: Put) -> dict[str, Any]:
        ids = pack.ids.index_fill(0, torch.cat([pack.pictures.slots, pack.sounds.slots]), self.text_config.pad_token_id)
        return super().inputs(network, pack, fillers, put) | self.beside_embeddings(network, put(ids)[None])

    def beside_embeddings(self, network: Network, ids: Tensor) -> dict[str, Any]:
        if not self.text_config.hidden_size_per_layer_input:
            return {}
        return {"per_layer_inputs": network.get_decoder().get_per_layer_inputs(ids)}

    def head(self, network: Network) -> nn.Module:
        cap = self.text_config.final_logit_softcapping
        return nn.Sequential(super().head(network), _SoftCap(cap)) if cap else super().head(network)


class _SoftCap(nn.Module):
    def __init__(self, cap: float) -> None:
        super().__init__()
        self._cap = cap

    def forward(self, logits: Tensor) -> Tensor:
        return (logits.float() / self._cap).tanh() * self._cap


class _Ears(Ears):
    """A tile is the four frames of the spectrum that become one embedding."""

    modules: ClassVar[tuple[str, ...]] = ("model.audio_tower", "model.embed_audio")

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor.feature_extractor)
        self.marker, self.token = processor.audio_token, processor.audio_token_id
        self._processor, self._config = processor, config

    def grid(self, clip: Clip) -> Grid:
        window, hop = self.extractor.frame_length, self.extractor.hop_length
        frames = (self._length_within(clip, _LONGEST_CLIP) + window // 2 - window - 1) // hop + 1
        return -(-frames // 4), frames

    def expand(self, clip: Clip) -> str:
        return self._processor.boa_token + super().expand(clip) + self._processor.eoa_token

    def spectrum(self, clip: Clip) -> Tensor:
        bands = self.extractor([clip.decode(self.rate).mean(0)], return_tensors="pt")["input_features"]
        return in_tiles(bands[0, : self.grid(clip)[1]], 4)

    def stages(self, network: Network) -> list[Stage]:
        tower, projector, config = network.model.audio_tower, network.model.embed_audio, self._config.audio_config

        def encode(tiles: Tensor, grids: list[Grid]) -> Tensor:
            sizes, lengths = zip(*grids, strict=True)
            bands = pad_sequence(list(tiles.split(sizes)), batch_first=True).flatten(1, 2)
            is_real = torch.arange(bands.shape[1]) < torch.tensor(lengths)[:, None]
            hidden = tower(bands, is_real.to(tiles.device)).last_hidden_state
            return torch.cat([clip[:size] for clip, size in zip(hidden, sizes, strict=True)])

        width = config.num_hidden_layers * config.hidden_size
        return [
            Stage("audio", tower, encode, 1, config.output_proj_dims, width, gives_slots=True),
            Stage("projector", projector, lambda x, _: projector(x), 1, self._config.text_config.hidden_size),
        ]

    def settings(self) -> Any:
        return [settings_of(self._config.audio_config), self.extractor.to_json_string()]
