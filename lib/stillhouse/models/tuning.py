"""Which parameters train: whole groups, or LoRA adapters on them. All of those are held in float32."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stillhouse.errors import InputError, suggest
from stillhouse.models.family import Family, Network
from stillhouse.recipe.model import ADDED, Group, Student


class FusedLora(lora.Linear):
    """peft's layer, with the update added inside the second product instead of in three more passes."""

    def forward(self, x: Tensor) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x)
        rows = x.reshape(-1, x.shape[-1])
        output = self.base_layer(rows)
        down, up = (matrix["default"].weight.to(output.dtype) for matrix in (self.lora_A, self.lora_B))
        low_rank = self.lora_dropout["default"](rows).to(output.dtype) @ down.T
        return output.addmm_(low_rank, up.T, alpha=self.scaling["default"]).view(*x.shape[:-1], -1)


def make_trainable(network: Network, family: Family, settings: Student, seed: int) -> Any:
    """Changes the network in place. Returns peft's wrapper if there are adapters, and None otherwise."""
    weights = {name: w for name, w in network.named_parameters() if family.group_of(name) not in settings.freeze}
    if not weights:
        raise InputError("model.freeze leaves nothing of this model to train. Remove language from it.")
    adapters = None
    if settings.lora and (targets := lora_targets(network, family, settings)):
        whole = [] if "projector" in settings.freeze else list(_projector(network, family))  # It is small.
        config = LoraConfig(
            r=settings.lora.rank,
            lora_alpha=settings.lora.alpha,
            lora_dropout=settings.lora.dropout,
            target_modules=targets,
            modules_to_save=whole or None,
            fan_in_fan_out=isinstance(network.get_submodule(targets[0]), Conv1D),
        )
        config._register_custom_module({nn.Linear: FusedLora})
        torch.manual_seed(seed)
        adapters = get_peft_model(network, config)
    for name, weight in weights.items():
        if not adapters or family.group_of(name) in ADDED:
            weight.requires_grad_(True)
    return adapters


def freeze_head(network: Network) -> None:
    """Unless it is also the table of embeddings."""
    for weight in set(network.get_output_embeddings().parameters()) - set(network.get_input_embeddings().parameters()):
        weight.requires_grad_(False)


def _projector(module: nn.Module, family: Family, prefix: str = "") -> Iterator[str]:
    """Its outermost modules that can be called."""
    for name, child in module.named_children():
        if family.group_of(prefix + name) == "projector" and not isinstance(child, nn.ModuleList):
            yield prefix + name
        else:
            yield from _projector(child, family, f"{prefix}{name}.")


def hidden_linear_layers(network: Network) -> list[str]:
    """All but the head."""
    head = set(network.get_output_embeddings().modules())
    return [name for name, m in network.named_modules() if isinstance(m, nn.Linear | Conv1D) and m not in head]


def lora_targets(network: Network, family: Family, settings: Student) -> list[str]:
    """The linear layers that get adapters. Every unfrozen tower must get some, and every ending must match."""
    if not settings.lora:
        return []
    wanted = settings.lora.targets or ()
    towers: dict[Group, list[str]] = defaultdict(list)
    for name in hidden_linear_layers(network):
        if (group := family.group_of(name)) not in (*settings.freeze, "projector", *ADDED):
            towers[group].append(name)
    layers = [name for names in towers.values() for name in names]
    for ending in wanted:
        if not any(name.endswith(f".{ending}") for name in layers):
            known = {name.rpartition(".")[2] for name in layers}
            raise InputError(f"model.lora.targets: no unfrozen layer ends in {ending!r}. {suggest(ending, known)}")
    targets = [name for name in layers if not wanted or name.endswith(tuple(f".{end}" for end in wanted))]
    for group, names in towers.items():
        if not set(names) & set(targets):
            raise InputError(
                f"model.lora.targets matches nothing in the {group} group. Freeze it, or add one of: "
                f"{', '.join(sorted({name.rpartition('.')[2] for name in names}))}."
            )
    return targets
