"""How each trainable weight is treated: its group, its learning rate, its decay and its optimiser."""

from dataclasses import dataclass

from torch import nn

from stillhouse.errors import InputError
from stillhouse.models.family import Family, Network
from stillhouse.models.tuning import hidden_linear_layers
from stillhouse.recipe.model import Group
from stillhouse.recipe.train import Train


@dataclass(frozen=True)
class Treatment:
    group: Group
    decays: bool
    by_muon: bool


def treatments(network: Network, family: Family, settings: Train) -> dict[str, Treatment]:
    """By the names of the trainable weights."""
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    for key, parts in (("decay_only", settings.decay_only), ("decay_except", settings.decay_except)):
        if parts and not any(part in name for part in parts for name in weights):
            raise InputError(f"train.{key} matches no trainable parameter. Their names are like {max(weights)}.")
    hidden = {f"{name}.weight" for name in hidden_linear_layers(network)}
    has_rule = settings.decay_only or settings.decay_except is not None

    def treatment(name: str, weight: nn.Parameter) -> Treatment:
        by_muon = settings.optimizer == "muon" and name in hidden
        exempt = weight.ndim <= 1 if settings.decay_except is None else any(p in name for p in settings.decay_except)
        chosen = not settings.decay_only or any(part in name for part in settings.decay_only)
        decays = chosen and not exempt if has_rule else family.decays(name, weight)
        return Treatment(family.group_of(name), decays and not by_muon, by_muon)

    return {name: treatment(name, weight) for name, weight in weights.items()}
