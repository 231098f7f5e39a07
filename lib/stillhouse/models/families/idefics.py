"""Idefics: a picture is one token, and the text after it looks at its features through gated cross-attention."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.data.images import Picture
from stillhouse.models.attention import unmasked_attention
from stillhouse.models.family import Family, Grid, Network, Put, Stage
from stillhouse.models.sequence import Indices
from stillhouse.recipe.model import Group

if TYPE_CHECKING:
    from stillhouse.models.pack import Pack

_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ '\\n' if not loop.first }}"
    "{{ turn.role.capitalize() + ':' if turn.role != 'system' }}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ ' ' if loop.first and turn.role != 'system' }}{{ part.text }}"
    "{% else %}{{ '<fake_token_around_image>' if loop.first or loop.previtem.type == 'text' }}"
    "<image><fake_token_around_image>{% endif %}{% endfor %}"
    "{{ 'END' if turn.role == 'assistant' or (turn.role == 'user' and 'END' != eos_token) }}{% endfor %}"
    "{{ '\\nAssistant:' if add_generation_prompt else (eos_token if eos_token != 'END') }}"
)


class Idefics(Family):
    groups: ClassVar[dict[Group, tuple[str, ...]]] = {
        "vision": ("model.vision_model",),
        "projector": ("model.perceiver_resampler", "model.gated_cross_attn_layers"),
    }
    idle_without_pictures = ("vision",)  # The gated layers' MLPs act on all text.

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        super().__init__(folder, config, settings)
        self.marker, self.image_token = "<image>", self.processor.image_token_id
        vision = config.vision_config
        self._patches, self._width = (vision.image_size // vision.patch_size) ** 2 + 1, vision.embed_dim
        self._latents = config.perceiver_config.resampler_n_latents if config.use_resampler else self._patches

    def default_template(self) -> str:
        """As the instruction-tuned models were trained. The base models have no token for a turn's end."""
        end = "<end_of_utterance>"
        return _TEMPLATE.replace("END", end if end in self.tokenizer.get_added_vocab() else self.tokenizer.eos_token)

    def pixels(self, picture: Picture) -> Tensor:
        return self.processor.image_processor([picture.decode()], return_tensors="pt")

    def stages(self, network: Network) -> list[Stage]:
        tower, width = network.model.vision_model, self._width
        sizes = self._patches, self._patches * width, self.config.vision_config.num_hidden_layers * width
        stages = [Stage("vision", tower, lambda x, _: tower(x).last_hidden_state, *sizes)]
        if resampler := getattr(network.model, "perceiver_resampler", None):
            stages.append(
                Stage("projector", resampler, lambda x, _: resampler(x), self._latents, self._latents * width)
            )
        return stages

    def arrange(self, network: Network, tiles: Tensor, grid: Grid) -> Tensor:
        return tiles.flatten(1)

    def inputs(self, network: Network, pack: "Pack", fillers: Tensor | None, put: Put) -> dict[str, Any]:
        embeddings, seen = network.get_input_embeddings()(put(pack.ids)), self.image_mask(pack)
        if fillers is None:
            fillers = embeddings.new_zeros(1, self._latents * self._width)
        cuts = [0, *(np.flatnonzero(np.diff(seen.clip(0))) + 1).tolist(), len(seen)]
        runs = [(start, stop, max(0, int(seen[start]))) for start, stop in pairwise(cuts)]
        return {
            "inputs_embeds": embeddings[None],
            "position_ids": put(pack.positions)[None],
            "images": fillers.view(1, -1, self._width),
            "gate": put(torch.from_numpy(seen >= 0))[None],
            "across": partial(_by_runs, runs, self._latents),
            "seen_last": put(torch.from_numpy(seen[np.cumsum(list(map(len, pack.sequences))) - 1])),
        }

    def image_mask(self, pack: "Pack") -> Indices:
        """For each position, the latest picture, or -1 before a sequence's first and after an end-of-sequence token."""
        changes = np.zeros(len(pack.ids), np.int64)
        follows_eos = np.roll(pack.ids.numpy() == self.tokenizer.eos_token_id, 1)
        changes[follows_eos | (pack.offsets.numpy() == 0)] = -1
        changes[pack.pictures.slots.numpy()] = np.arange(1, len(pack.pictures.slots) + 1)
        latest = np.maximum.accumulate(np.where(changes, np.arange(len(changes)), 0))
        return (changes[latest] - 1).clip(-1)

    def carried(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        seen, images = inputs["seen_last"], inputs["images"].view(-1, self._latents, self._width)
        return {"images": images[seen.clamp(min=0)], "gate": (seen >= 0)[:, None]}

    def decoder(self, network: Network) -> nn.Module:
        return _Decoder(network.model)

    def decays(self, name: str, weight: Tensor) -> bool:
        return "gated_cross_attn_layer" in name and not any(part in name for part in ("alpha", "norm", "bias"))


class _Decoder(nn.Module):
    """The stock layers. The stock loop would attend from every position of a pack to all of its pictures."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.blocks, self.norm, self._is_gated = nn.ModuleList(), model.norm, []
        for number, layer in enumerate(model.layers):
            gated, remainder = divmod(number, model.cross_layer_interval)
            self.blocks += [layer] if remainder else [model.gated_cross_attn_layers[gated], layer]
            self._is_gated += [False] if remainder else [True, False]

    def forward(self, inputs_embeds: Tensor, position_ids: Tensor, images: Tensor, gate: Tensor, **rest: Any) -> Any:
        hidden = inputs_embeds
        for block, is_gated in zip(self.blocks, self._is_gated, strict=True):
            if is_gated:
                hidden = block(hidden, None, images, cross_attention_gate=gate, across=rest.get("across"))
            else:
                hidden = block(hidden, position_ids=position_ids, attend=rest["attend"])
        return SimpleNamespace(last_hidden_state=self.norm(hidden))


def _by_runs(
    runs: list[tuple[int, int, int]], size: int, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    keys, values = key.split(size, dim=2), value.split(size, dim=2)
    return torch.cat([unmasked_attention(query[:, :, a:b], keys[n], values[n], scale) for a, b, n in runs], dim=1)
