"""A module that is added to a stock model. An export holds it in two files of its own, beside the stock ones."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from torch import nn

from stillhouse.models.files import ModelFiles
from stillhouse.models.weights import WeightsError
from stillhouse.recipe.model import Group
from stillhouse.store import LocalPath, read_document
from stillhouse.store.documents import encode_document


class Addition(ABC):
    name: ClassVar[str]
    """Of the network's attribute, and of the files."""
    borrowed: ModelFiles | None = None
    """Another model, from which a new one takes weights."""

    @classmethod
    def stored_settings(cls, folder: Path) -> dict[str, Any] | None:
        return read_document(LocalPath(folder / f"{cls.name}.json"))

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def group_of(self, name: str) -> Group: ...

    @abstractmethod
    def build(self) -> nn.Module: ...

    def build_empty(self) -> Any:
        with init_empty_weights(include_buffers=False):
            return self.build()

    def begin(self, network: Any) -> nn.Module:
        """With the weights that training starts from."""
        return self.build()

    def load(self, folder: Path, network: Any) -> nn.Module:
        """From a model's folder, or anew if that has none. A new one is the same in every job and on every rank."""
        if self.stored_settings(folder) is None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return self.begin(network)
        module, tensors = self.build_empty(), load_file(folder / f"{self.name}.safetensors")
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (module.state_dict(), tensors)]
        if wrong := {name for name, _ in shapes[0].items() ^ shapes[1].items()}:
            raise WeightsError(wrong)
        module.load_state_dict(tensors, assign=True)
        return module

    def attach(self, network: Any, module: nn.Module) -> None:
        network.add_module(self.name, module)

    def detach(self, network: Any) -> nn.Module:
        return network._modules.pop(self.name)

    def save(self, module: nn.Module, folder: Path) -> None:
        save_file(module.state_dict(), folder / f"{self.name}.safetensors", {"format": "pt"})
        (folder / f"{self.name}.json").write_bytes(encode_document(self.settings()))
