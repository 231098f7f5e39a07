"""Each decoder on a reaching task whose goal shows only in the picture: python -m benchmarks.reaching FOLDER.

The model is tiny and random. Runs continue where they stopped, so it can be repeated.
"""

import argparse
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image, ImageDraw

from benchmarks.measure import measure
from benchmarks.random_model import save_random_model
from benchmarks.recording import write_lerobot

DECODERS = ("flow", "autoregressive", "diffusion")
_STEPS, _SIDE = 4, 32


def episodes(count: int, seed: int, blank: bool = False) -> list[dict[str, Any]]:
    """A hand starts near the middle, and each step closes a twentieth of its way to a dot."""
    numbers, made = np.random.RandomState(seed), []
    for _ in range(count):
        start, goal = numbers.uniform(-0.2, 0.2, 2), numbers.uniform(-0.8, 0.8, 2)
        states = goal + (start - goal) * 0.95 ** np.arange(_STEPS)[:, None]
        picture = Image.new("RGB", (4 * _SIDE,) * 2)
        if not blank:
            ImageDraw.Draw(picture).circle(((goal + 1) * 2 * _SIDE).tolist(), _SIDE * 0.6, "white")
        picture.reduce(4).save(view := io.BytesIO(), "PNG")
        made.append({"observation.state": states, "action": (goal - states) / 20, "front": [view.getvalue()] * _STEPS})
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--decoders", nargs="+", choices=DECODERS, default=DECODERS)
    parser.add_argument("--steps", type=int, default=800)
    options = parser.parse_args()
    folder = options.folder.resolve()
    recipe = {
        "name": "reaching",
        "store": "store",
        "model": {"path": "./model", "lora": False, "freeze": ["vision"], "dtype": "float32"},
        "data": {"train": "train", "eval": [{"path": name, "robot": {"name": "train"}} for name in ("seen", "blank")]},
        "objective": {
            "kind": "action",
            "horizon": _STEPS,
            "discrete": {"window": _STEPS, "quantisers": 2, "codes": 32},
        },
        "train": {"steps": options.steps, "batch_size": 32, "lr": 3e-3},
    }
    if not (folder / "recipe.yaml").exists():
        save_random_model(folder / "model")
        for name, made in {"train": episodes(600, 0), "seen": episodes(40, 1), "blank": episodes(40, 1, True)}.items():
            write_lerobot(folder / name, made, "v3.0")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    print("| Decoder | L1 | With blank pictures | Mean action | Previous action |\n|---|---|---|---|---|")
    for decoder in options.decoders:
        settings = "--set", f"name={decoder}", "--set", f"objective.decoder={decoder}"
        measure("stillhouse_jobs", "run", folder / "recipe.yaml", *settings)
        sources = json.loads((folder / f"store/runs/{decoder}/report.json").read_text())["sources"]
        cells = [("seen", "trained"), ("blank", "trained"), ("seen", "mean_action"), ("seen", "previous_action")]
        print(f"| {decoder} |", *(f"{sources[name][role]['action_l1']:.4f} |" for name, role in cells), flush=True)


if __name__ == "__main__":
    main()
