"""Whisper's encoder and a new projector, for a model that has no ears."""

import json
from collections import OrderedDict
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperModel
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from stillhouse.data.audio import Clip
from stillhouse.errors import InputError
from stillhouse.models.addition import Addition
from stillhouse.models.attention import IMPLEMENTATION
from stillhouse.models.ears import Ears, in_tiles, interaural
from stillhouse.models.family import Grid, Network, Stage, load_strictly
from stillhouse.models.files import ModelFiles, find_model
from stillhouse.models.tokens import SLOT, SLOT_ID
from stillhouse.recipe.model import Group, NewEars

_OF_THE_ENCODER = (
    *("num_mel_bins", "max_source_positions", "d_model", "activation_function"),
    *("encoder_layers", "encoder_attention_heads", "encoder_ffn_dim"),
)
_OF_THE_EXTRACTOR = ("feature_size", "sampling_rate", "hop_length", "chunk_length", "n_fft")


class Layout(BaseModel):
    channels: PositiveInt
    frames_per_token: PositiveInt
    encoder: dict[str, Any]
    extractor: dict[str, int]


class Attached(Ears, Addition):
    """The encoder is given the whole windows that it was trained on, and only the clip's own frames are kept."""

    name = "ears"
    modules: ClassVar[tuple[str, ...]] = ("ears",)
    marker, token = SLOT, SLOT_ID

    def __init__(self, layout: Layout, width: int, borrowed: ModelFiles | None = None) -> None:
        super().__init__(WhisperFeatureExtractor(**layout.extractor))
        self.layout, self.borrowed, self.channels, self._width = layout, borrowed, layout.channels, width
        self._config = WhisperConfig(**layout.encoder, attn_implementation=IMPLEMENTATION)
        self._stack = layout.frames_per_token
        self._features = self._stack * self._config.d_model + interaural.WIDTH * (self.channels == 2)

    @classmethod
    def new(cls, settings: NewEars, width: int) -> Self:
        files = find_model(settings.encoder, settings.revision, "model.audio.encoder")
        folder = files.folder(weights=False)
        if json.loads((folder / "config.json").read_bytes()).get("model_type") != "whisper":
            raise InputError(f"{files.key}: {files.path} is no Whisper model. Name one, such as openai/whisper-tiny.")
        config, extractor = WhisperConfig.from_pretrained(folder), WhisperFeatureExtractor.from_pretrained(folder)
        layout = Layout(
            channels=1 + (settings.channels == "stereo"),
            frames_per_token=settings.frames_per_token,
            encoder={key: getattr(config, key) for key in _OF_THE_ENCODER},
            extractor={key: getattr(extractor, key) for key in _OF_THE_EXTRACTOR},
        )
        return cls(layout, width, files)

    def part(self) -> dict[str, str]:
        return {"type": "text", "text": SLOT}

    def grid(self, clip: Clip) -> Grid:
        length, extractor = clip.length(self.rate), self.extractor
        return -(-length // (2 * extractor.hop_length * self._stack)), -(-length // extractor.n_samples)

    def spectrum(self, clip: Clip) -> Tensor:
        """Windows by bands by frames. The differences between the ears travel as further bands."""
        wave, extractor = torch.from_numpy(clip.decode(self.rate)), self.extractor
        windows = [window.numpy() for window in wave.mean(0).split(extractor.n_samples)]
        bands = extractor(windows, sampling_rate=self.rate, return_tensors="pt")["input_features"]
        if self.channels == 1:
            return bands
        cues = interaural.differences(wave, extractor.hop_length, 2 * self._stack, self.grid(clip)[0])
        cues = cues.repeat_interleave(2 * self._stack, 0)[: len(bands) * bands.shape[2]]
        return torch.cat([bands, in_tiles(cues, bands.shape[2]).mT], dim=1)

    def stages(self, network: Network) -> list[Stage]:
        encoder, projector, config = network.ears.encoder, network.ears.projector, self._config

        def encode(windows: Tensor, grids: list[Grid]) -> Tensor:
            bands, cues = windows.tensor_split([config.num_mel_bins], dim=1)
            hidden, sizes, rows = encoder(bands).last_hidden_state, [count for _, count in grids], []
            for (tokens, _), frames, its_cues in zip(grids, hidden.split(sizes), cues.split(sizes), strict=True):
                stacked = in_tiles(frames.flatten(0, 1), self._stack)[:tokens].flatten(1)
                rows.append(torch.cat([stacked, its_cues.mT.flatten(0, 1)[:: 2 * self._stack][:tokens]], dim=1))
            return torch.cat(rows)

        positions, attention = config.max_source_positions, config.encoder_layers * config.d_model
        return [
            Stage("audio", encoder, encode, positions, self._features, attention, gives_slots=True),
            Stage("ears", projector, lambda x, _: projector(x), 1, self._width),
        ]

    def encoder_positions(self, embeddings: int) -> int:
        window = self._config.max_source_positions
        return -(-embeddings * self._stack // window) * window

    def settings(self) -> dict[str, Any]:
        return self.layout.model_dump()

    def group_of(self, name: str) -> Group:
        return "audio" if name.startswith("ears.encoder") else "ears"

    def build(self) -> nn.Module:
        return self._around(WhisperEncoder(self._config))

    def begin(self, network: Network) -> nn.Module:
        assert self.borrowed
        options = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": IMPLEMENTATION}
        encoder = self.build_empty().encoder
        pretrained = load_strictly(WhisperModel, self.borrowed.folder(weights=True), **options).encoder
        encoder.load_state_dict(pretrained.state_dict(), assign=True)
        torch.default_generator.manual_seed(0)  # Whatever loading has drawn.
        return self._around(encoder)

    def _around(self, encoder: nn.Module) -> nn.Module:
        first, second = nn.Linear(self._features, self._width), nn.Linear(self._width, self._width)
        projector = nn.Sequential(OrderedDict(fc1=first, activation=nn.GELU(), fc2=second))
        return nn.ModuleDict({"encoder": encoder, "projector": projector})
