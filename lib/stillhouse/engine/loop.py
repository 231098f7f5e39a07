"""The training loop."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from stillhouse.background import ahead
from stillhouse.data.dataset import Dataset
from stillhouse.data.plan import Plan
from stillhouse.digests import digest
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.engine.objective import Objective, Step
from stillhouse.engine.optimizer import Optimizer, learning_rate
from stillhouse.engine.signals import deferred_signals
from stillhouse.errors import InterruptionError, StillhouseError
from stillhouse.models.hardware import peak_memory
from stillhouse.models.model import Model
from stillhouse.recipe import Recipe
from stillhouse.store import StorePath
from stillhouse.store.documents import FORMAT_VERSION
from stillhouse.telemetry import log, progress, warn

_SECONDS_BETWEEN_REPORTS = 30


def plan_steps(recipe: Recipe, data: Dataset) -> tuple[Plan, int]:
    """The plan, and how many of its steps the run takes."""
    plan = Plan([segment.usable for segment in data.segments], recipe.train.batch_size, recipe.train.seed)
    steps = recipe.train.steps or (recipe.train.epochs or 1) * plan.steps_per_epoch
    if (recipe.train.warmup_steps or 0) > steps:
        warn(f"train.warmup_steps is more than the run's {steps:,} steps, so train.lr is never reached.")
    return plan, steps


def accumulate(step: Step, backward: Callable[[torch.Tensor], None]) -> dict[str, float]:
    """Backpropagate a step's loss. Counts span the whole step, so its split cannot change the gradient."""
    totals: dict[str, Any] = dict.fromkeys(step.terms, 0.0)
    for sums in step.losses:
        means = {name: total / step.terms[name].count for name, total in sums.items()}
        loss = torch.stack([step.terms[name].weight * mean for name, mean in means.items()]).sum()
        if loss.requires_grad:  # It does not for text alone, when only the image side trains.
            backward(loss)
        for name, mean in means.items():
            totals[name] += mean.detach()
    values = {name: float(total) for name, total in totals.items()}
    return {"loss": sum(step.terms[name].weight * value for name, value in values.items()), **values}


def train(
    recipe: Recipe,
    model: Model,
    objective: Objective,
    data: Dataset,
    checkpoints: Checkpoints,
    metrics_file: StorePath,
    report: Callable[[int, int], None],
) -> None:
    """Continue from the newest checkpoint to the last step. `report` is told the steps done and planned."""
    settings = recipe.train
    plan, steps = plan_steps(recipe, data)
    optimizer = Optimizer(model, settings)
    done, metrics = _resume(checkpoints, optimizer)
    pick = data.picker()
    numbers = range(done + 1, steps + 1)
    prepared = ahead(lambda number: objective.prepare([pick(*row) for row in plan.picks(number)]), numbers)

    report(done, steps)
    reported = clock = time.monotonic()
    with deferred_signals() as signals, progress("Training", steps, done) as advance:
        for number, step in zip(numbers, prepared, strict=True):
            torch.manual_seed(int(digest(settings.seed, number)[:15], 16))  # Dropout repeats after a restart.
            losses = accumulate(step, optimizer.backward)
            if not math.isfinite(losses["loss"]):
                raise StillhouseError(
                    f"The loss of step {number} is {losses['loss']}. Lower train.lr, or set model.dtype to float32."
                )
            lr = learning_rate(settings, recipe.lr, number, steps)
            norm = optimizer.step(lr)

            seconds, clock = time.monotonic() - clock, time.monotonic()
            line = {"step": number, **losses, "grad_norm": norm, "lr": lr, "tokens": step.tokens}
            line |= {"epoch": round(number / plan.steps_per_epoch, 4), "seconds": round(seconds, 4)}
            line |= {"peak_memory_bytes": peak_memory(model.device), "format_version": FORMAT_VERSION}
            metrics += json.dumps(line).encode() + b"\n"
            advance(1, f"loss {losses['loss']:.3f}")

            saving = bool(signals) or number == steps or number % settings.checkpoint_steps == 0
            if saving:
                checkpoints.save(number, optimizer.state(), bytes(metrics))
            if saving or clock - reported > _SECONDS_BETWEEN_REPORTS:
                metrics_file.write(bytes(metrics))
                report(number, steps)
                reported = clock
            if saving and signals:
                raise InterruptionError(f"Stopped and saved at step {number}. Run again to continue.", 128 + signals[0])
    metrics_file.write(bytes(metrics))


def _resume(checkpoints: Checkpoints, optimizer: Optimizer) -> tuple[int, bytearray]:
    if not (newest := checkpoints.newest()):
        return 0, bytearray()
    step, state, metrics = newest
    optimizer.restore(state)
    log(f"Continuing after step {step}.")
    return step, bytearray(metrics)
