"""Looking around a panorama: the grammar of actions, and where they lead. Angles are in degrees."""

import re
from dataclasses import dataclass
from typing import Literal

Direction = tuple[float, float]
"""Yaw, positive to the right, and pitch, positive upwards."""
Interval = tuple[float, float]

GRAMMAR = "rotate(dyaw,dpitch) or submit(yaw,pitch) in whole degrees, with a submitted pitch from -90 to 90"
_ACTION = re.compile(r"(rotate|submit)\s*\(\s*([-+]?\d{1,4})\s*,\s*([-+]?\d{1,4})\s*\)", re.ASCII)


@dataclass(frozen=True)
class Move:
    kind: Literal["rotate", "submit"]
    yaw: int
    pitch: int

    def facing(self, pose: Direction) -> Direction:
        """Afterwards."""
        if self.kind == "submit":
            return self.yaw % 360, self.pitch
        return (pose[0] + self.yaw) % 360, min(90, max(-90, pose[1] + self.pitch))


@dataclass(frozen=True)
class Decision:
    """What scoring needs to know of one step of an episode."""

    task: str
    pose: Direction
    reference: Move
    yaw: Interval | None
    pitch: Interval | None
    """Where the target lies, if that is known."""

    @property
    def seeks_path(self) -> bool:
        return self.pitch is None and (self.yaw is not None or self.task.lower() == "path")


def parse_move(text: str) -> Move | None:
    """One action, alone or in answer tags, after any thought."""
    text = text.strip()
    if text.startswith("<think>"):
        text = text.partition("</think>")[2].strip()
    if text.startswith("<answer>") and text.endswith("</answer>"):
        text = text.removeprefix("<answer>").removesuffix("</answer>").strip()
    if not (match := _ACTION.fullmatch(text)):
        return None
    move = Move("rotate" if match[1] == "rotate" else "submit", int(match[2]), int(match[3]))
    return move if move.kind == "rotate" or abs(move.pitch) <= 90 else None
