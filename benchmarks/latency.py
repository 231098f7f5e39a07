"""The time for one chunk from a run's policy: python -m benchmarks.latency RECIPE OUTPUT."""

import json
import statistics
import sys
import time
from itertools import islice
from pathlib import Path

from stillhouse.inference import Policy
from stillhouse.recipe import load_recipe
from stillhouse.runs.run import Run


def main() -> None:
    recipe, output = map(Path, sys.argv[1:])
    policy, seconds = Policy(recipe.parent), []
    for sample in islice(Run(load_recipe(recipe)).train_data.samples(), 4):
        images = {name: picture.decode() for name, picture in zip(policy.body.cameras, sample.pictures, strict=True)}
        start = time.perf_counter()
        policy.act(images, sample.motion.state, sample.turns[0].parts[-1].text)
        seconds.append(time.perf_counter() - start)
    output.write_text(json.dumps({"seconds": statistics.median(seconds[1:])}))


if __name__ == "__main__":
    main()
