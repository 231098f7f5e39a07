"""A search action against its row's reference and target, with H*Bench's tolerances."""

import math

from stillhouse.data.search import Decision, Direction, Interval, parse_move
from stillhouse.evaluation.metrics import Sums

_YAW, _PITCH, _YAW_OF_A_PATH = 30, 20, 10


def grade(output: str, decision: Decision) -> tuple[str | None, bool, Sums]:
    """The action, whether it is right, and its metrics. An invalid one is as far off as can be."""
    move, reference = parse_move(output), decision.reference
    wanted, is_final = reference.facing(decision.pose), reference.kind == "submit"
    correct, error = False, 180.0
    if move:
        facing = move.facing(decision.pose)
        error = angle_between(facing, wanted)
        yaw = (is_final and decision.yaw) or (wanted[0], wanted[0])
        pitch = (is_final and decision.pitch) or (wanted[1], wanted[1])
        correct = move.kind == reference.kind and is_within(facing, yaw, None if decision.seeks_path else pitch)
    sums: Sums = {"valid_action_rate": (move is not None, 1), "angular_error": (error, 1)}
    sums |= {"success_rate": (correct, 1)} if is_final else {}
    return f"{move.kind}({move.yaw},{move.pitch})" if move else None, correct, sums


def angle_between(first: Direction, second: Direction) -> float:
    """Along the great circle."""
    yaw, low, high = map(math.radians, (first[0] - second[0], first[1], second[1]))
    haversine = math.sin((low - high) / 2) ** 2 + math.cos(low) * math.cos(high) * math.sin(yaw / 2) ** 2
    return math.degrees(2 * math.asin(math.sqrt(min(1, haversine))))


def is_within(facing: Direction, yaw: Interval, pitch: Interval | None) -> bool:
    """Each interval is widened about its centre. That of the yaw runs to the right, and may pass 360."""
    half = ((yaw[1] - yaw[0]) % 360 if yaw[1] < yaw[0] else yaw[1] - yaw[0]) / 2
    aside = abs((facing[0] - yaw[0] - half + 180) % 360 - 180)
    if not pitch:
        return aside <= max(half, _YAW_OF_A_PATH)
    return aside <= max(half, _YAW) and abs(facing[1] - sum(pitch) / 2) <= max(abs(pitch[1] - pitch[0]) / 2, _PITCH)
