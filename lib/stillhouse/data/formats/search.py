"""One decision of a search episode: the views and actions so far, any sound, and the next action."""

import math
import re
from contextlib import suppress
from typing import Any

from stillhouse.data.formats.cells import Cells, as_list, as_text
from stillhouse.data.sample import Image, Part, Text, Turn
from stillhouse.data.search import GRAMMAR, Decision, Move, parse_move
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

NEEDS = ("instruction", "pose", "observations", "answers")
FIELDS = (*NEEDS, "history_actions", "recovery_prefix_steps", "audio_path", "task", "yaw", "pitch")
_RULES = (
    "You search a panorama one view at a time. Give one action: rotate(dyaw,dpitch) turns by whole degrees, "
    "positive right and up; submit(yaw,pitch) names the target's direction and ends the search."
)


def read(cells: Cells, source: Source) -> list[Turn]:
    history = [as_text(action, "action") for action in as_list(cells.get("history_actions", []))]
    views = [Image(cells.picture(_view(each))) for each in as_list(cells.get("observations", []), "[{")]
    if len(views) != len(history) + 1:
        raise RowError(f"The row has {len(views)} observations for {len(history)} earlier actions. It needs one more.")
    for action in history:
        if _move(action, "history_actions").kind == "submit":
            raise RowError("history_actions has a submit, which ends an episode.")
    clips = cells.clips("audio", "audios", "audio_path", optional=True)
    listening = " Use the sound as well." if clips else ""
    turns = [Turn("system", (Text(cells.text("system", source.system or _RULES + listening)),))]
    opening: list[Part] = [Text(cells.text("instruction", source.prompt) + "\n"), *clips]
    for view, action in zip(views, history, strict=False):
        turns += [Turn("user", (*opening, view)), Turn("assistant", (Text(action),), is_context=True)]
        opening = []
    state = "Pose: ({:g},{:g}). Decision {}.".format(*_pose(cells), _number(cells, len(history)))
    turns.append(Turn("user", (*opening, views[-1], Text(state), *cells.hints())))
    return [*turns, Turn("assistant", (Text(_answer(cells)),))]


def decision(cells: Cells) -> Decision | None:
    if not (answer := _answer(cells)):
        return None
    yaw, pitch = (_pair(cells, field) if cells.has(field) else None for field in ("yaw", "pitch"))
    if pitch and (not yaw or pitch[0] > pitch[1]):
        raise RowError("The target's pitch must be [low, high], with its yaw beside it.")
    task = cells.text("task", "path" if yaw and not pitch else "object")
    return Decision(task, _pose(cells), _move(answer, "answers"), yaw, pitch)


def _view(value: Any) -> Any:
    return value.get("image") or value.get("image_path") or value if isinstance(value, dict) else value


def _answer(cells: Cells) -> str:
    if not (answers := as_list(cells.get("answers", []))) and cells.needs_answer:
        raise RowError("The row has no answers.")
    return as_text(answers[0], "first of the answers") if answers else ""


def _move(text: str, field: str) -> Move:
    if not (move := parse_move(text)):
        raise RowError(f"{field} has {text[-80:]!r}. An action is {GRAMMAR}.")
    return move


def _pose(cells: Cells) -> tuple[float, float]:
    yaw, pitch = _pair(cells, "pose")
    if abs(pitch) > 90:
        raise RowError(f"The pose has a pitch of {pitch:g}. It is [yaw, pitch], with a pitch from -90 to 90.")
    return yaw, pitch


def _pair(cells: Cells, field: str) -> tuple[float, float]:
    """As a list, or as text that JSON, Python or NumPy made of one."""
    value = cells.get(field)
    with suppress(TypeError, ValueError):
        first, second = map(float, re.findall(r"[^][(),\s]+", value) if isinstance(value, str) else value)
        if math.isfinite(first + second):
            return first + 0, second + 0  # Without the sign of a zero.
    raise RowError(f"The {field} must be a list of two numbers, in degrees.")


def _number(cells: Cells, earlier_actions: int) -> int:
    """Counted from 1, with the steps that an episode spent on recovering."""
    if not (recovery := re.fullmatch(r"(\d{1,6})(\.0)?", cells.text("recovery_prefix_steps", "0").strip())):
        raise RowError("recovery_prefix_steps must be a whole number from 0.")
    step = re.search(r":(\d{1,6})$", cells.text("id", ""))
    return int(step[1]) + int(recovery[1]) + 1 if step else earlier_actions + 1
