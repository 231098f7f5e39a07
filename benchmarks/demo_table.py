"""The demo's task with each method, over seeds and at equal steps: python -m benchmarks.demo_table FOLDER.

Runs continue where they stopped, so it can be repeated.
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.workloads import one_tile
from stillhouse_jobs.demo import prepare_demo

_PUBLISHED = ["objective.kind=on_policy", "objective.max_new_tokens=16"]
_ON_POLICY = ["objective.kind=on_policy", "objective.max_new_tokens=4", "objective.beta=0", "objective.clip=0"]
METHODS = {
    "sft": ["objective={kind: sft}"],
    "distill": [],
    "on_policy": _ON_POLICY,
    "noise": [*_ON_POLICY, "objective.noise=true"],
    "published": _PUBLISHED,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--side", type=int, help="Of a picture as SmolVLM sees it, in place of 512 pixels.")
    options = parser.parse_args()
    recipe = prepare_demo(options.folder)
    print("| Method | Base | Accuracy for each seed | Mean |\n|---|---|---|---|", flush=True)
    for method in options.methods:
        scores = []
        for seed in range(options.seeds):
            settings = [*METHODS[method], f"name={method}-{seed}", f"train.seed={seed}"]
            settings += [f"model.processor={json.dumps(one_tile(options.side))}"] if options.side else []
            measure("stillhouse_jobs", "run", recipe, *(part for each in settings for part in ("--set", each)))
            metrics = json.loads((options.folder / f"store/runs/{method}-{seed}/report.json").read_text())["metrics"]
            scores.append(metrics["trained"]["accuracy"])
        each = ", ".join(f"{score:.1%}" for score in scores)
        print(f"| {method} | {metrics['base']['accuracy']:.1%} | {each} | {statistics.mean(scores):.1%} |", flush=True)


if __name__ == "__main__":
    main()
