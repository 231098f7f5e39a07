"""`make bench`: whole commands, ours and a peer's, one after the other. docs/benchmarks.md has the method."""

import argparse
import json
import math
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import yaml
from safetensors.numpy import load_file

from benchmarks import workloads
from benchmarks.measure import Cost, measure
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.models.weights import read_shapes
from stillhouse.recipe import load_recipe
from stillhouse.runs.run import Run
from stillhouse.store import LocalPath

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DISTILLKIT_BYTES = 114
"""A token, in that tool's smallest format. It is quoted, not run."""


@dataclass(frozen=True)
class Line:
    work: str
    peer: str
    ours: str
    ratio: float
    target: float | None
    agreement: str = ""

    def __str__(self) -> str:
        verdict = f"{self.target:.3g}x, {'met' if self.ratio >= self.target else 'MISSED'}" if self.target else ""
        return f"| {self.work} | {self.peer} | {self.ours} | {self.ratio:.2f}x | {verdict} | {self.agreement} |"


def timed(work: str, peer: Cost, ours: Cost, target: float | None, agreement: str = "") -> Line:
    cells = (f"{cost.seconds:.1f} s, {cost.gigabytes:.2f} GB" for cost in (peer, ours))
    return Line(work, *cells, peer.seconds / ours.seconds, target, agreement)


class Bench:
    def __init__(
        self, scratch: Path, data: Path, pairs: Path, speech: Path, robot: Path, model: str, count: int
    ) -> None:
        self.scratch, self.model, self.pairs, self.speech = scratch, model, pairs, speech
        self.robot = robot.resolve()
        # Without instructions for it, one step in bfloat16 takes minutes.
        self.dtype = os.environ["BENCH_DTYPE"] = native_precision(pick_device())
        charts = workloads.charts(data)
        # Charts with one or two questions, so that the cache saves about a third of the encoding.
        self.rows = [row for chart in charts if len(chart) <= 2 for row in chart][:count]
        self.distinct = [chart[0] for chart in charts][:count]

    def folder(self) -> Path:
        (folder := self.scratch / uuid.uuid4().hex).mkdir()
        return folder

    def file(self, rows: workloads.Rows) -> Path:
        return workloads.write(rows, self.folder() / "rows.parquet")

    def ours(self, job: str, rows: Path, *settings: str, store: Path, cache: Path | None = None) -> Cost:
        recipe = {
            "name": "bench",
            "store": str(store),
            "model": {"path": self.model, "processor": {"do_image_splitting": False}, "dtype": self.dtype, "lora": {}},
            "data": {"train": str(rows)},
            "objective": {"kind": "sft"},
            "train": {"batch_size": 8, "lr": 2e-4, "warmup_steps": 0},
            "evaluate": {"min_new_tokens": 32, "max_new_tokens": 32},
        }
        (file := self.folder() / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        overrides = (part for setting in settings for part in ("--set", setting))
        return measure("stillhouse_jobs", job, file, *overrides, STILLHOUSE_CACHE=str(cache or self.folder()))

    def fine_tune(
        self, rows: workloads.Rows, length: str, encoder: bool = False, cache: Path | None = None
    ) -> tuple[Cost, Cost, str]:
        """`length` is epochs=N or steps=N."""
        output, store = self.folder(), self.folder()
        ordered = self.file(workloads.in_training_order(rows))
        peer = measure(
            "benchmarks.peers.fine_tune", self.model, ordered, output, f"--{length}", *["--encoder"] * encoder
        )
        freeze = ["model.freeze=[projector]"] * encoder
        ours = self.ours("train", self.file(rows), f"train.{length}", *freeze, store=store, cache=cache)
        return peer, ours, self.agreement(output, store)

    def agreement(self, output: Path, store: Path) -> str:
        """Stops the benchmark unless both sides did the same work."""
        theirs = json.loads((output / "result.json").read_text())
        losses = [line["loss"] for line in _lines(store / "runs/bench/metrics.jsonl")]
        agreement = f"first loss {theirs['losses'][0]:.3f} and {losses[0]:.3f}"
        same_size = (len(losses), _trained_parameters(store)) == (len(theirs["losses"]), theirs["parameters"])
        if not same_size or not math.isclose(losses[0], theirs["losses"][0], rel_tol=0.03):
            sys.exit(f"The two sides do not do the same work: {agreement}; same steps and parameters: {same_size}.")
        return f"{agreement}, mean {np.mean(theirs['losses']):.3f} and {np.mean(losses):.3f}"


def one_epoch(bench: Bench) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.rows, "epochs=1", cache=(cache := bench.folder()))
    yield timed("Fine-tune, 1 epoch", peer, ours, 2.2, agreement)
    memory = (f"{cost.gigabytes:.2f} GB" for cost in (peer, ours))
    yield Line("Peak memory of that", *memory, peer.gigabytes / ours.gigabytes, 1)
    warm = bench.ours("train", bench.file(bench.rows), store=bench.folder(), cache=cache)
    yield timed("Fine-tune, 1 epoch, warm cache", peer, warm, None)


def three_epochs(bench: Bench) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.rows, "epochs=3")
    yield timed("Fine-tune, 3 epochs", peer, ours, 4, agreement)


def no_repeats(bench: Bench) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.distinct, "epochs=1")
    yield timed("Fine-tune, 1 epoch, no picture repeats", peer, ours, None, agreement)


def encoder(bench: Bench) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.rows, "epochs=1", encoder=True)
    yield timed("Fine-tune, encoder trainable", peer, ours, 1.2, agreement)


def collect(bench: Bench) -> Iterator[Line]:
    rows = bench.file(workloads.with_crops_and_long_answers(bench.rows, bench.model))
    output, store = bench.folder(), bench.folder()
    peer = measure("benchmarks.peers.collect", bench.model, rows, output)
    ours = bench.ours("collect", rows, "objective.kind=distill", store=store)
    shards = list(store.glob("traces/*/*.parquet"))
    weights = np.concatenate([row for shard in shards for row in pq.read_table(shard)["weights"].to_pylist()])
    theirs = load_file(output / "traces.safetensors")["weights"].astype(float)
    if len(weights) != len(theirs):
        sys.exit(f"The two sides scored {len(theirs)} and {len(weights)} tokens.")
    yield timed("Collect", peer, ours, 2.2, f"mean sensitivity {theirs.mean():.4f} and {weights.mean():.4f}")
    size = sum(shard.stat().st_size for shard in shards) / len(weights)
    sizes = f"{DISTILLKIT_BYTES} bytes (quoted)", f"{size:.1f} bytes"
    yield Line("Trace size, a token", *sizes, DISTILLKIT_BYTES / size, DISTILLKIT_BYTES / 110)


def evaluate(bench: Bench) -> Iterator[Line]:
    rows, few, output, store = bench.file(bench.rows), bench.file(bench.rows[:8]), bench.folder(), bench.folder()
    bench.ours("train", few, store=store)
    peer = measure("benchmarks.peers.evaluate", bench.model, store / "runs/bench/model", rows, output)
    ours = bench.ours("evaluate", few, f"data.eval={rows}", store=store)
    predictions = _lines(store / "runs/bench/predictions.jsonl")
    same = [
        theirs.split()[:1] == line[role]["output"].split()[:1]
        for role, outputs in json.loads((output / "outputs.json").read_text()).items()
        for theirs, line in zip(outputs, predictions, strict=True)
    ]
    yield timed("Evaluate, base and trained", peer, ours, 1.5, f"same first word in {np.mean(same):.0%}")


def _on_policy(bench: Bench, rows: workloads.Rows, tokens: int, target: float | None) -> Line:
    output, store = bench.folder(), bench.folder()
    ordered = bench.file(workloads.in_training_order(rows))
    peer = measure("benchmarks.peers.on_policy", bench.model, ordered, output, str(tokens))
    length = f"min_new_tokens: {tokens}, max_new_tokens: {tokens}"
    objective = f"objective={{kind: on_policy, teacher: fixed, top_k: 0, clip: 0, {length}}}"
    ours = bench.ours("train", bench.file(rows), objective, store=store)
    theirs, lines = json.loads((output / "result.json").read_text()), _lines(store / "runs/bench/metrics.jsonl")
    work = [line["completion_tokens"] for line in lines], _trained_parameters(store)
    if work != (theirs["lengths"], theirs["parameters"]):
        sys.exit(f"The two sides do not do the same work: {theirs} and {work}.")
    agreement = f"first loss {theirs['losses'][0]:.4f} and {lines[0]['loss']:.4f}"
    return timed(f"On-policy, {tokens} new tokens, {len(rows)} rows", peer, ours, target, agreement)


def on_policy(bench: Bench) -> Iterator[Line]:
    yield _on_policy(bench, bench.rows, 32, 3.5)


def on_policy_long(bench: Bench) -> Iterator[Line]:
    yield _on_policy(bench, bench.rows[: len(bench.rows) // 4], 256, None)


def _contrastive(bench: Bench, epochs: int, target: float) -> Line:
    rows, output, store = pq.read_table(bench.pairs).to_pylist()[: len(bench.rows)], bench.folder(), bench.folder()
    ordered = bench.file(workloads.in_training_order(rows))
    peer = measure("benchmarks.peers.contrastive", bench.model, ordered, output, f"--epochs={epochs}")
    source = f"data.train={{path: {bench.file(rows)}, columns: {{query: caption, target: image}}}}"
    ours = bench.ours("train", ordered, source, "objective.kind=contrastive", f"train.epochs={epochs}", store=store)
    return timed(f"Contrastive, {epochs} epoch{'s' * (epochs > 1)}", peer, ours, target, bench.agreement(output, store))


def contrastive(bench: Bench) -> Iterator[Line]:
    yield _contrastive(bench, 1, 2)


def contrastive_three_epochs(bench: Bench) -> Iterator[Line]:
    yield _contrastive(bench, 3, 4)


def hearing(bench: Bench) -> Iterator[Line]:
    rows, output, store = pq.read_table(bench.speech).to_pylist(), bench.folder(), bench.folder()
    rows, encoder, question = rows[: 2 * len(bench.rows)], "openai/whisper-tiny", "Which digit?"
    ordered = bench.file(workloads.in_training_order(rows))
    peer = measure("benchmarks.peers.hearing", bench.model, encoder, ordered, output, question)
    settings = [f"data.train={{path: {bench.file(rows)}, columns: {{answer: text}}, prompt: '{question}'}}"]
    settings += [f"model.audio.encoder={encoder}", "model.freeze=[vision, audio, projector, language]", "model.lora="]
    ours = bench.ours("train", ordered, *settings, "train.epochs=3", "train.lr=0.001", store=store)
    yield timed(f"Audio, 3 epochs, {len(rows)} clips", peer, ours, 2, bench.agreement(output, store))


def policy(bench: Bench) -> Iterator[Line]:
    output, store = bench.folder(), bench.folder()
    source = f"data.train={{path: {bench.robot}, robot: {{episodes: [0, 2], stride: {412 // len(bench.rows)}}}}}"
    settings = [source, "objective={kind: action, horizon: 16, noise_draws: 1}", "train.epochs=3"]
    ours = bench.ours("run", bench.robot, *settings, store=store)
    peer = measure("benchmarks.peers.policy", recipe := store / "runs/bench/recipe.yaml", output)
    samples = 3 * len(Run(load_recipe(recipe)).train_data)
    rates = f"{samples / peer.seconds:.2f} and {samples / ours.seconds:.2f} samples a second"
    yield timed(
        f"Policy, 3 epochs of {samples // 3} frames", peer, ours, 2, f"{rates}, {bench.agreement(output, store)}"
    )
    measure("benchmarks.peers.policy", recipe, output, "--latency")
    measure("benchmarks.latency", recipe, store / "result.json")
    seconds = [json.loads((side / "result.json").read_text())["seconds"] for side in (output, store)]
    yield Line("One chunk of actions", *(f"{each:.3f} s" for each in seconds), seconds[0] / seconds[1], None)


CASES: dict[str, Callable[[Bench], Iterator[Line]]] = {
    case.__name__: case
    for case in (
        *(one_epoch, three_epochs, no_repeats, encoder, collect, evaluate),
        *(on_policy, on_policy_long, contrastive, contrastive_three_epochs, hearing, policy),
    )
}


def _trained_parameters(store: Path) -> int:
    [state] = sorted(store.glob("runs/bench/checkpoints/step-*"))[-1].glob("*/state.safetensors")
    shapes = read_shapes(LocalPath(state), state.stat().st_size)
    return sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("weights/"))


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def main() -> None:
    shared = Path(os.environ.get("STILLHOUSE_SHARED", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--data", type=Path, default=shared / "data/chartqa/train.parquet")
    parser.add_argument("--pairs", type=Path, default=shared / "data/twemoji/train.parquet")
    parser.add_argument("--speech", type=Path, default=shared / "data/fsdd/train.parquet")
    parser.add_argument("--robot", type=Path, default=shared / "data/lerobot_v21_cr5_banana")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=96)
    options = parser.parse_args()
    if not options.data.is_file():
        sys.exit(f"{options.data} does not exist. Pass --data with a Parquet file of id, image, question and answer.")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            Path(scratch), options.data, options.pairs, options.speech, options.robot, options.model, options.rows
        )
        pictures = len({row["image"]["bytes"] for row in bench.rows})
        print(
            f"{options.model} in {bench.dtype}, {len(bench.rows)} rows on {pictures} pictures, {os.cpu_count()} cores.",
            flush=True,
        )
        print(f"Before timing, one step on each side: {bench.fine_tune(bench.rows, 'steps=1')[2]}.\n")
        print("| Work | Peer | Stillhouse | Ratio | Target | Peer and ours |\n|---|---|---|---|---|---|", flush=True)
        for case in options.cases:
            for line in CASES[case](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
