"""`make bench-scale`: what checkpoints and preemption cost, and how memory and reading grow with the data."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import yaml

from benchmarks import workloads
from benchmarks.measure import measure
from benchmarks.random_model import save_random_model
from benchmarks.servers import Minio, Proxy, use_bucket
from stillhouse.engine.commits import committed_steps
from stillhouse.store import locate

SMOLVLM = {"path": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor": {"do_image_splitting": False}}
THROTTLE = 50e6
# The job, with a count of its optimiser steps that does not pass through its own bookkeeping.
_COUNTING = """
import sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from stillhouse_jobs.cli import main
register_optimizer_step_post_hook(lambda *_: print("stepped", file=sys.stderr, flush=True))
main()
"""


class Bench:
    def __init__(self, folder: Path, data: Path, proxy: Proxy) -> None:
        self.folder, self.proxy = folder, proxy
        self.rows = pq.read_table(data, columns=["id", "image", "question", "answer"]).to_pylist()
        self.tiny = {"path": str(save_random_model(folder / "tiny")), "lora": {}}

    def recipe(self, name: str, model: dict[str, Any], data: object, **train: Any) -> Path:
        content = {"name": name, "store": "s3://bench/store", "model": model, "data": {"train": str(data)}}
        (file := self.folder / f"{name}.yaml").write_text(
            yaml.safe_dump(content | {"objective": {"kind": "sft"}, "train": train})
        )
        return file

    def terminate(self, recipe: Path, after: str, times: int = 1, delay: float = 0) -> tuple[str, float]:
        """Send SIGTERM once the log has shown `after`. Returns the log, and the seconds from then to the exit."""
        command, log = [sys.executable, "-c", _COUNTING, "train", str(recipe)], ""
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            while log.count(after) < times and (line := job.stderr.readline()):
                log += line
            time.sleep(delay)
            start = time.monotonic()
            job.terminate()
            log += job.stderr.read()
        if job.returncode != 143:
            sys.exit(log)
        return log, time.monotonic() - start

    def report_sigterm(self, name: str, log: str, seconds: float) -> None:
        saved = committed_steps(locate(f"s3://bench/store/runs/{name}/checkpoints"))[-1]
        print(f"  SIGTERM: {log.count('stepped')} steps finished, {saved} saved, exit after {seconds:.1f} s.")

    def large_checkpoint(self) -> None:
        data = workloads.write(self.rows[:2], self.folder / "two.parquet")
        recipe = self.recipe("whole", SMOLVLM | {"freeze": []}, data, steps=999, checkpoint_steps=12)
        self.proxy.bytes_per_second = THROTTLE
        log, seconds = self.terminate(recipe, "to store")
        self.proxy.bytes_per_second = None
        lines, stored = _metrics("whole"), _seconds_to_store(log)[0]
        size = max(entry.size for entry in locate("s3://bench/store/runs/whole/checkpoints").list())
        before, during = ([line["seconds"] for line in part] for part in (lines[2:12], lines[12:]))
        print(f"A checkpoint of {size / 1e9:.2f} GB, to a store that takes {THROTTLE / 1e6:g} MB/s:")
        print(f"  Training stalls for {max(line['checkpoint_wait_seconds'] for line in lines):.2f} s at most.")
        print(f"  The upload takes {stored:.0f} s, with {len(during)} steps done meanwhile.")
        print(
            f"  A step takes {statistics.mean(before):.2f} s before it and {statistics.mean(during):.2f} s during it."
        )
        self.report_sigterm("whole", log, seconds)

    def default_checkpoints(self) -> None:
        """Steps of four rows are shorter than real ones, so checkpoints take a larger share than they would."""
        data = workloads.write(self.rows[:4], self.folder / "four.parquet")
        log, seconds = self.terminate(self.recipe("lora", SMOLVLM | {"lora": {}}, data, steps=999), "stepped", 103, 1)
        lines = _metrics("lora")
        interval = 100 * statistics.median(line["seconds"] for line in lines)
        stall, stored = sum(line["checkpoint_wait_seconds"] for line in lines), _seconds_to_store(log)[0]
        print(f"LoRA at the default settings, with every picture cached: a checkpoint every {interval:.0f} s.")
        print(f"  It stalls training for {stall:.3f} s ({stall / interval:.3%}), and takes {stored:.2f} s to store.")
        print(f"  If none of that overlapped with training, it would cost {(stall + stored) / interval:.2%}.")
        self.report_sigterm("lora", log, seconds)

    def memory(self) -> None:
        def peak(name: str, data: Path, **train: int) -> float:
            return measure("stillhouse_jobs", "train", self.recipe(name, self.tiny, data, **train)).gigabytes

        for suffix in ("jsonl", "parquet"):
            small, large = (peak(f"{suffix}{n}", self.text_rows(n, suffix), steps=500) for n in (10_000, 1_000_000))
            print(f"Memory for 10,000 and 1,000,000 rows of {suffix}: {_growth(small, large)}")
        # Bytes after a picture's end make it a new one for the cache.
        rows = [r | {"image": r["image"]["bytes"] + bytes(copy)} for copy in range(10) for r in self.rows]
        counts = len(self.rows), len(rows)
        for group in (100, len(rows)):
            files = {n: workloads.write(rows[:n], self.folder / f"pictures{n}-{group}.parquet", group) for n in counts}
            growth = _growth(*(peak(file.stem, file) for file in files.values()))
            print(f"Memory for an epoch of {counts[0]:,} and {counts[1]:,} pictures, {group:,} to a group: {growth}")

    def rereading(self) -> None:
        file = self.text_rows(50_000, "jsonl")
        locate("s3://bench/rows.jsonl").upload(file)
        recipe = self.recipe("resumed", self.tiny, "s3://bench/rows.jsonl", batch_size=250)
        left = 1 - self.terminate(recipe, "stepped", 150)[0].count("stepped") / 200
        self.proxy.fetched.clear()
        measure("stillhouse_jobs", "train", recipe)
        fetched = self.proxy.fetched["/bench/rows.jsonl"] / file.stat().st_size
        print(f"Resuming with {left:.1%} of 50,000 rows to go fetches {fetched:.1%} of the file.")

    def text_rows(self, count: int, suffix: str) -> Path:
        rows = [{"id": str(n), "question": f"what is {n}?", "answer": "the square is red"} for n in range(count)]
        file = self.folder / f"text{count}.{suffix}"
        if suffix == "parquet":
            return workloads.write(rows, file)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file


def _growth(small: float, large: float) -> str:
    return f"{small:.3f} and {large:.3f} GB ({large / small - 1:+.1%})."


def _metrics(name: str) -> list[dict[str, Any]]:
    return list(map(json.loads, locate(f"s3://bench/store/runs/{name}/metrics.jsonl").read().splitlines()))


def _seconds_to_store(log: str) -> list[float]:
    return list(map(float, re.findall(r"took ([\d.]+) s to store", log)))


@contextmanager
def _bench(data: Path) -> Iterator[Bench]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Minio(shutil.which("minio") or sys.exit("minio is not on PATH."), Path(folder)) as minio,
        Proxy(minio.port) as proxy,
    ):
        use_bucket(proxy.address, "bench")
        os.environ["STILLHOUSE_CACHE"] = f"{folder}/cache"
        yield Bench(Path(folder), data, proxy)


def main() -> None:
    cases = ["large_checkpoint", "default_checkpoints", "memory", "rereading"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    shared = Path(os.environ.get("STILLHOUSE_SHARED", "../shared"))
    parser.add_argument("--data", type=Path, default=shared / "data/chartqa/train.parquet")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with _bench(options.data) as bench:
        for case in options.cases:
            getattr(bench, case)()


if __name__ == "__main__":
    main()
