"""The device's path against plain float32 references, and then its speed."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import random_model
from benchmarks.gpu_check.objectives import CASES, check_objective, write_inputs
from benchmarks.gpu_check.parity import PARITY_SHAPE, check_parity, check_ranks, check_sampler
from benchmarks.gpu_check.speed import SHAPES, measure_speed
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.models.loading import quieten_libraries

_PARTS = ["checks", "families", "speed", "peer"]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="peer adds TRL to speed.")
    parser.add_argument("--shape", choices=SHAPES, help="By default 3b on a card with 70 GB or more, else 256m.")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--ranks", type=int, help="For the check of sharding. By default, one on each GPU.")
    parser.add_argument("--allow-cpu", action="store_true", help="Run the same checks without a GPU.")
    options = parser.parse_args(arguments)
    device = pick_device()
    if device.type != "cuda" and not options.allow_cpu:
        print("torch sees no CUDA device, so nothing was checked.", file=sys.stderr)
        return 1
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    large = device.type == "cuda" and torch.cuda.mem_get_info()[1] > 70e9  # TRL needs that much.
    print(f"{name}, torch {torch.__version__}", flush=True)
    quieten_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        passed = "checks" not in options.parts or _check(Path(scratch), device, options.ranks)
        if "families" in options.parts and device.type == "cuda":
            tests = [sys.executable, "-m", "pytest", "-q", "--gpu", "tests/families/test_gpu.py"]
            passed &= subprocess.run(tests, cwd=Path(__file__).parents[2], check=False).returncode == 0
        if {"speed", "peer"} & set(options.parts):
            shape = options.shape or ("3b" if large else "256m")
            measure_speed(Path(scratch), shape, options.batch, options.rows, "peer" in options.parts)
    return 0 if passed else 1


def _check(scratch: Path, device: torch.device, ranks: int | None) -> bool:
    folder = random_model.save_random_model(scratch / "parity", PARITY_SHAPE)
    precisions = dict.fromkeys(["float32", native_precision(device), "float16"])
    passed = [*(check_parity(scratch, folder, each) for each in precisions), check_sampler(scratch, folder)]
    write_inputs(scratch)
    passed += [check_objective(scratch, folder, case) for case in CASES]
    if ranks := ranks or torch.cuda.device_count():
        passed.append(check_ranks(scratch, folder, ranks))
    return all(passed)


if __name__ == "__main__":
    sys.exit(main())
