"""Predicted actions against the recorded ones, in the robot's own units, beside two trivial baselines."""

from collections.abc import Callable, Mapping
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.robots.motion import Motion, Values, spans
from stillhouse.data.sample import Sample
from stillhouse.evaluation.metrics import Graded, Mark, Sums
from stillhouse.evaluation.results import Acted

_THRESHOLDS = (0.05, 0.1, 0.2, 0.4)


def grade(sample: Sample, results: Mapping[str, Acted]) -> Graded:
    motion, own = sample.motion, results.get("trained") or results["model"]
    assert motion
    truth, mean = motion.actions[: min(len(each.actions) for each in results.values())], np.array(own.mean)
    previous = mean if motion.previous is None else np.where(np.isnan(motion.previous), mean, motion.previous)
    chunks = {role: np.array(result.actions)[: len(truth)] for role, result in results.items()}
    chunks |= {"mean_action": np.tile(mean, (len(truth), 1)), "previous_action": np.tile(previous, (len(truth), 1))}
    sums = {role: _sums(chunk, truth, motion) for role, chunk in chunks.items()}
    marks = {}
    for role in chunks:
        total, count = sums[role]["action_l1"]
        line = {"action_l1": total / count, "correct": total < sums["mean_action"]["action_l1"][0]}
        result = results.get(role)
        marks[role] = Mark(
            line | ({"actions": result.actions} if result else {}), sums[role] | (result.sums if result else {})
        )
    recorded = np.where(np.isnan(truth), None, truth.astype(float).round(7)).tolist()  # type: ignore[call-overload]
    return Graded(sample, {"robot": motion.robot, "instruction": sample.turns[0].text, "reference": recorded}, marks)


def _sums(predicted: NDArray[Any], truth: Values, motion: Motion) -> Sums:
    errors, groups = np.abs(predicted - truth), spans(motion.body.action)
    sums: Sums = {}
    for ending, at in {"": slice(None), **{f"/{name}": at for name, at in groups.items() if name != "action"}}.items():
        known = ~np.isnan(errors[:, at])
        if not (steps := known.any(axis=1)).any():
            continue
        figures: dict[str, tuple[Any, Any]] = {"action_l1": (np.nansum(errors[:, at]), known.sum())}
        figures["action_mse"] = np.nansum(errors[:, at] ** 2), known.sum()
        worst = np.nanmax(errors[steps, at], axis=1)
        figures |= {f"action_within_{limit}": ((worst < limit).sum(), len(worst)) for limit in _THRESHOLDS}
        if (whole := known[:, (measured := known.any(axis=0))].all(axis=1)).any():
            paths = (path[whole, at][:, measured] for path in (predicted, truth))
            figures |= {name: (value, 1) for name, value in trajectory_errors(*paths).items()}
        sums |= {name + ending: (float(total), int(count)) for name, (total, count) in figures.items()}
    return sums


def trajectory_errors(first: Values, second: Values) -> dict[str, float]:
    """By Euclidean distance between steps."""
    distances = np.linalg.norm(first[:, None] - second, axis=-1)
    rows = distances.tolist()
    errors = {"trajectory_mean": distances.diagonal().mean(), "trajectory_final": distances[-1, -1]}
    return errors | {"trajectory_dtw": _cheapest(rows, add), "trajectory_frechet": _cheapest(rows, max)}


def _cheapest(distances: list[list[float]], join: Callable[[float, float], float]) -> float:
    """Of the alignments that never go back."""
    above = [0.0] + [np.inf] * len(distances[0])
    for row in distances:
        costs = [np.inf]
        for column, distance in enumerate(row):
            costs.append(join(distance, min(above[column], above[column + 1], costs[-1])))
        above = costs
    return above[-1]
