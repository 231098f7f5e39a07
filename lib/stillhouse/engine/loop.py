"""The training loop."""

import math
from collections.abc import Callable
from typing import Any

import torch

from stillhouse.data.dataset import Dataset
from stillhouse.data.mixing import Mixture
from stillhouse.data.plan import Plan
from stillhouse.digests import digest
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.engine.feed import Batch, Feed
from stillhouse.engine.figures import Figures, export_line
from stillhouse.engine.gradients import Gradients
from stillhouse.engine.journal import Journal
from stillhouse.engine.objective import Objective
from stillhouse.engine.optimizer import Optimizer, learning_rate
from stillhouse.engine.saver import Cadence, Report, Saver
from stillhouse.engine.spread import AbandonedError, Spread
from stillhouse.errors import StillhouseError
from stillhouse.models.model import Model
from stillhouse.ranks import signals
from stillhouse.ranks.group import Group
from stillhouse.ranks.team import Team
from stillhouse.recipe import Recipe
from stillhouse.telemetry import counted, progress, warn

Validate = Callable[[int], Callable[[], dict[str, Any]]]
"""Answers this rank's rows after a step. The function that it returns merges all ranks' into metrics."""
_STEPS_FOR_AN_EXAMPLE = 10


def plan_steps(recipe: Recipe, data: Dataset) -> tuple[Plan | Mixture, int]:
    """The plan, and how many of its steps the run takes."""
    plan = data.plan(recipe.train.batch_size, recipe.train.seed, recipe.data.one_source_per_batch)
    steps = recipe.train.steps or (recipe.train.epochs or 1) * plan.steps_per_epoch
    if (recipe.train.warmup_steps or 0) > steps:
        warn(f"train.warmup_steps is more than the run's {counted(steps, 'step')}, so train.lr is never reached.")
    return plan, steps


class Training:
    def __init__(self, recipe: Recipe, team: Team, model: Model, objective: Objective, data: Dataset) -> None:
        assert isinstance(model.placement, Spread)
        self._recipe, self._team, self._model, self._spread = recipe, team, model, model.placement
        self._plan, self.steps = plan_steps(recipe, data)
        self._objective = objective
        self._optimizer = Optimizer(model, self._spread, recipe)
        self._feed = Feed(model, objective, data, self._plan, Group(team))
        self._gradients = Gradients(model, self._spread, self._optimizer)
        self._figures = Figures(model, self._spread.group, data.sources, recipe.cluster.peak_tflops)
        self._journal = Journal()

    def run(self, checkpoints: Checkpoints, report: Report, validate: Validate | None) -> None:
        """Continue from the newest checkpoint to the last step."""
        cadence, group = Cadence(self._recipe.train, self._plan.steps_per_epoch), self._spread.group
        state = self._optimizer.state() | self._objective.state()
        saver = Saver(checkpoints, cadence, state, self._journal, report, self._team, group)
        with self._figures.left_out():
            done = saver.resume()
        batches = self._model.waiting.timed(self._feed.batches(range(done + 1, self.steps + 1)))
        with signals.deferred(), progress("Training", self.steps, done) as advance:
            try:
                self._validate(done, validate)
                for batch in batches:
                    self._journal.append(self._step(done + 1, batch))
                    done += 1
                    advance(1, f"loss {self._journal.last['loss']:.3f}")
                    export_line(self._journal.last)
                    self._validate(done, validate)
                    if done < self.steps:
                        with self._figures.stall():
                            saver.after_step(done)
            except AbandonedError:
                saver.save_now(done)
                signals.stop_together(self._team, f"Stopped and saved at step {done}.")
                raise
            saver.finish(done)

    def _step(self, number: int, batch: Batch) -> dict[str, Any]:
        settings = self._recipe.train
        batch = batch.rolled_out()
        # Dropout repeats after a restart, and differs between ranks.
        torch.manual_seed(int(digest(settings.seed, number)[:15], 16) + self._team.rank)
        losses = self._figures.losses(batch, self._gradients.compute(batch.step))
        if not math.isfinite(losses["loss"]):
            raise StillhouseError(
                f"The loss of step {number} is {losses['loss']}. Lower train.lr, or set model.dtype to float32."
            )
        lr = learning_rate(settings, self._recipe.lr, number, self.steps)
        norm = self._optimizer.step(lr, self._figures.absent_media(batch))
        self._objective.after_step()
        line = {"step": number, "epoch": round(number / self._plan.steps_per_epoch, 4), **losses}
        line |= {"grad_norm": norm, "param_norm": self._optimizer.weight_norms(), "lr": lr}
        factor = lr / self._recipe.lr
        line["group_lr"] = {
            group: factor * settings.group_lr.get(group, self._recipe.lr) for group in line["param_norm"]
        }
        line |= self._figures.speed(batch)
        line |= self._figures.of_objective(batch, line)
        return line | (
            {"example": batch.step.example} if batch.step.example and number % _STEPS_FOR_AN_EXAMPLE == 1 else {}
        )

    def _validate(self, done: int, validate: Validate | None) -> None:
        """One that a stop cuts short is made up for when the run continues."""
        period = self._recipe.train.validation_steps
        if not (validate and period and done) or done % period or "validation" in self._journal.last:
            return
        with self._figures.left_out(), self._model.paused():
            self._journal.last["validation"] = self._spread.apart(lambda: validate(done))()
