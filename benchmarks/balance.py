"""How near two ranks come to the best split of rows of very unequal length: python -m benchmarks.balance.

Each row's passes are timed on one thread. A split takes as long as the slower rank's rows add up to.
"""

import os
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.compare import MODEL
from benchmarks.survey import Data
from stillhouse.engine.balance import share_out
from stillhouse.engine.gradients import accumulate
from stillhouse.models.flops import TextFlops
from stillhouse.objectives.sft import SftObjective
from stillhouse.recipe import parse_recipe
from stillhouse_jobs.startup import open_run

ROWS, BATCH, STEPS = 28, 8, 200


def measured(scratch: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cost as the engine estimates it, and the least of three times."""
    rows = Data(Path(os.environ.get("STILLHOUSE_SHARED", "../shared"), "data")).text()[:ROWS]
    settings = {"name": "a", "store": str(scratch), "model": {"path": MODEL, "lora": {}}, "objective": {"kind": "sft"}}
    settings["data"] = {"train": str(workloads.write(rows, scratch / "rows.parquet"))}
    run = open_run(parse_recipe(settings, "The benchmark"))
    torch.set_num_threads(1)
    model, samples = run.student.load_trainable(run.precision, run.cache, run.recipe), list(run.train_data.samples())
    objective, flops = SftObjective(model), TextFlops(model.renderer.family, model.decoder, model.head)
    seconds = np.empty((3, len(samples)))
    for place in np.ndindex(seconds.shape):
        step, start = objective.prepare([samples[place[1]]]), time.perf_counter()
        accumulate(step, {"ce": 1}, torch.Tensor.backward)
        seconds[place] = time.perf_counter() - start
    return np.array([flops.of(objective.reads(sample)) for sample in samples], float), seconds.min(axis=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        costs, seconds = measured(Path(scratch))
    splits, generator, excess = list(product((0, 1), repeat=BATCH)), np.random.default_rng(0), []
    for _ in range(STEPS):
        rows = generator.choice(ROWS, BATCH, replace=False)
        candidates = [share_out(costs[rows], 2), np.arange(BATCH) % 2, *splits]
        ours, in_turn, *others = (np.bincount(owners, seconds[rows]).max() for owners in candidates)
        excess.append(np.array([ours, in_turn]) / min(others) - 1)
    print(f"Rows take from {seconds.min():.2f} to {seconds.max():.2f} s. Beyond the best split, in {STEPS} steps:")
    for name, values in zip(("by cost", "in turn"), np.transpose(excess), strict=True):
        within = np.mean(values <= 0.1)
        print(f"  {name}: {values.mean():.1%} on average, at most {values.max():.1%}, {within:.0%} within 10%")


if __name__ == "__main__":
    main()
