"""Episodes as a LeRobot data set."""

import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 10
_PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def write_lerobot(root: Path, episodes: list[dict[str, Any]], version: str, task: str = "reach") -> Path:
    """An episode's columns are arrays of numbers, lists of encoded pictures, or lists of PIL images for a video."""
    kinds = {name: _kind(column) for name, column in episodes[0].items()}
    videos, is_old = [name for name in kinds if kinds[name] == "video"], version == "v2.1"
    data_path, video_path = _PATHS[version]
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "data_path": data_path, "video_path": video_path}
    _place(root, "meta/info.json").write_text(
        json.dumps(info | {"features": {n: {"dtype": k} for n, k in kinds.items()}})
    )
    listed, per_file = [], 1 if is_old else max(2, len(episodes) // 2)
    for file, first in enumerate(range(0, len(episodes), per_file)):
        own, start = list(enumerate(episodes))[first : first + per_file], 0
        names = {"episode_chunk": first // 2, "episode_index": first, "chunk_index": 0, "file_index": file}
        tables = [_table(number, episode, kinds) for number, episode in own]
        with pq.ParquetWriter(_place(root, data_path.format(**names)), tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        for name in videos:
            _film(_place(root, video_path.format(**names, video_key=name)), [f for _, each in own for f in each[name]])
        for (number, _), table in zip(own, tables, strict=True):
            where = {f"{kind}/file_index": file for kind in ("data", *(f"videos/{name}" for name in videos))}
            where |= {f"videos/{name}/from_timestamp": start / FPS for name in videos}
            listed.append({"episode_index": number, "length": len(table)} | ({} if is_old else where))
            start += len(table)
    if is_old:
        _place(root, "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
        _place(root, "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}))
    else:
        pq.write_table(pa.Table.from_pylist(listed), _place(root, "meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(pa.table({"task_index": [0], "__index_level_0__": [task]}), _place(root, "meta/tasks.parquet"))
    return root


def _kind(column: Any) -> str:
    return "float32" if isinstance(column, np.ndarray) else "image" if isinstance(column[0], bytes) else "video"


def _place(root: Path, name: str) -> Path:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def _table(number: int, episode: dict[str, Any], kinds: dict[str, str]) -> Any:
    frames = np.arange(len(next(iter(episode.values()))))
    columns = {"episode_index": frames * 0 + number, "frame_index": frames, "task_index": frames * 0}
    columns["timestamp"] = frames * 1.3 / FPS  # As a recorder's clock drifts.
    columns |= {name: episode[name].tolist() for name in kinds if kinds[name] == "float32"}
    return pa.table(columns | {n: [{"bytes": each} for each in episode[n]] for n in kinds if kinds[n] == "image"})


def _film(file: Path, images: list[Any]) -> None:
    with av.open(str(file), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"crf": "10", "g": "12"})
        encoder = stream.codec_context
        (encoder.width, encoder.height), encoder.pix_fmt = images[0].size, "yuv420p"
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
