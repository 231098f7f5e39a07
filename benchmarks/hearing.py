"""Spoken digits, and turning towards them with two ears and with one: python -m benchmarks.hearing FOLDER.

Runs continue where they stopped, so it can be repeated.
"""

import argparse
import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import soundfile
from PIL import Image

from benchmarks import workloads
from benchmarks.measure import measure

RECIPE = Path(__file__).parents[1] / "jobs/recipes/spoken-digits.yaml"
_TURNING_ROWS = 160


def placed(rows: workloads.Rows, seed: int) -> workloads.Rows:
    """Episodes of one step. The far ear hears each clip 2 to 10 dB softer and 0.25 to 0.625 ms later."""
    numbers, episodes = np.random.RandomState(seed), []
    Image.new("RGB", (64, 36), "grey").save(view := io.BytesIO(), "PNG")
    for row, side in zip(rows, numbers.permutation(np.resize([-1, 1], len(rows))), strict=True):
        wave, rate = soundfile.read(io.BytesIO(row["audio"]["bytes"]))
        delay, gain = round(numbers.uniform(2.5e-4, 6.25e-4) * rate), 10 ** (-numbers.uniform(2, 10) / 20)
        near, far = np.pad(wave, (0, delay)), gain * np.pad(wave, (delay, 0))
        soundfile.write(audio := io.BytesIO(), np.stack([far, near][::side], 1), rate, format="WAV")
        episode = {"id": f"{row['id']}:0", "instruction": "Face the voice.", "pose": [0, 0], "audio": audio.getvalue()}
        episodes.append(episode | {"observations": [view.getvalue()], "answers": [f"rotate({90 * side},0)"]})
    return episodes


def run(folder: Path, name: str, *settings: str) -> None:
    overrides = (part for each in (f"name={name}", f"store={folder}/store", *settings) for part in ("--set", each))
    measure("stillhouse_jobs", "run", RECIPE, *overrides)
    print(name, json.loads((folder / f"store/runs/{name}/report.json").read_text())["metrics"]["trained"], flush=True)


def main() -> None:
    cases, shared = ("digits", "stereo", "mono"), Path(os.environ.get("STILLHOUSE_SHARED", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--data", type=Path, default=shared / "data/fsdd", help="With train.parquet and test.parquet.")
    options = parser.parse_args()
    (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
    files = {"train": options.data.resolve() / "train.parquet", "eval": options.data.resolve() / "test.parquet"}
    if "digits" in options.cases:
        run(folder, "digits", *(f"data.{key}.0.path={file}" for key, file in files.items()))
    # The view is blank, so one token will do for it.
    turning = [f"model.processor={json.dumps(workloads.one_tile(64))}", "model.audio.channels=stereo", "model.lora={}"]
    turning += ["model.freeze=[vision, audio, projector]", "train={epochs: 3, batch_size: 8, lr: 1.0e-3}"]
    for seed, (key, file) in enumerate(files.items()):
        rows = workloads.write(placed(pq.read_table(file).to_pylist()[:_TURNING_ROWS], seed), folder / f"{key}.parquet")
        turning.append(f"data.{key}={{path: {rows}, system: Turn.}}")
    for track in (case for case in options.cases if case != "digits"):
        run(folder, track, *turning, f"data.track=vision_{track}", "evaluate.max_new_tokens=12")


if __name__ == "__main__":
    main()
