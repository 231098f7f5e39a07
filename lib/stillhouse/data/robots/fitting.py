"""A fleet, from the training rows. No picture is decoded."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import count

import numpy as np

from stillhouse.data.dataset import Dataset
from stillhouse.data.robots.fast import Fast
from stillhouse.data.robots.fleet import Fleet, Kind, Member, Normaliser
from stillhouse.data.robots.lerobot import LeRobot, robot_name
from stillhouse.data.robots.motion import Groups, Motion, Values
from stillhouse.data.robots.quantiser import Quantiser
from stillhouse.errors import InputError, suggest
from stillhouse.recipe.action import Action

_ROWS_FOR_A_NORMALISER, _ROWS_FOR_TOKENISERS = 100_000, 5_000
"""Of each data set. More are thinned evenly."""
_KINDS: tuple[Kind, ...] = ("state", "action")


def fit_fleet(data: Dataset, settings: Action, inherited: Fleet | None) -> Fleet:
    """A model that is a policy already keeps its layout, its tokenisers and the normalisers that it has."""
    motions = _motions(data)
    robots = {name: _member(its, stride) for name, (its, stride) in motions.items()}
    if inherited:
        fleet = inherited.model_copy(update={"robots": robots | inherited.robots})
        for name, member in robots.items():
            fleet.member(name, member.body)
            if any(
                _joined(fleet.robots.values(), kind, getattr(fleet, kind)) != getattr(fleet, kind) for kind in _KINDS
            ):
                raise InputError(f"The starting policy has only the state {fleet.state} and the action {fleet.action}.")
        return fleet
    state, action = (_joined(robots.values(), kind) for kind in _KINDS)
    for group in set(discrete := settings.discrete.groups or tuple(dict(action))) - dict(action).keys():
        raise InputError(f"objective.discrete.groups: no robot has {group!r}. {suggest(group, dict(action))}")
    fleet, horizon = Fleet(robots=robots, state=state, action=action, discrete=discrete), settings.discrete_horizon
    chosen = [motion for its, _ in motions.values() for motion in its[:: -(-len(its) // _ROWS_FOR_TOKENISERS)]]
    fast = Fast.fit((fleet.for_fast(motion, horizon) for motion in chosen), horizon, settings.discrete.vocabulary)
    shape = settings.discrete.window, settings.discrete.quantisers, settings.discrete.codes
    quantiser = Quantiser.fit([fleet.for_quantiser(motion, horizon) for motion in chosen], *shape)
    return fleet.model_copy(update={"fast": fast, "quantiser": quantiser})


def robot_rows(data: Dataset) -> Counter[str]:
    rows = Counter[str]()
    for segment in (segment for segment in data.segments if isinstance(segment.file.table, LeRobot)):
        rows[robot_name(segment.file.source)] += segment.usable
    return +rows


def _motions(data: Dataset) -> dict[str, tuple[list[Motion], int]]:
    rows, motions, strides = robot_rows(data), defaultdict[str, list[Motion]](list), {}
    numbers = {name: count() for name in rows}
    for segment in (segment for segment in data.segments if isinstance(segment.file.table, LeRobot)):
        for motion in (sample.motion for _, samples in segment.read() for sample in samples if sample.motion):
            strides[motion.robot] = robot.stride if (robot := segment.file.source.robot) else 1
            if next(numbers[motion.robot]) % -(-rows[motion.robot] // _ROWS_FOR_A_NORMALISER) == 0:
                motions[motion.robot].append(motion)
    return {name: (its, strides[name]) for name, its in motions.items()}


def _member(motions: list[Motion], stride: int) -> Member:
    if len(bodies := {motion.body for motion in motions}) > 1:
        kinds = "; ".join(map(str, bodies))
        raise InputError(f"The rows of {motions[0].robot!r} differ: {kinds}. Give each kind its own robot.name.")
    actions: Values = np.concatenate([motion.actions[:stride] for motion in motions])
    states = np.stack([motion.state for motion in motions])
    return Member(body=bodies.pop(), state=Normaliser.fit(states), action=Normaliser.fit(actions))


def _joined(members: Iterable[Member], kind: Kind, start: Groups = ()) -> Groups:
    widths = dict(start)
    for name, width in (group for member in members for group in getattr(member.body, kind)):
        widths[name] = max(width, widths.get(name, 0))
    return tuple(widths.items())
