"""What an adapter tells the rest of the library about one family of models.

The defaults suit a stock transformers model whose pictures become embeddings in a causal decoder.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.modeling_layers import GradientCheckpointingLayer

from stillhouse.data.images import Picture
from stillhouse.models.attention import IMPLEMENTATION
from stillhouse.models.chat import Chat
from stillhouse.models.sequence import Indices, Sequence
from stillhouse.models.weights import Shapes, WeightsError
from stillhouse.recipe.model import Group

if TYPE_CHECKING:
    from stillhouse.models.addition import Addition
    from stillhouse.models.ears import Ears
    from stillhouse.models.pack import Pack

Network = Any
"""A transformers model."""
Grid = tuple[int, ...]
"""What a family must know of a picture's shape beside its pixels."""
Medium = Literal["pictures", "audio", "actions"]
Put = Callable[[Tensor], Tensor]
"""To the model's device."""


@dataclass(frozen=True)
class Stage:
    """A step from pixels or a spectrum towards embeddings. The first axis of its tensors runs over tiles."""

    group: Group
    module: nn.Module
    run: Callable[[Tensor, list[Grid]], Tensor]
    tokens_per_tile: int
    """The positions that it works on."""
    values_per_tile: int
    """In its output."""
    attention_width: int = 0
    """Layers times hidden size, if it has attention."""
    whole_pictures: bool = False
    """Whether a picture's tiles depend on each other. Only then is `run` given the pictures' grids."""
    gives_slots: bool = False
    """Whether it is given the grids too, and returns as many rows for each clip as that grid's first number."""


class Family:
    """The only code that knows a model's insides. Creating one loads no weights."""

    groups: ClassVar[dict[Group, tuple[str, ...]]] = {}
    """The modules outside the language group."""
    idle_without_pictures: ClassVar[tuple[Group, ...]] = ("vision", "projector")
    model_class: Any = AutoModelForImageTextToText
    packs = True
    slots_per_tile = 1
    blocks_need_window = False
    """Whether `blocks` hold only in the layers that have a sliding window."""

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        """`settings` go to the model's own processor."""
        self.config, self.text_config = config, config.get_text_config()
        self.processor = self.open_processor(folder, settings)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.chat = Chat(self.processor, self.tokenizer, self.default_template())
        self.end_token = self.chat.end_token
        self.marker: str | None = getattr(self.processor, "image_token", None)
        """Stands for a whole image in the chat template."""
        self.image_token: int | None = getattr(config, "image_token_id", None)
        """Stands for one embedding, once the marker is expanded."""
        self.ears: Ears | None = None
        self.additions: list[Addition] = []

    @classmethod
    def fits(cls, config: Any) -> bool:
        """Whether it handles this variant of its type. The generic adapter takes the others."""
        return True

    def open_processor(self, folder: Path, settings: dict[str, Any]) -> Any:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False, **settings)

    def default_template(self) -> str | None:
        """For a model that has none. By default, MIMIC-IT's format."""
        return None

    @property
    def media_tokens(self) -> set[int]:
        """Those that generation must never choose."""
        names = [f"{kind}_token_id" for kind in ("image", "video", "audio")]
        tokens = {getattr(owner, name, None) for owner in (self.config, self.processor) for name in names}
        return {token for token in (*tokens, self.image_token) if isinstance(token, int) and token >= 0}

    def reopening(self, text: str) -> list[int]:
        """If the model's answer goes on, once, after a turn with this text: the tokens that open the next."""
        return []

    # From a picture to pixels and tokens.

    def processor_keys(self) -> set[str]:
        """The settings that take effect. A processor overrides some at each call."""
        return set(self.processor.image_processor.valid_kwargs.__annotations__) - self._fixed_settings().keys()

    def image_settings(self) -> dict[str, Any]:
        """Everything that decides how a picture becomes pixels and tokens."""
        keys = self.processor_keys()
        return {key: value for key, value in self.processor.image_processor.to_dict().items() if key in keys}

    def grid(self, picture: Picture) -> Grid:
        return ()

    def expand(self, picture: Picture) -> str:
        """What the processor puts in the marker's place."""
        assert self.marker
        return self.marker * self.slots_per_tile

    def pixels(self, picture: Picture) -> Tensor:
        """The first stage's input."""
        inputs = self.processor.image_processor([picture.decode()], return_tensors="pt", **self._fixed_settings())
        return inputs["pixel_values"]

    def _fixed_settings(self) -> dict[str, Any]:
        return dict(getattr(self.processor, "images_kwargs", None) or {})

    # The forward pass.

    def stages(self, network: Network) -> list[Stage]:
        return []

    def arrange(self, network: Network, tiles: Tensor, grid: Grid) -> Tensor:
        """From the last stage's output for one picture to a row for each of its slots."""
        return tiles.flatten(0, -2)

    def positions(self, sequence: Sequence) -> Indices:
        """Rotary positions along the last axis."""
        return np.arange(len(sequence))

    def blocks(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Spans of positions that attend both ways."""
        return []

    def inputs(self, network: Network, pack: "Pack", fillers: Tensor | None, put: Put) -> dict[str, Any]:
        """The decoder's arguments. `fillers` has a row for each slot of the pack's pictures."""
        # The image token may lie outside the table.
        embeddings = network.get_input_embeddings()(put(pack.ids.index_fill(0, pack.pictures.slots, 0)))
        if fillers is not None:
            embeddings = embeddings.index_copy(0, put(pack.pictures.slots), fillers.to(embeddings.dtype))
        return {"inputs_embeds": embeddings[None], "position_ids": put(pack.positions).unsqueeze(-2)}

    def beside_embeddings(self, network: Network, ids: Tensor) -> dict[str, Any]:
        """The decoder's further arguments that follow from the tokens themselves."""
        return {}

    def carried(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        """The decoder's further arguments for tokens that follow a pack's sequences, with an entry for each."""
        return {}

    def decoder(self, network: Network) -> nn.Module:
        """The language model without its head."""
        return network.get_decoder()

    def head(self, network: Network) -> nn.Module:
        return network.get_output_embeddings()

    def layers(self, module: nn.Module) -> list[nn.Module]:
        """The repeated blocks inside a module, in the order in which they run."""
        return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]

    # The weights.

    def group_of(self, name: str) -> Group:
        """Of a parameter or a module."""
        added = (addition.group_of(name) for addition in self.additions if name.partition(".")[0] == addition.name)
        return next(added, None) or self.own_group_of(name)

    def own_group_of(self, name: str) -> Group:
        inside = (group for group, tops in self.groups.items() if f"{name}.".startswith(tuple(f"{t}." for t in tops)))
        return next(inside, "language")

    def medium_of(self, name: str) -> Medium | None:
        """That without which a parameter has no part in a step."""
        if self.ears and name.startswith(tuple(f"{module}." for module in self.ears.modules)):
            return "audio"
        if self.group_of(name) == "expert":
            return "actions"
        return "pictures" if self.group_of(name) in self.idle_without_pictures else None

    def decays(self, name: str, weight: Tensor) -> bool:
        """Unless the recipe has a rule of its own."""
        return weight.ndim > 1

    def weight_files(self, names: list[str]) -> list[str]:
        """Of a folder's safetensors files, those that hold this model."""
        return names

    def outline(self) -> Network:
        """The network's structure, without weights."""
        with torch.device("meta"):
            return self.model_class.from_config(self.config)

    def loading_options(self) -> dict[str, Any]:
        return {"attn_implementation": IMPLEMENTATION} if self.packs else {}

    def load(self, folder: Path, dtype: torch.dtype) -> Network:
        return load_strictly(self.model_class, folder, dtype=dtype, use_safetensors=True, **self.loading_options())

    def require_shapes(self, shapes: Shapes) -> None:
        """Loads stand-ins without memory, so that transformers renames and converts them as it would the files."""
        stand_ins = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        load_strictly(type(self.outline()), None, config=self.config, state_dict=stand_ins, device_map="meta")

    def save(self, network: Network, dtype: torch.dtype, source: Path, folder: Path) -> None:
        """`source` is the folder that the network was loaded from."""
        for config in (network.config, *(getattr(network.config, name) for name in network.config.sub_configs)):
            if config is not None:
                config.dtype = dtype
        network.save_pretrained(folder)
        self.processor.save_pretrained(folder)


def load_strictly(model_class: Any, folder: Path | None, **options: Any) -> Network:
    options |= {"trust_remote_code": False, "use_kernels": False}  # Either would run code fetched from the hub.
    network, report = model_class.from_pretrained(
        folder, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    if wrong := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
        raise WeightsError(wrong)
    return network


def settings_of(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key not in ("dtype", "_name_or_path")}


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
