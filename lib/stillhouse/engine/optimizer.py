"""AdamW and Muon on float32 master weights, with the schedule, clipping and float16 loss scaling."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.engine.muon import Muon
from stillhouse.engine.spread import Spread
from stillhouse.engine.weights import Treatment, treatments
from stillhouse.errors import StillhouseError
from stillhouse.models.family import Medium
from stillhouse.models.model import Model
from stillhouse.models.placement import local
from stillhouse.recipe import Recipe
from stillhouse.recipe.model import Group
from stillhouse.recipe.train import Train

_MUON_LR = 0.02


def learning_rate(settings: Train, peak: float, step: int, steps: int) -> float:
    """For a step counted from 1. Warm-up starts above zero and decay ends above the floor: no step is idle."""
    warmup = int(0.03 * steps) if settings.warmup_steps is None else settings.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.min_lr + (peak - settings.min_lr) * factor


class LossScale:
    """GradScaler's rule, driven by the norm over all shards so that every rank skips the same steps."""

    def __init__(self) -> None:
        self.scale, self.good_steps = torch.tensor(2.0**16), torch.tensor(0)

    def update(self, overflowed: bool) -> None:
        self.good_steps += 1
        if overflowed or self.good_steps == 2000:
            self.scale *= 0.5 if overflowed else 2
            self.good_steps.zero_()


class Optimizer:
    def __init__(self, model: Model, spread: Spread, recipe: Recipe) -> None:
        settings = recipe.train
        self._model, self._spread, self._clip = model, spread, settings.clip
        self._scale = LossScale() if model.dtype == torch.float16 else None
        self._media = {weight: model.renderer.family.medium_of(name) for name, weight in model.trainable.items()}
        alike: dict[Treatment, list[nn.Parameter]] = defaultdict(list)
        self._groups: dict[Group, list[nn.Parameter]] = defaultdict(list)
        for name, treatment in treatments(model.network, model.renderer.family, settings).items():
            alike[treatment].append(model.trainable[name])
            self._groups[treatment.group].append(model.trainable[name])

        def options(by_muon: bool, factor: float) -> list[dict[str, Any]]:
            return [
                {
                    "params": weights,
                    "weight_decay": settings.weight_decay * treatment.decays,
                    "lr_factor": factor * settings.group_lr.get(treatment.group, recipe.lr) / recipe.lr,
                }
                for treatment, weights in alike.items()
                if treatment.by_muon == by_muon
            ]

        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        if groups := options(False, 1):
            self._optimizers["adamw"] = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
        if groups := options(True, (settings.muon_lr or _MUON_LR) / recipe.lr):
            self._optimizers["muon"] = Muon(groups, model.dtype)
        self._start_state()

    def backward(self, loss: Tensor) -> None:
        (loss * float(self._scale.scale) if self._scale else loss).backward()

    def step(self, lr: float, absent: Collection[Medium] = ()) -> float | None:
        """Returns the gradient's norm before clipping, or None if float16 overflowed and the step was skipped.

        The weights for `absent` media had no part in this step. Their moments and their decay wait as well.
        """
        gradients = []
        for weight in (weight for weights in self._groups.values() for weight in weights):
            if self._media[weight] in absent:
                weight.grad = None
            else:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                gradients.append(local(weight.grad))
        if not gradients:
            return 0.0
        scale = float(self._scale.scale) if self._scale else 1.0
        norm = self._norms([gradients])[0] / scale
        if math.isfinite(norm):
            factor = (self._clip / (norm + 1e-6) if self._clip and norm > self._clip else 1) / scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            for optimizer in self._optimizers.values():
                for options in optimizer.param_groups:
                    options["lr"] = lr * options["lr_factor"]
                optimizer.step()
        elif not self._scale or scale < 1:
            raise StillhouseError("The gradient is not finite. Lower train.lr, or set model.dtype to float32.")
        if self._scale:
            self._scale.update(overflowed=not math.isfinite(norm))
        self._spread.clear_gradients(self._model)
        return norm if math.isfinite(norm) else None

    def weight_norms(self) -> dict[Group, float]:
        norms = self._norms([list(map(local, weights)) for weights in self._groups.values()])
        return dict(zip(self._groups, norms, strict=True))

    def state(self) -> dict[str, Tensor]:
        """The trainable weights and all that the next step depends on, by name. Restoring writes into these."""
        state = {}
        if self._scale:
            state = {"scaler/scale": self._scale.scale, "scaler/_growth_tracker": self._scale.good_steps}
        for name, weight in self._model.trainable.items():
            state[f"weights/{name}"] = weight.detach()
            for kind, optimizer in self._optimizers.items():
                state |= {f"{kind}/{name}/{key}": value for key, value in optimizer.state.get(weight, {}).items()}
        return state

    def _start_state(self) -> None:
        """As the first step would, so that there is something to restore into."""
        for kind, optimizer in self._optimizers.items():
            for weight in (weight for options in optimizer.param_groups for weight in options["params"]):
                moments = ("exp_avg", "exp_avg_sq") if kind == "adamw" else ("momentum_buffer",)
                optimizer.state[weight] = {key: torch.zeros_like(weight) for key in moments}
                if kind == "adamw":
                    optimizer.state[weight]["step"] = torch.zeros((), device=weight.device)

    def _norms(self, lists: list[list[Tensor]]) -> list[float]:
        squares = [float(torch.stack(torch._foreach_norm(tensors)).double().square().sum()) for tensors in lists]
        return list(map(math.sqrt, self._spread.over_shards(squares)))
