"""AdamW on float32 master weights, with its schedule, clipping and float16 loss scaling."""

import math

import torch
from torch import Tensor

from stillhouse.errors import StillhouseError
from stillhouse.models.model import Model
from stillhouse.recipe.schema import Train


def learning_rate(settings: Train, peak: float, step: int, steps: int) -> float:
    """For a step counted from 1. Warm-up starts above zero and decay ends above the floor: no step is idle."""
    warmup = int(0.03 * steps) if settings.warmup_steps is None else settings.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.min_lr + (peak - settings.min_lr) * factor


class Optimizer:
    def __init__(self, model: Model, settings: Train) -> None:
        self._weights = model.trainable
        self._clip = settings.clip
        matrices = [weight for weight in self._weights.values() if weight.ndim > 1]
        vectors = [weight for weight in self._weights.values() if weight.ndim <= 1]
        self._adamw = torch.optim.AdamW(
            [
                {"params": matrices, "weight_decay": settings.weight_decay},
                {"params": vectors, "weight_decay": 0},
            ],
            betas=settings.betas,
            eps=settings.eps,
            fused=True,
        )
        self._scaler = torch.amp.GradScaler(model.device.type, enabled=model.dtype == torch.float16)

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, lr: float) -> float | None:
        """Returns the gradient's norm before clipping, or None if float16 overflowed and the step was skipped."""
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        if not gradients:
            return 0.0
        self._scaler.unscale_(self._adamw)
        total = torch.nn.utils.get_total_norm(gradients)
        norm = float(total)
        if not math.isfinite(norm) and (not self._scaler.is_enabled() or self._scaler.get_scale() < 1):
            raise StillhouseError("The gradient is not finite. Lower train.lr, or set model.dtype to float32.")
        if self._clip and norm > self._clip:
            torch.nn.utils.clip_grads_with_norm_(self._weights.values(), self._clip, total)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._scaler.step(self._adamw)
        self._scaler.update()
        self._adamw.zero_grad()
        return norm if math.isfinite(norm) else None

    def state(self) -> dict[str, Tensor]:
        """The trainable weights and all that the next step depends on, by name."""
        state = {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        for name, weight in self._weights.items():
            state[f"weights/{name}"] = weight.detach()
            state |= {f"adamw/{name}/{key}": value for key, value in self._adamw.state.get(weight, {}).items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            saved = state.get(f"weights/{name}")
            if saved is None or saved.shape != weight.shape:
                raise StillhouseError(f"The checkpoint does not fit this model at {name}. Use a new run name.")
            weight.detach().copy_(saved)
            for key in ("step", "exp_avg", "exp_avg_sq"):
                if (value := state.get(f"adamw/{name}/{key}")) is not None:
                    self._adamw.state[weight][key] = value.to(weight.device, copy=True)
        self._scaler.load_state_dict({key: state[f"scaler/{key}"].item() for key in self._scaler.state_dict()})
