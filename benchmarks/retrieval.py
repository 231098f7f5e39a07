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


def ours(job: str, folder: Path, data: Path, *settings: str) -> float:
    """Returns the peak memory."""
    paths = [f"data.{key}.0.path={data}/{name}.parquet" for key, name in (("train", "train"), ("eval", "test"))]
    overrides = (part for setting in (f"store={folder}/store", *paths, *settings) for part in ("--set", setting))
    return measure("stillhouse_jobs", job, RECIPE, *overrides).gigabytes


def memory(folder: Path, data: Path, model: str) -> None:
    peaks = [
        ours(
            "train",
            folder,
            data,
            *(f"model.path={model}", f"name=batch{size}", f"train={{steps: 1, batch_size: {size}}}"),
            f"cache.path={folder}/cache{size}",
        )
        for size in (64, 1024)
    ]
    print(f"Peak memory at batch 64 and 1,024: {peaks[0]:.2f} and {peaks[1]:.2f} GB ({peaks[1] / peaks[0] - 1:+.1%}).")


def quality(folder: Path, data: Path, model: str) -> None:
    ours("run", folder, data, f"model.path={model}")
    recipe = load_recipe(RECIPE, ())
    report = json.loads((folder / f"store/runs/{recipe.name}/report.json").read_text())
    right = {role: round(each["precision_at_1"] * each["rows"]) for role, each in report["metrics"].items()}
    rows = workloads.write(
        workloads.in_training_order(pq.read_table(data / "train.parquet").to_pylist()), folder / "rows"
    )
    options = f"--epochs={recipe.train.epochs}", f"--batch={recipe.train.batch_size}", f"--test={data}/test.parquet"
    measure("benchmarks.peers.contrastive", model, rows, folder, *options, BENCH_DTYPE=native_precision(pick_device()))
    right["sentence-transformers"] = sum(json.loads((folder / "result.json").read_text())["correct"])
    for name, count in right.items():
        low, high = bootstrap_interval(count, report["rows"])
        print(f"Precision@1, {name}: {count / report['rows']:.1%} ({low:.1%} to {high:.1%}).")


def main() -> None:
    cases = {"memory": memory, "quality": quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    shared = Path(os.environ.get("STILLHOUSE_SHARED", "../shared"))
    parser.add_argument(
        "--data", type=Path, default=shared / "data/twemoji", help="With train.parquet and test.parquet."
    )
    parser.add_argument("--model", default=load_recipe(RECIPE, ()).model.path)
    options = parser.parse_args()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[case](Path(folder), options.data.resolve(), options.model)


if __name__ == "__main__":
    main()
