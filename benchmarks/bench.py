"""Runs our commands and a peer's on the same work, and sets their costs side by side."""

import json
import math
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks import workloads
from benchmarks.measure import Cost, measure
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.models.weights import read_shapes
from stillhouse.store import LocalPath

HEADING = "| Work | Peer | Stillhouse | Ratio | Targets | Peer and ours |\n|---|---|---|---|---|---|"
Targets = tuple[float, ...]
"""The least ratio that is acceptable, and then the one aimed at."""


@dataclass(frozen=True)
class Line:
    work: str
    peer: str
    ours: str
    ratio: float
    targets: Targets
    agreement: str = ""

    def __str__(self) -> str:
        verdict = ", ".join(f"{target:.3g}x {'met' if self.ratio >= target else 'MISSED'}" for target in self.targets)
        return f"| {self.work} | {self.peer} | {self.ours} | {self.ratio:.2f}x | {verdict} | {self.agreement} |"


def timed(work: str, peer: Cost, ours: Cost, targets: Targets, agreement: str = "") -> Line:
    return Line(work, str(peer), str(ours), peer.seconds / ours.seconds, targets, agreement)


class Bench:
    def __init__(self, scratch: Path, model: str, batch: int = 8) -> None:
        self.scratch, self.model, self.batch = scratch, model, batch
        self.processor: dict[str, Any] = {"do_image_splitting": False}
        # Without instructions for it, one step in bfloat16 takes minutes.
        self.dtype = os.environ["BENCH_DTYPE"] = native_precision(pick_device())

    def folder(self) -> Path:
        (folder := self.scratch / uuid.uuid4().hex).mkdir()
        return folder

    def file(self, rows: workloads.Rows) -> Path:
        return workloads.write(rows, self.folder() / "rows.parquet")

    def ours(self, job: str, rows: Path, *settings: str, store: Path, cache: Path | None = None) -> Cost:
        recipe = {
            "name": "bench",
            "store": str(store),
            "model": {"path": self.model, "processor": self.processor, "dtype": self.dtype, "lora": {}},
            "data": {"train": str(rows)},
            "objective": {"kind": "sft"},
            "train": {"batch_size": self.batch, "lr": 2e-4, "warmup_steps": 0},
            "evaluate": {"min_new_tokens": 32, "max_new_tokens": 32},
        }
        (file := self.folder() / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        overrides = (part for setting in settings for part in ("--set", setting))
        return measure("stillhouse_jobs", job, file, *overrides, STILLHOUSE_CACHE=str(cache or self.folder()))

    def peer(self, rows: workloads.Rows, *options: str) -> tuple[Cost, Path]:
        """Fine-tuning with TRL, and the folder of its results."""
        output, ordered = self.folder(), self.file(workloads.in_training_order(rows))
        arguments = self.model, ordered, output, f"--batch={self.batch}", *options
        return measure("benchmarks.peers.fine_tune", *arguments), output

    def fine_tune(
        self, rows: workloads.Rows, length: str, encoder: bool = False, cache: Path | None = None
    ) -> tuple[Cost, Cost, str]:
        """`length` is epochs=N or steps=N."""
        peer, output = self.peer(rows, f"--{length}", *["--encoder"] * encoder)
        store, freeze = self.folder(), ["model.freeze=[projector]"] * encoder
        ours = self.ours("train", self.file(rows), f"train.{length}", *freeze, store=store, cache=cache)
        return peer, ours, self.agreement(output, store)

    def agreement(self, output: Path, store: Path) -> str:
        """Stops the benchmark unless both sides did the same work."""
        theirs = json.loads((output / "result.json").read_text())
        losses = [line["loss"] for line in read_lines(store / "runs/bench/metrics.jsonl")]
        agreement = f"first loss {theirs['losses'][0]:.3f} and {losses[0]:.3f}"
        same_size = (len(losses), trained_parameters(store)) == (len(theirs["losses"]), theirs["parameters"])
        if not same_size or not math.isclose(losses[0], theirs["losses"][0], rel_tol=0.03):
            sys.exit(f"The two sides do not do the same work: {agreement}; same steps and parameters: {same_size}.")
        return f"{agreement}, mean {np.mean(theirs['losses']):.3f} and {np.mean(losses):.3f}"


def trained_parameters(store: Path) -> int:
    [state] = sorted(store.glob("runs/bench/checkpoints/step-*"))[-1].glob("*/state.safetensors")
    shapes = read_shapes(LocalPath(state), state.stat().st_size)
    return sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("weights/"))


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]
