"""What an adapter tells the rest of the library about one family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from stillhouse.data.images import Picture
from stillhouse.recipe.schema import Group

Network = Any
"""A transformers model."""


@dataclass(frozen=True)
class Stage:
    """A step from pixels towards embeddings. Tensors hold one entry for each tile along their first axis."""

    group: Group
    module: nn.Module
    run: Callable[[Tensor], Tensor]
    tokens_per_tile: int
    """The positions that it works on."""
    attention_width: int = 0
    """Layers times hidden size, if it has attention."""


class Family(ABC):
    """The only code that knows a model's insides. Creating one loads no weights."""

    groups: ClassVar[dict[Group, tuple[str, ...]]]
    """The modules of each parameter group."""

    config: Any
    processor: Any
    image_token: int
    """Stands for a whole image in the chat template, and for one embedding after expansion."""
    end_token: int
    """Ends a turn."""

    @abstractmethod
    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        """`settings` go to the model's own processor."""

    @abstractmethod
    def processor_keys(self) -> set[str]:
        """The settings that the processor understands."""

    @abstractmethod
    def image_settings(self) -> dict[str, Any]:
        """Everything that decides how a picture becomes pixels and tokens."""

    @abstractmethod
    def expand(self, picture: Picture) -> list[int]:
        """The tokens that stand for a picture."""

    @abstractmethod
    def pixels(self, picture: Picture) -> Tensor:
        """The first stage's input."""

    @abstractmethod
    def stages(self, network: Network) -> list[Stage]:
        """The last one gives an embedding for each image token."""

    @abstractmethod
    def decoder(self, network: Network) -> nn.Module:
        """The language model without its head."""

    def layers(self, module: nn.Module) -> list[nn.Module]:
        """The repeated blocks inside a module, in the order in which they run."""
        return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
