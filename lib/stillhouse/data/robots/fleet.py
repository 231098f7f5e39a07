"""All robots of a run in one space: their normalisers, the layout that they share, and the tokenisers."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from stillhouse.data.robots.fast import Fast
from stillhouse.data.robots.motion import Body, Groups, Motion, Values, spans, width_of
from stillhouse.data.robots.quantiser import Quantiser
from stillhouse.errors import InputError, suggest

Kind = Literal["state", "action"]


class Normaliser(BaseModel, frozen=True):
    """From the 1st and the 99th percentile to -1 and 1. What lies beyond is clipped."""

    low: list[float]
    span: list[float]
    mean: list[float]

    @classmethod
    def fit(cls, values: Values) -> "Normaliser":
        known = np.where(np.isnan(values).all(axis=0), 0, values).astype(float)
        low, high = np.nanpercentile(known, [1, 99], axis=0) if known.size else np.zeros((2, 0))
        span = np.where(high > low, high - low, 1)
        return cls(low=low.tolist(), span=span.tolist(), mean=np.nanmean(known, axis=0).tolist())

    def apply(self, values: Values) -> Values:
        return (2 * (values - np.array(self.low)) / self.span - 1).clip(-1, 1).astype(np.float32)

    def undo(self, values: Values) -> Values:
        return ((values.clip(-1, 1).astype(float) + 1) * self.span / 2 + self.low).astype(np.float32)


class Member(BaseModel, frozen=True):
    body: Body
    state: Normaliser
    action: Normaliser


class Fleet(BaseModel, frozen=True):
    robots: dict[str, Member]
    state: Groups
    action: Groups
    """Every robot's groups, each as wide as the widest."""
    discrete: tuple[str, ...]
    """The groups of the action that tokens stand for."""
    fast: Fast | None = None
    quantiser: Quantiser | None = None

    def member(self, robot: str, body: Body | None = None) -> Member:
        if robot not in self.robots:
            raise InputError(
                f"The model has no normaliser for the data set {robot!r}. If it is one of those that it was trained "
                f"on, set its source's robot.name. {suggest(robot, self.robots)}"
            )
        if body and body != (known := self.robots[robot].body):
            raise InputError(f"The data set {robot!r} has {body}, and the model knows it with {known}.")
        return self.robots[robot]

    def places(self, robot: str, kind: Kind) -> NDArray[np.int64]:
        """Of a robot's own values, in the shared layout."""
        shared, own = spans(getattr(self, kind)), getattr(self.member(robot).body, kind)
        return np.array([shared[name].start + number for name, width in own for number in range(width)], np.int64)

    def present(self, robot: str) -> NDArray[np.bool_]:
        return np.isin(np.arange(width_of(self.action)), self.places(robot, "action"))

    @property
    def tokenised(self) -> NDArray[np.bool_]:
        return np.array([name in self.discrete for name, width in self.action for _ in range(width)])

    def normalised(self, motion: Motion, kind: Kind) -> Values:
        """In the shared layout, with NaN for what the robot lacks."""
        values = motion.state if kind == "state" else motion.actions
        normaliser = getattr(self.member(motion.robot, motion.body), kind)
        shared = np.full((*values.shape[:-1], width_of(getattr(self, kind))), np.nan, np.float32)
        shared[..., self.places(motion.robot, kind)] = normaliser.apply(values)
        return shared

    def raw(self, robot: str, actions: Values) -> Values:
        return self.member(robot).action.undo(actions[:, self.places(robot, "action")])

    def for_fast(self, motion: Motion, horizon: int) -> Values:
        """A transform needs every step, so one that is missing or past the episode's end repeats the one before."""
        chunk = self.normalised(motion, "action")[:horizon, self.present(motion.robot) & self.tokenised]
        chunk = np.pad(chunk, ((0, horizon - len(chunk)), (0, 0)), constant_values=np.nan)
        latest = np.maximum.accumulate(np.where(np.isnan(chunk), 0, np.arange(horizon)[:, None]))
        return np.nan_to_num(np.take_along_axis(chunk, latest, axis=0))

    def for_quantiser(self, motion: Motion, horizon: int) -> Values:
        return self.normalised(motion, "action")[:horizon, self.tokenised]
