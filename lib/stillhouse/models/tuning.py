"""Which parameters train: whole groups, or LoRA adapters on them. All of those are held in float32."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn

from stillhouse.errors import InputError, suggest
from stillhouse.models.family import Family, Network
from stillhouse.recipe.schema import Student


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
    groups = {group: modules for group, modules in family.groups.items() if group not in settings.freeze}
    if settings.lora and (targets := lora_targets(network, family, settings)):
        config = LoraConfig(
            r=settings.lora.rank,
            lora_alpha=settings.lora.alpha,
            lora_dropout=settings.lora.dropout,
            target_modules=targets,
            modules_to_save=list(groups.get("projector", ())) or None,  # It is small, and trains whole.
        )
        config._register_custom_module({nn.Linear: FusedLora})
        torch.manual_seed(seed)
        return get_peft_model(network, config)
    for modules in groups.values():
        for name in modules:
            network.get_submodule(name).requires_grad_(True)
    return None


def lora_targets(network: Network, family: Family, settings: Student) -> list[str]:
    """The linear layers that get adapters. Every unfrozen tower must get some, and every ending must match."""
    if not settings.lora:
        return []
    wanted = settings.lora.targets or ()
    linear = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    towers = {
        group: [name for name in linear if name.startswith(tuple(f"{module}." for module in modules))]
        for group, modules in family.groups.items()
        if group not in (*settings.freeze, "projector")
    }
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
