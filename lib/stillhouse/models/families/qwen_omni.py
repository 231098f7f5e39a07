"""Qwen2.5-Omni's Thinker: Qwen2.5-VL with an audio encoder. The parts that speak are not loaded."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stillhouse.data.audio import Clip
from stillhouse.models.attention import WITH_BOUNDS
from stillhouse.models.ears import Ears, in_tiles
from stillhouse.models.families.qwen_vl import QwenVL, standing_in
from stillhouse.models.family import Grid, Network, Stage, settings_of
from stillhouse.recipe.model import Group


class QwenOmni(QwenVL):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "projector": ("model.visual.merger", "model.audio_tower.proj"),
        "vision": ("model.visual",),
        "audio": ("model.audio_tower",),
    }

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, getattr(config, "thinker_config", config), settings)
        self.ears = _Ears(self.processor, self.config.audio_config)

    def loading_options(self) -> dict[str, Any]:
        return super().loading_options() | {"config": self.config}


class _Ears(Ears):
    """A tile is the two frames of the spectrum that become one position of the encoder."""

    modules: ClassVar[tuple[str, ...]] = ("model.audio_tower",)

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor.feature_extractor)
        self.marker, self.token, self._config = processor.audio_token, processor.audio_token_id, config

    def grid(self, clip: Clip) -> Grid:
        frames = -(-self._length_within(clip, self.extractor.n_samples) // self.extractor.hop_length)
        return (frames + 1) // 4, frames

    def spectrum(self, clip: Clip) -> Tensor:
        """The stock processor pads to five minutes. A little silence gives the same frames."""
        extractor, (_, frames) = self.extractor, self.grid(clip)
        padded = min(extractor.n_samples, frames * extractor.hop_length + 2 * extractor.n_fft)
        wave = clip.decode(self.rate).mean(0)
        bands = extractor(wave, sampling_rate=self.rate, max_length=padded, return_tensors="pt")["input_features"]
        return in_tiles(bands[0, :, :frames].T, 2)

    def stages(self, network: Network) -> list[Stage]:
        tower, config = network.model.audio_tower, self._config
        projector = tower.proj
        tower.config._attn_implementation_internal = WITH_BOUNDS

        def encode(tiles: Tensor, grids: list[Grid]) -> Tensor:
            lengths = [frames for _, frames in grids]
            clips = zip(tiles.split([(frames + 1) // 2 for frames in lengths]), lengths, strict=True)
            bands = torch.cat([clip.flatten(0, 1)[:frames] for clip, frames in clips]).T
            with standing_in(tower, {"proj": nn.Identity()}):
                return tower(bands, feature_lens=torch.tensor(lengths, device=tiles.device)).last_hidden_state

        rest = nn.ModuleList(child for name, child in tower.named_children() if name != "proj")
        return [
            Stage("audio", rest, encode, 1, config.d_model, config.encoder_layers * config.d_model, gives_slots=True),
            Stage("projector", projector, lambda x, _: projector(x), 1, config.output_dim),
        ]

    def encoder_positions(self, embeddings: int) -> int:
        return 2 * embeddings

    def settings(self) -> Any:
        return [settings_of(self._config), self.extractor.to_json_string()]
