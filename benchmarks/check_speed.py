"""How fast `stillhouse check` reads rows that it has not seen: python -m benchmarks.check_speed FOLDER."""

import sys
import tempfile
import time

from stillhouse.recipe import parse_recipe
from stillhouse_jobs.startup import open_run

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main(folder: str) -> None:
    with tempfile.TemporaryDirectory() as store:
        data = {"train": f"{folder}/train.parquet", "eval": f"{folder}/test.parquet"}
        settings = {"name": "a", "store": store, "model": {"path": MODEL}, "data": data, "objective": {"kind": "sft"}}
        launched = time.perf_counter()
        run = open_run(parse_recipe(settings, "The benchmark"))
        from stillhouse_jobs.check import check

        assert run.origin.renderer  # Opening the model takes as long for any number of rows.
        started, used = time.perf_counter(), time.process_time()
        rows = len(run.train_data) + len(run.eval_data)
        seconds, cpu = time.perf_counter() - started, time.process_time() - used
        check(run)
        whole = time.perf_counter() - launched
    print(f"{rows:,} rows in {seconds:.2f} s ({cpu:.2f} CPU s): {rows / seconds:.0f} a second.")
    print(f"The whole check took {whole:.1f} s, of which starting took {started - launched:.1f} s.")


if __name__ == "__main__":
    main(sys.argv[1])
