"""A file of a LeRobot data set as a table. An extent is a run of frames of one episode."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from stillhouse.data.images import Picture
from stillhouse.data.media import Places
from stillhouse.data.robots.frames import Frame, Run
from stillhouse.data.robots.metadata import Episode, Metadata
from stillhouse.data.robots.motion import Body, Groups, Motion, Values
from stillhouse.data.sample import Image, Sample, Text, Turn
from stillhouse.data.tables import BLOCK_ROWS, Extent, Row
from stillhouse.data.tables.parquet import Parquet
from stillhouse.digests import bytes_digest
from stillhouse.errors import InputError, RowError, suggest
from stillhouse.recipe.action import Robot
from stillhouse.recipe.data import Source
from stillhouse.store import Entry, StorePath

_Columns = dict[str, tuple[str, ...]]
_SELECTION = re.compile(r"(.*?)(?:\[(\d+)(?::(\d+))?\])?", re.DOTALL)
"""Such as action, action[6] or action[0:6]."""
_INDICES = ["episode_index", "frame_index", "task_index"]


def robot_turns(pictures: dict[str, Picture], task: str) -> tuple[Turn, ...]:
    """Each camera is named by the end of its column's name."""
    views = [(Text(f"{name.rpartition('.')[2]}:"), Image(picture)) for name, picture in pictures.items()]
    return Turn("user", (*(part for view in views for part in view), Text(task))), Turn("assistant", (Text(""),))


@dataclass(frozen=True)
class _Choice:
    """What a source takes from its data set."""

    metadata: Metadata
    source: Source
    key: str
    cameras: tuple[str, ...]
    state: _Columns
    action: _Columns


def robot_tables(root: StorePath, source: Source, key: str) -> list["LeRobot"]:
    metadata, robot = Metadata(root), source.robot or Robot()
    pictured = tuple(name for name, kind in metadata.kinds.items() if kind in ("video", "image"))
    for camera in set(robot.cameras or ()) - set(pictured):
        raise InputError(f"{key}.robot.cameras: {root} has no camera {camera!r}. {suggest(camera, pictured)}")
    if not robot.action and "action" not in metadata.kinds:
        split = ", ".join(f"{name.rpartition('.')[2]}: {name}" for name in metadata.kinds if "action" in name)
        raise InputError(
            f"{root} has no column 'action'. Name the action's groups and their columns, "
            f"such as {key}.robot.action: {{{split or 'arm: ...'}}}."
        )
    states = {name.rpartition(".")[2]: (name,) for name in metadata.kinds if re.match(r"observation\.state\b", name)}
    state: _Columns = dict(states) if robot.state is None else robot.state
    cameras = pictured if robot.cameras is None else robot.cameras
    choice = _Choice(metadata, source, key, cameras, state, robot.action or {"action": ("action",)})
    episodes = metadata.episodes(cameras, range(*robot.episodes or (1 << 62,)))
    by_file = groupby(sorted(episodes, key=lambda each: str(each.frames.path)), lambda each: each.frames)
    if not (tables := [LeRobot(choice, entry, list(its)) for entry, its in by_file]):
        raise InputError(f"{key}.robot.episodes: {root} has none of these episodes.")
    return tables


class LeRobot:
    def __init__(self, choice: _Choice, entry: Entry, episodes: list[Episode]) -> None:
        self.entry, self._choice, self._episodes = entry, choice, {each.number: each for each in episodes}
        videos = dict.fromkeys(video for each in episodes for video, _ in each.videos.values())
        self.companions = (*choice.metadata.entries, *videos)
        self._file, robot = Parquet(entry.path), choice.source.robot or Robot()
        self._stride, self._robot = robot.stride, robot_name(choice.source)

    def scan(self) -> Iterator[tuple[Extent, Iterator[Row]]]:
        numbers = self._read(["episode_index"], 0, 1 << 62)["episode_index"].to_numpy()
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)] if len(numbers) else []
        found = {int(numbers[start]): (start, stop) for start, stop in pairwise(bounds)}
        for episode in self._episodes.values():
            start, stop = found.get(episode.number, (0, 0))
            if stop - start != episode.length:
                raise InputError(
                    f"{self.entry.path} has {stop - start:,} consecutive frames of episode {episode.number}, and the "
                    f"metadata says {episode.length:,}. Copy the data set again, or leave it out with robot.episodes."
                )
            for first in range(start, stop, BLOCK_ROWS * self._stride):
                yield (extent := Extent(first + 1, start, stop)), self.rows(extent)

    def rows(self, extent: Extent) -> Iterator[Row]:
        choice, first = self._choice, extent.first_row - 1 - extent.start
        selections = [column for groups in (choice.state, choice.action) for each in groups.values() for column in each]
        table = self._read([*_INDICES, *(_parsed(each)[0] for each in selections)], extent.start, extent.stop)
        episode = self._episodes[table["episode_index"][0].as_py()]
        if table["frame_index"].to_pylist() != list(range(len(table))):
            raise InputError(f"{self.entry.path}: the frame_index of episode {episode.number} does not count from 0.")
        (of_state, states), (of_action, actions) = (self._values(table, kind) for kind in ("state", "action"))
        shared = {"body": Body(choice.cameras, of_state, of_action), "actions": actions}
        shared |= {"episode": bytes_digest(states.tobytes() + actions.tobytes())}
        frames, tasks = range(first, len(table), self._stride)[:BLOCK_ROWS], table["task_index"].to_pylist()
        views = {camera: self._views(camera, episode, frames, extent.start) for camera in choice.cameras}
        for number, frame in enumerate(frames):
            row = {"id": f"{episode.number}:{frame}", "frame": frame, "task": tasks[frame], "state": states[frame]}
            yield extent.start + frame + 1, shared | row | {"views": {name: its[number] for name, its in views.items()}}

    def sample(self, row: dict[str, Any], horizon: int) -> Sample:
        choice, frame, actions = self._choice, row["frame"], row["actions"]
        if (task := choice.metadata.tasks.get(row["task"])) is None:
            raise RowError(f"The data set lists no task {row['task']}.")
        chunk = actions[frame : frame + horizon].copy()
        if np.isinf(chunk).any() or np.isinf(row["state"]).any():
            raise RowError(f"The state or an action is infinite at episode:frame {row['id']}.")
        if np.isnan(chunk[0]).all():
            raise RowError(f"Every value of the action is missing at episode:frame {row['id']}.")
        places = Places(choice.metadata.root)
        pictures = {k: v if isinstance(v, Frame) else Picture(places.content(v)) for k, v in row["views"].items()}
        motion = Motion(
            self._robot, row["body"], row["state"], chunk, actions[frame - 1] if frame else None, row["episode"]
        )
        task = str(task) if re.search(r"\w", str(task)) else choice.source.prompt or ""
        return Sample(robot_turns(pictures, task), row["id"], motion=motion)

    def _views(self, camera: str, episode: Episode, frames: range, start: int) -> list[Any]:
        """By the frame's number. Recorders' timestamps drift."""
        if camera not in episode.videos:
            return self._read([camera], start + frames[0], start + frames[-1] + 1)[camera].to_pylist()[:: self._stride]
        (video, offset), fps = episode.videos[camera], self._choice.metadata.fps
        run = Run(video.path, [offset + frame / fps for frame in frames], fps)
        return [Frame(run, number) for number in range(len(frames))]

    def _values(self, table: Any, kind: str) -> tuple[Groups, Values]:
        groups: _Columns = getattr(self._choice, kind)
        arrays = {name: np.hstack([self._selected(table, each, kind) for each in its]) for name, its in groups.items()}
        widths = tuple((name, array.shape[1]) for name, array in arrays.items())
        return widths, np.hstack([np.zeros((len(table), 0), np.float32), *arrays.values()])

    def _selected(self, table: Any, selection: str, kind: str) -> Values:
        name, start, stop = _parsed(selection)
        try:
            values = np.array(table[name].to_pylist(), np.float32).reshape(len(table), -1)
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.entry.path}: {name!r} must hold equally many numbers in every row.") from error
        if not start < (stop or values.shape[1]) <= values.shape[1]:
            key = f"{self._choice.key}.robot.{kind}"
            raise InputError(f"{key}: {selection} is empty, or beyond the {values.shape[1]} values of {name!r}.")
        return values[:, start:stop]

    def _read(self, columns: list[str], start: int, stop: int) -> Any:
        for name in (name for name in columns if name not in self._file.columns):
            advice = suggest(name, self._file.columns)
            raise InputError(f"{self._choice.key}.robot: {self.entry.path} has no column {name!r}. {advice}")
        return self._file.read(list(dict.fromkeys(columns)), start, stop)


def robot_name(source: Source) -> str:
    return (source.robot and source.robot.name) or source.path.rstrip("/").rpartition("/")[2]


def _parsed(selection: str) -> tuple[str, int, int | None]:
    match = _SELECTION.fullmatch(selection.strip())
    assert match
    return match[1], int(match[2] or 0), int(match[3]) if match[3] else int(match[2]) + 1 if match[2] else None
