"""`make bench`: whole commands, ours and a peer's, one after the other. docs/benchmarks.md has the method."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from benchmarks import workloads
from benchmarks.bench import HEADING, Bench, Line, Targets, read_lines, timed, trained_parameters
from benchmarks.measure import measure
from stillhouse.recipe import load_recipe
from stillhouse.runs.run import Run

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DISTILLKIT_BYTES = 114
"""A token, in that tool's smallest format. It is quoted, not run."""


class Suite(Bench):
    """With the public data that the cases use."""

    def __init__(self, scratch: Path, options: argparse.Namespace) -> None:
        super().__init__(scratch, options.model)
        self.pairs, self.speech, self.robot = options.pairs, options.speech, options.robot.resolve()
        charts = workloads.charts(options.data)
        # Charts with one or two questions, so that the cache saves about a third of the encoding.
        self.rows = [row for chart in charts if len(chart) <= 2 for row in chart][: options.rows]
        self.distinct = [chart[0] for chart in charts][: options.rows]


def one_epoch(bench: Suite) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.rows, "epochs=1", cache=(cache := bench.folder()))
    yield timed("Fine-tune, 1 epoch", peer, ours, (2.2, 3), agreement)
    memory = (f"{cost.gigabytes:.2f} GB" for cost in (peer, ours))
    yield Line("Peak memory of that", *memory, peer.gigabytes / ours.gigabytes, (1, 1.5))
    warm = bench.ours("train", bench.file(bench.rows), store=bench.folder(), cache=cache)
    yield timed("Fine-tune, 1 epoch, warm cache", peer, warm, ())


def three_epochs(bench: Suite) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.rows, "epochs=3")
    yield timed("Fine-tune, 3 epochs", peer, ours, (4, 6), agreement)


def no_repeats(bench: Suite) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.distinct, "epochs=1")
    yield timed("Fine-tune, 1 epoch, no picture repeats", peer, ours, (), agreement)


def encoder(bench: Suite) -> Iterator[Line]:
    peer, ours, agreement = bench.fine_tune(bench.rows, "epochs=1", encoder=True)
    yield timed("Fine-tune, encoder trainable", peer, ours, (1.2, 1.7), agreement)


def collect(bench: Suite) -> Iterator[Line]:
    rows = bench.file(workloads.with_crops_and_long_answers(bench.rows, bench.model))
    output, store = bench.folder(), bench.folder()
    peer = measure("benchmarks.peers.collect", bench.model, rows, output)
    ours = bench.ours("collect", rows, "objective.kind=distill", store=store)
    shards = list(store.glob("traces/*/*.parquet"))
    weights = np.concatenate([row for shard in shards for row in pq.read_table(shard)["weights"].to_pylist()])
    theirs = load_file(output / "traces.safetensors")["weights"].astype(float)
    if len(weights) != len(theirs):
        sys.exit(f"The two sides scored {len(theirs)} and {len(weights)} tokens.")
    yield timed("Collect", peer, ours, (2.2, 3), f"mean sensitivity {theirs.mean():.4f} and {weights.mean():.4f}")
    size = sum(shard.stat().st_size for shard in shards) / len(weights)
    sizes = f"{DISTILLKIT_BYTES} bytes (quoted)", f"{size:.1f} bytes"
    yield Line("Trace size, a token", *sizes, DISTILLKIT_BYTES / size, (DISTILLKIT_BYTES / 110, DISTILLKIT_BYTES / 100))


def evaluate(bench: Suite) -> Iterator[Line]:
    rows, few, output, store = bench.file(bench.rows), bench.file(bench.rows[:8]), bench.folder(), bench.folder()
    bench.ours("train", few, store=store)
    peer = measure("benchmarks.peers.evaluate", bench.model, store / "runs/bench/model", rows, output)
    ours = bench.ours("evaluate", few, f"data.eval={rows}", store=store)
    predictions = read_lines(store / "runs/bench/predictions.jsonl")
    same = [
        theirs.split()[:1] == line[role]["output"].split()[:1]
        for role, outputs in json.loads((output / "outputs.json").read_text()).items()
        for theirs, line in zip(outputs, predictions, strict=True)
    ]
    yield timed("Evaluate, base and trained", peer, ours, (1.5, 2.5), f"same first word in {np.mean(same):.0%}")


def _on_policy(bench: Suite, rows: workloads.Rows, tokens: int, targets: Targets) -> Line:
    output, store = bench.folder(), bench.folder()
    ordered = bench.file(workloads.in_training_order(rows))
    peer = measure("benchmarks.peers.on_policy", bench.model, ordered, output, str(tokens))
    length = f"min_new_tokens: {tokens}, max_new_tokens: {tokens}"
    objective = f"objective={{kind: on_policy, teacher: fixed, top_k: 0, clip: 0, {length}}}"
    ours = bench.ours("train", bench.file(rows), objective, store=store)
    theirs, lines = json.loads((output / "result.json").read_text()), read_lines(store / "runs/bench/metrics.jsonl")
    work = [line["completion_tokens"] for line in lines], trained_parameters(store)
    if work != (theirs["lengths"], theirs["parameters"]):
        sys.exit(f"The two sides do not do the same work: {theirs} and {work}.")
    agreement = f"first loss {theirs['losses'][0]:.4f} and {lines[0]['loss']:.4f}"
    return timed(f"On-policy, {tokens} new tokens, {len(rows)} rows", peer, ours, targets, agreement)


def on_policy(bench: Suite) -> Iterator[Line]:
    yield _on_policy(bench, bench.rows, 32, (3.5, 5))


def on_policy_long(bench: Suite) -> Iterator[Line]:
    yield _on_policy(bench, bench.rows[: len(bench.rows) // 4], 256, ())


def _contrastive(bench: Suite, epochs: int, targets: Targets) -> Line:
    rows, output, store = pq.read_table(bench.pairs).to_pylist()[: len(bench.rows)], bench.folder(), bench.folder()
    ordered = bench.file(workloads.in_training_order(rows))
    peer = measure("benchmarks.peers.contrastive", bench.model, ordered, output, f"--epochs={epochs}")
    source = f"data.train={{path: {bench.file(rows)}, columns: {{query: caption, target: image}}}}"
    ours = bench.ours("train", ordered, source, "objective.kind=contrastive", f"train.epochs={epochs}", store=store)
    return timed(
        f"Contrastive, {epochs} epoch{'s' * (epochs > 1)}", peer, ours, targets, bench.agreement(output, store)
    )


def contrastive(bench: Suite) -> Iterator[Line]:
    yield _contrastive(bench, 1, (2, 3))


def contrastive_three_epochs(bench: Suite) -> Iterator[Line]:
    yield _contrastive(bench, 3, (4, 6))


def hearing(bench: Suite) -> Iterator[Line]:
    rows, output, store = pq.read_table(bench.speech).to_pylist(), bench.folder(), bench.folder()
    rows, encoder, question = rows[: 2 * len(bench.rows)], "openai/whisper-tiny", "Which digit?"
    ordered = bench.file(workloads.in_training_order(rows))
    peer = measure("benchmarks.peers.hearing", bench.model, encoder, ordered, output, question)
    settings = [f"data.train={{path: {bench.file(rows)}, columns: {{answer: text}}, prompt: '{question}'}}"]
    settings += [f"model.audio.encoder={encoder}", "model.freeze=[vision, audio, projector, language]", "model.lora="]
    ours = bench.ours("train", ordered, *settings, "train.epochs=3", "train.lr=0.001", store=store)
    yield timed(f"Audio, 3 epochs, {len(rows)} clips", peer, ours, (2,), bench.agreement(output, store))


def policy(bench: Suite) -> Iterator[Line]:
    output, store = bench.folder(), bench.folder()
    source = f"data.train={{path: {bench.robot}, robot: {{episodes: [0, 2], stride: {412 // len(bench.rows)}}}}}"
    settings = [source, "objective={kind: action, horizon: 16, noise_draws: 1}", "train.epochs=3"]
    ours = bench.ours("run", bench.robot, *settings, store=store)
    peer = measure("benchmarks.peers.policy", recipe := store / "runs/bench/recipe.yaml", output)
    samples = 3 * len(Run(load_recipe(recipe)).train_data)
    rates = f"{samples / peer.seconds:.2f} and {samples / ours.seconds:.2f} samples a second"
    yield timed(
        f"Policy, 3 epochs of {samples // 3} frames", peer, ours, (2,), f"{rates}, {bench.agreement(output, store)}"
    )
    measure("benchmarks.peers.policy", recipe, output, "--latency")
    measure("benchmarks.latency", recipe, store / "result.json")
    seconds = [json.loads((side / "result.json").read_text())["seconds"] for side in (output, store)]
    yield Line("One chunk of actions", *(f"{each:.3f} s" for each in seconds), seconds[0] / seconds[1], ())


CASES: dict[str, Callable[[Suite], Iterator[Line]]] = {
    case.__name__: case
    for case in (
        *(one_epoch, three_epochs, no_repeats, encoder, collect, evaluate),
        *(on_policy, on_policy_long, contrastive, contrastive_three_epochs, hearing, policy),
    )
}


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
        bench = Suite(Path(scratch), options)
        pictures = len({row["image"]["bytes"] for row in bench.rows})
        print(
            f"{options.model} in {bench.dtype}, {len(bench.rows)} rows on {pictures} pictures, {os.cpu_count()} cores.",
            flush=True,
        )
        print(f"Before timing, one step on each side: {bench.fine_tune(bench.rows, 'steps=1')[2]}.\n")
        print(HEADING, flush=True)
        for case in options.cases:
            for line in CASES[case](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
