"""BAGEL and ThinkMorph for understanding: Qwen3's and SigLIP's modules under the published tensors' names.

A tile here is one patch. The weights that generate images are never loaded, and go into the export as they are.
"""

import json
import shutil
from collections import OrderedDict
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from accelerate import init_empty_weights
from pydantic import PositiveInt, TypeAdapter
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM, SiglipVisionConfig, SiglipVisionModel
from transformers.image_utils import PILImageResampling

from stillhouse.data.images import Picture
from stillhouse.models.attention import IMPLEMENTATION
from stillhouse.models.family import Family, Grid, Network, Stage
from stillhouse.models.sequence import Indices, Sequence
from stillhouse.models.weights import Shapes, WeightsError
from stillhouse.recipe.model import Group

_DELIMITERS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
_SLOT = "<|image_pad|>"
# Segments of text and pictures, without roles. The assistant's turn opens and closes with text.
_TEMPLATE = (
    "{% set image = '<|vision_start|><|image_pad|><|vision_end|>' %}{% for turn in messages %}"
    "{% if turn.role == 'assistant' %}<|im_start|>{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|im_end|>' + image + '<|im_start|>' }}{% endfor %}<|im_end|>"
    "{% else %}{% for part in turn.content %}"
    "{{ '<|im_start|>' + part.text + '<|im_end|>' if part.type == 'text' else image }}{% endfor %}"
    "{% endif %}{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"
)
_FOR_GENERATION = ("_moe_gen", "time_embedder", "vae2llm", "llm2vae", "latent_pos_embed")
_SAVED_SIZES = "stillhouse_processor.json"


@dataclass(frozen=True)
class _Sizes:
    max_size: PositiveInt = 980
    min_size: PositiveInt = 378
    max_pixels: PositiveInt = 2_007_040


class _Network(nn.Module):
    def __init__(self, text: Any, vision: Any) -> None:
        super().__init__()
        self.language_model = Qwen3ForCausalLM(text)
        for layer in self.language_model.model.layers:
            layer.self_attn.o_proj.bias = None
        self.vit_model = nn.ModuleDict({"vision_model": (tower := SiglipVisionModel(vision))})
        tower.embeddings.patch_embedding = nn.Linear(3 * vision.patch_size**2, vision.hidden_size)
        first, second = nn.Linear(vision.hidden_size, text.hidden_size), nn.Linear(text.hidden_size, text.hidden_size)
        self.connector = nn.Sequential(OrderedDict(fc1=first, activation=nn.GELU("tanh"), fc2=second))
        self.vit_pos_embed = nn.Module()
        self.vit_pos_embed.register_buffer("pos_embed", torch.empty(tower.embeddings.num_patches, text.hidden_size))
        self.get_input_embeddings = self.language_model.get_input_embeddings
        self.get_output_embeddings = self.language_model.get_output_embeddings
        self.get_decoder = self.language_model.get_decoder

    def activation_checkpointing_enable(self, **options: Any) -> None:
        tower: Any = self.vit_model["vision_model"]
        for part in (self.language_model, tower):
            part.activation_checkpointing_enable(**options)


class Bagel(Family):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {"vision": ("vit_model",), "projector": ("connector",)}

    def __init__(self, folder: Path, _: None, settings: dict[str, Any]) -> None:
        text, vision = (json.loads((folder / f"{name}_config.json").read_bytes()) for name in ("llm", "vit"))
        text |= {"attention_bias": True, "head_dim": text["hidden_size"] // text["num_attention_heads"]}
        text |= {"tie_word_embeddings": False, "model_type": "qwen3", "attn_implementation": IMPLEMENTATION}
        vision |= {"num_hidden_layers": vision["num_hidden_layers"] - 1, "vision_use_head": False}
        config = Qwen3Config(**text)
        config.vision_config = self._vision = SiglipVisionConfig(**vision, attn_implementation=IMPLEMENTATION)
        super().__init__(folder, config, settings)
        self.marker, self.image_token = _SLOT, self.tokenizer.convert_tokens_to_ids(_SLOT)
        self._side = self._vision.image_size // self._vision.patch_size
        saved = json.loads((folder / _SAVED_SIZES).read_bytes()) if (folder / _SAVED_SIZES).exists() else {}
        self._sizes = TypeAdapter(_Sizes).validate_python(saved | settings)
        if self._sizes.max_size > self._vision.image_size:
            raise ValueError(f"max_size can be at most {self._vision.image_size}.")

    def open_processor(self, folder: Path, settings: dict[str, Any]) -> Any:
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        tokenizer.add_tokens([*_DELIMITERS, _SLOT], special_tokens=True)
        tokenizer.chat_template = _TEMPLATE
        return SimpleNamespace(tokenizer=tokenizer)

    @property
    def media_tokens(self) -> set[int]:
        return set(self.tokenizer.convert_tokens_to_ids([_SLOT, "<|vision_start|>", "<|vision_end|>"]))

    def reopening(self, text: str) -> list[int]:
        """ThinkMorph ends a turn where it would draw a picture. It goes on without one."""
        return self.tokenizer.convert_tokens_to_ids(["<|im_start|>"]) if "<image_start>" in text else []

    def processor_keys(self) -> set[str]:
        return set(self.image_settings())

    def image_settings(self) -> dict[str, Any]:
        return asdict(self._sizes)

    def grid(self, picture: Picture) -> Grid:
        sizes, patch = self._sizes, self._vision.patch_size

        def scaled(sides: Grid, factor: float) -> Grid:
            return tuple(max(patch, round(round(side * factor) / patch) * patch) for side in sides)

        sides = picture.size[::-1]
        resized = scaled(sides, max(min(sizes.max_size / max(sides), 1), sizes.min_size / min(sides)))
        if (area := resized[0] * resized[1]) > sizes.max_pixels:
            resized = scaled(resized, sizes.max_pixels / area)
        if max(resized) > sizes.max_size:
            resized = scaled(resized, sizes.max_size / max(resized))
        return tuple(side // patch for side in resized)

    def expand(self, picture: Picture) -> str:
        rows, columns = self.grid(picture)
        return _SLOT * (rows * columns)

    def pixels(self, picture: Picture) -> Tensor:
        (rows, columns), patch = self.grid(picture), self._vision.patch_size
        resized = picture.decode().resize((columns * patch, rows * patch), PILImageResampling.BICUBIC)
        patches = pil_to_tensor(resized).view(3, rows, patch, columns, patch).permute(1, 3, 2, 4, 0)
        return patches.reshape(rows * columns, -1) / 127.5 - 1

    def stages(self, network: Network) -> list[Stage]:
        tower, table, width = network.vit_model["vision_model"], network.vit_pos_embed, self._vision.hidden_size

        def places(grids: list[Grid], device: torch.device) -> Tensor:
            whole = torch.arange(self._side**2, device=device).view(self._side, self._side)
            return torch.cat([whole[:rows, :columns].flatten() for rows, columns in grids])

        def encode(patches: Tensor, grids: list[Grid]) -> Tensor:
            hidden = tower.embeddings.patch_embedding(patches)
            hidden = hidden + tower.embeddings.position_embedding(places(grids, patches.device))
            lengths = [rows * columns for rows, columns in grids]
            bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=patches.device)
            output = tower.encoder(inputs_embeds=hidden[None], attention_mask=(bounds, max(lengths)))
            return tower.post_layernorm(output.last_hidden_state[0])

        def connect(hidden: Tensor, grids: list[Grid]) -> Tensor:
            hidden = network.connector(hidden)
            return hidden + table.pos_embed[places(grids, hidden.device)].to(hidden.dtype)

        projector = nn.ModuleList([network.connector, table])
        return [
            Stage("vision", tower, encode, 1, width, self._vision.num_hidden_layers * width, whole_pictures=True),
            Stage("projector", projector, connect, 1, self.text_config.hidden_size, whole_pictures=True),
        ]

    def blocks(self, sequence: Sequence) -> list[tuple[int, int]]:
        return [(int(slots.positions[0]) - 1, int(slots.positions[-1]) + 2) for slots in sequence.slots]

    def positions(self, sequence: Sequence) -> Indices:
        """A picture and its delimiters share one."""
        steps = np.ones(len(sequence), np.int64)
        for slots in sequence.slots:
            steps[slots.positions[0] - 1 : slots.positions[-1] + 1] = 0
        return steps.cumsum() - steps

    def weight_files(self, names: list[str]) -> list[str]:
        """A training checkpoint has both sets, and the averaged one is the one that is published."""
        return [name for name in names if name.startswith("ema" if "ema.safetensors" in names else "model")]

    def outline(self) -> Network:
        with init_empty_weights(include_buffers=False):
            return _Network(self.config, self._vision)

    def require_shapes(self, shapes: Shapes) -> None:
        expected = {name: tuple(tensor.shape) for name, tensor in self.outline().state_dict().items()}
        if wrong := {name for name, _ in expected.items() ^ _for_understanding(shapes).items()}:
            raise WeightsError(wrong)

    def load(self, folder: Path, dtype: torch.dtype) -> Network:
        tensors = {name: tensor for file in self._files(folder) for name, tensor in load_file(file).items()}
        self.require_shapes({name: tuple(tensor.shape) for name, tensor in tensors.items()})
        network = self.outline()
        network.load_state_dict(_for_understanding(tensors), assign=True)
        for weight in network.parameters():
            weight.data = weight.data.to(dtype)
        if (needed := max(self.tokenizer.convert_tokens_to_ids(_DELIMITERS)) + 1) > self.config.vocab_size:
            for module in (network.get_input_embeddings(), network.get_output_embeddings()):
                new = module.weight.mean(0).expand(needed - self.config.vocab_size, -1)
                module.weight = nn.Parameter(torch.cat([module.weight, new]).detach())
        return network.eval()

    def save(self, network: Network, dtype: torch.dtype, source: Path, folder: Path) -> None:
        trained, files = network.state_dict(), self._files(source)
        for file in files:
            tensors = {name: trained.get(name, tensor) for name, tensor in load_file(file).items()}
            save_file(tensors, folder / file.name, {"format": "pt"})
        for file in source.iterdir():
            if (file.suffix in (".json", ".txt") and file.name != "stillhouse.json") or file.name == "ae.safetensors":
                shutil.copyfile(file, folder / file.name)
        text = json.loads((source / "llm_config.json").read_bytes())
        text |= {key: str(dtype).removeprefix("torch.") for key in {"torch_dtype"} | text.keys() & {"dtype"}}
        text["vocab_size"] = len(network.get_input_embeddings().weight)
        (folder / "llm_config.json").write_text(json.dumps(text, indent=2))
        (folder / _SAVED_SIZES).write_text(json.dumps(self.image_settings()))

    def _files(self, folder: Path) -> list[Path]:
        return [folder / name for name in self.weight_files(sorted(f.name for f in folder.glob("*.safetensors")))]


def _for_understanding(by_name: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if not any(part in name for part in _FOR_GENERATION)}
