"""Where a LeRobot data set, of v2.1 or v3.0, keeps each episode."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stillhouse.data.tables import TABLES
from stillhouse.data.tables.base import every_row
from stillhouse.errors import InputError, RowError
from stillhouse.store import Entry, StorePath

INFO = "meta/info.json"
_FIELD = re.compile(r"\{(\w+)(?::(0\d)d)?\}")


@dataclass(frozen=True)
class Episode:
    number: int
    length: int
    frames: Entry
    videos: dict[str, tuple[Entry, float]]
    """By camera, with the second at which the episode starts."""


class Metadata:
    def __init__(self, root: StorePath) -> None:
        self.root, self._files = root, {entry.path.below(root): entry for entry in root.list()}
        try:
            self._info = json.loads((root / INFO).read())
            self.version, self.fps = str(self._info["codebase_version"]), float(self._info["fps"])
            self.kinds = {name: feature["dtype"] for name, feature in self._info["features"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{root / INFO} is not JSON with codebase_version, fps and features.") from error
        if not self.version.startswith(("v2.", "v3.")) or not self.fps > 0:
            raise InputError(f"{root} is LeRobot {self.version} at {self.fps:g} frames a second. Use v2.1 or v3.0.")
        self.entries = tuple(
            self._files[name] for name in sorted(self._files) if re.match(r"meta/(info|tasks|episodes[./])", name)
        )
        names = ("task", "__index_level_0__")
        self.tasks = {
            row.get("task_index"): next(filter(None, map(row.get, names)), "") for row in self._table("tasks")
        }

    def episodes(self, cameras: tuple[str, ...], wanted: range) -> Iterator[Episode]:
        rows = list(self._table("episodes"))
        try:
            for row in (row for row in rows if row["episode_index"] in wanted):
                videos = {name: self._video(row, name, len(rows)) for name in cameras if self.kinds[name] == "video"}
                yield Episode(row["episode_index"], row["length"], self._file("data_path", row, "data"), videos)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"The metadata in {self.root} lacks or has a wrong {error}.") from error

    def _video(self, row: dict[str, Any], camera: str, episodes: int) -> tuple[Entry, float]:
        key, is_alone = f"videos/{camera}/from_timestamp", self.version.startswith("v2") or episodes == 1
        return self._file("video_path", row, f"videos/{camera}", camera), float(
            row.get(key, 0) if is_alone else row[key]
        )

    def _file(self, template: str, row: dict[str, Any], kind: str, camera: str = "") -> Entry:
        number, is_old = row["episode_index"], self.version.startswith("v2")
        chunk = number // self._info.get("chunks_size", 1000) if is_old else row.get(f"{kind}/chunk_index", 0)
        values = dict.fromkeys(("episode_chunk", "chunk_index"), chunk) | {"episode_index": number, "video_key": camera}
        values |= dict.fromkeys(("episode_file", "file_index"), row.get(f"{kind}/file_index", 0))
        name = _FIELD.sub(lambda field: str(values[field[1]]).zfill(int(field[2] or 0)), self._info[template])
        if name not in self._files:
            advice = "Copy it there, or leave it out with robot.episodes" + " or robot.cameras" * bool(camera)
            raise InputError(f"{self.root / name}, of episode {number}, does not exist. {advice}.")
        return self._files[name]

    def _table(self, name: str) -> Iterator[dict[str, Any]]:
        files = [file for file in sorted(self._files) if re.fullmatch(rf"meta/{name}(/.*)?\.(jsonl|parquet)", file)]
        if not files:
            raise InputError(f"{self.root}/meta lists no {name}.")
        for file in files:
            for number, row in every_row(TABLES["." + file.rpartition(".")[2]](self.root / file)):
                if isinstance(row, RowError):
                    raise InputError(f"{self.root / file}, row {number}: {row}")
                yield row
