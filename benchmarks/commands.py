"""Each command as a user calls it, on a small and a large input: python -m benchmarks.commands. It needs minio."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from benchmarks import workloads
from benchmarks.compare import MODEL
from benchmarks.measure import Cost, measure
from benchmarks.servers import Minio, use_bucket


def costs(folder: Path, rows: workloads.Rows) -> Iterator[tuple[str, Cost]]:
    """They share a feature cache, which the first run fills."""
    file = str(workloads.write([row | {"teacher_text": row["answer"]} for row in rows], folder / "rows.parquet"))
    settings = {
        "name": "a",
        "store": "store",
        "model": {"path": MODEL, "processor": {"do_image_splitting": False}, "lora": {}},
        "data": {"train": file, "eval": file},
        "objective": {"kind": "sft"},
        "evaluate": {"max_new_tokens": 16},
    }
    (recipe := folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    model, bucket = folder / "store/runs/a/model", f"s3://bench/{folder.name}"

    def call(*arguments: object) -> Cost:
        return measure("stillhouse_jobs", *arguments, STILLHOUSE_CACHE=str(folder / "cache"))

    def job(name: str, *settings: str) -> Cost:
        return call(name, recipe, *(part for setting in settings for part in ("--set", setting)))

    yield "--help", call("--help")
    yield "manifests", call("manifests", Path(__file__).parents[1] / "k8s/recipe.yaml")
    yield "check", job("check")
    yield "train, filling the cache", job("train")
    yield "status", job("status")
    shutil.rmtree(model)
    yield "train, resuming only to export", job("train")
    yield "evaluate, with the report", job("evaluate")
    (picture := folder / "picture").write_bytes(rows[0]["image"]["bytes"])
    yield "predict", call("predict", model, "-i", picture, "-q", rows[0]["question"], "--max-new-tokens", 16)
    yield "train", job("train", "name=b")
    yield "train, to S3", job("train", f"store={bucket}")
    yield "train, on two ranks", call("train", recipe, "--set", "name=c", "--nproc", 2)
    yield "diagnose", job("diagnose", "name=d", "objective.kind=distill")
    yield "collect", job("collect", "name=d", "objective.kind=distill")
    yield "train, from traces", job("train", "name=d", "objective.kind=distill")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shared = Path(os.environ.get("STILLHOUSE_SHARED", "../shared"))
    parser.add_argument("--data", type=Path, default=shared / "data/plotqa/train.parquet")
    parser.add_argument("--rows", type=int, nargs="+", default=[2, 64])
    options = parser.parse_args()
    rows, columns = pq.read_table(options.data, columns=["image", "question", "answer"]).to_pylist(), []
    program = shutil.which("minio") or sys.exit("minio is not on PATH.")
    with tempfile.TemporaryDirectory() as scratch, Minio(program, Path(scratch)) as minio:
        use_bucket(minio.address, "bench")
        for size in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                columns.append(dict(costs(Path(folder), rows[:size])))
    print(f"| Command | {' | '.join(f'{size} rows' for size in options.rows)} |\n" + "|---" * (1 + len(columns)) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name].seconds:.1f} s' for column in columns)} |")


if __name__ == "__main__":
    main()
