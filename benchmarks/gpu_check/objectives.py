"""Every objective's jobs on the device, on a few rows."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import soundfile
from PIL import Image

from benchmarks import random_model, reaching
from benchmarks.gpu_check.common import TOLERANCE, open_run, verdict
from benchmarks.recording import write_lerobot
from stillhouse_jobs.pipeline import run_all

_POLICY = {"kind": "action", "horizon": 4, "discrete": {"window": 2, "quantisers": 2, "codes": 4}}
CASES: dict[str, tuple[dict[str, Any], str]] = {
    "sft-with-ears": ({"kind": "sft"}, "clips.jsonl"),
    "distill": ({"kind": "distill"}, "rows.jsonl"),
    "on_policy": ({"kind": "on_policy", "max_new_tokens": 16, "ce_weight": 1}, "rows.jsonl"),
    "contrastive": ({"kind": "contrastive", "temperature": 0.2, "target_chunk": 3, "mine": {}}, "pairs.jsonl"),
    **{decoder: (_POLICY | {"decoder": decoder}, "robot") for decoder in reaching.DECODERS},
}
"""The objective and the data of each."""


def write_inputs(scratch: Path) -> None:
    numbers = np.random.RandomState(0)
    for number in range(8):
        Image.fromarray(numbers.randint(0, 256, (3, 4, 3), dtype=np.uint8)).save(scratch / f"{number}.png")
        soundfile.write(scratch / f"{number}.wav", numbers.uniform(-1, 1, (4000, 2)), 16000)
    answered = {"question": "what colour?", "answer": "the square is red"}
    files = {
        "rows": [answered | {"image": f"{n}.png", "teacher_images": f"{7 - n}.png"} for n in range(8)],
        "clips": [answered | {"audio": f"{n}.wav"} for n in range(8)],
        "pairs": [{"query": f"square {n}", "target": f"{n}.png"} for n in range(8)],
    }
    for name, rows in files.items():
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_lerobot(scratch / "robot", reaching.episodes(4, 0), "v3.0")
    random_model.save_whisper(scratch / "whisper")


def check_objective(scratch: Path, folder: Path, case: str) -> bool:
    """Two steps in float32 must equal the CPU's. Then the whole run, in the device's own precision, must learn."""
    objective, rows = CASES[case]
    student: dict[str, Any] = {"lora": {}}
    if rows == "clips.jsonl":
        student["audio"] = {"encoder": str(scratch / "whisper"), "channels": "stereo"}

    def losses(store: str, dtype: str, steps: int, **data: str) -> np.ndarray:
        sections = {"data": {"train": str(scratch / rows), **data}, "evaluate": {"max_new_tokens": 8}}
        sections |= {"objective": objective, "train": {"steps": steps, "lr": 1e-3, "eps": 1e-4}}
        with redirect_stdout(io.StringIO()):  # Each would print its report.
            run_all(run := open_run(scratch / case / store, folder, student=student | {"dtype": dtype}, **sections))
        lines = (scratch / case / store / f"runs/{run.recipe.name}/metrics.jsonl").read_text().splitlines()
        return np.array([json.loads(line)["loss"] for line in lines])

    with patch("torch.cuda.is_available", return_value=False):
        expected = losses("cpu", "float32", 2)
    error = np.abs(losses("device", "float32", 2) / expected - 1).max()
    curve = losses("whole", "auto", 10, eval=str(scratch / rows))
    passed = error < TOLERANCE["float32"] and curve[-3:].mean() < curve[:3].mean()
    return verdict(f"{case}: error of the loss {error:.1e}; it goes from {curve[0]:.3f} to {curve[-1]:.3f}", passed)
