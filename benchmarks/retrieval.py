"""Retrieval's memory by batch size, and its quality beside the peer's: python -m benchmarks.retrieval."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.measure import measure
from stillhouse.evaluation.metrics import bootstrap_interval
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.recipe import load_recipe

RECIPE = Path(__file__).parents[1] / "jobs/recipes/retrieval.yaml"


def ours(job: str, folder: Path, options: argparse.Namespace, *settings: str) -> float:
    """Returns the peak memory."""
    files = (("train", "train"), ("eval", "test"))
    shared = [f"data.{key}.0.path={options.data.resolve()}/{name}.parquet" for key, name in files]
    shared += [f"store={folder}/store", f"model.path={options.model}", f"model.processor={_processor(options)}"]
    overrides = (part for setting in (*shared, *settings) for part in ("--set", setting))
    return measure("stillhouse_jobs", job, RECIPE, *overrides).gigabytes


def memory(folder: Path, options: argparse.Namespace) -> None:
    peaks = []
    for size in (64, 1024):
        settings = f"name=batch{size}", f"train={{steps: 1, batch_size: {size}}}", f"cache.path={folder}/cache{size}"
        peaks.append(ours("train", folder, options, *settings))
    print(f"Peak memory at batch 64 and 1,024: {peaks[0]:.2f} and {peaks[1]:.2f} GB ({peaks[1] / peaks[0] - 1:+.1%}).")


def quality(folder: Path, options: argparse.Namespace) -> None:
    rows = pq.read_table(options.data / "train.parquet").to_pylist()[: options.rows]
    settings = [f"data.train.0.path={workloads.write(rows, folder / 'train.parquet')}", "name=quality"]
    ours(
        "run",
        folder,
        options,
        *settings,
        f"train={{epochs: {options.epochs}, batch_size: {options.batch}, warmup_steps: 0}}",
    )
    report = json.loads((folder / "store/runs/quality/report.json").read_text())
    for role, metrics in report["metrics"].items():
        _show(role, round(metrics["precision_at_1"] * report["rows"]), report["rows"])
    ordered = workloads.write(workloads.in_training_order(rows), folder / "rows")
    given = [f"--epochs={options.epochs}", f"--batch={options.batch}", f"--test={options.data}/test.parquet"]
    given += [f"--processor={_processor(options)}"]
    measure(
        "benchmarks.peers.contrastive",
        options.model,
        ordered,
        folder,
        *given,
        BENCH_DTYPE=native_precision(pick_device()),
    )
    _show("sentence-transformers", sum(json.loads((folder / "result.json").read_text())["correct"]), report["rows"])


def _processor(options: argparse.Namespace) -> str:
    return json.dumps(workloads.one_tile(options.side) if options.side else {"do_image_splitting": False})


def _show(name: str, right: int, rows: int) -> None:
    low, high = bootstrap_interval(right, rows)
    print(f"Precision@1, {name}: {right / rows:.1%} ({low:.1%} to {high:.1%}).", flush=True)


def main() -> None:
    cases, recipe = {"memory": memory, "quality": quality}, load_recipe(RECIPE, ())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    twemoji = Path(os.environ.get("STILLHOUSE_SHARED", "../shared"), "data/twemoji")
    parser.add_argument("--data", type=Path, default=twemoji, help="With train.parquet and test.parquet.")
    parser.add_argument("--model", default=recipe.model.path)
    parser.add_argument("--side", type=int, help="Of a picture as SmolVLM sees it, in place of 512 pixels.")
    parser.add_argument("--rows", type=int, help="To train on.")
    parser.add_argument("--epochs", type=int, default=recipe.train.epochs)
    parser.add_argument("--batch", type=int, default=recipe.train.batch_size)
    options = parser.parse_args()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[case](Path(folder), options)


if __name__ == "__main__":
    main()
