"""What a row of robot data holds beside its pictures and its task. Values are in the robot's own units."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from stillhouse.digests import bytes_digest, digest

Values = NDArray[np.float32]
Groups = tuple[tuple[str, int], ...]
"""Named runs of degrees of freedom, with their widths."""


@dataclass(frozen=True)
class Body:
    """What a robot has."""

    cameras: tuple[str, ...]
    state: Groups
    action: Groups

    def __str__(self) -> str:
        return f"the cameras {list(self.cameras)}, the state {dict(self.state)} and the action {dict(self.action)}"


@dataclass(frozen=True, eq=False)
class Motion:
    robot: str
    """Names the normaliser."""
    body: Body
    state: Values
    actions: Values
    """This step's and the following ones, up to the horizon or the episode's end. NaN is a missing value."""
    previous: Values | None = None
    episode: str = ""
    """A digest of its content."""

    def digest(self) -> str:
        return digest(self.body.state, self.body.action, bytes_digest(self.state.tobytes() + self.actions.tobytes()))


def spans(groups: Groups) -> dict[str, slice]:
    ends = accumulate(width for _, width in groups)
    return {name: slice(end - width, end) for (name, width), end in zip(groups, ends, strict=True)}


def width_of(groups: Groups) -> int:
    return sum(width for _, width in groups)
