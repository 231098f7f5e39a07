"""LoRA fine-tuning at the size of a real model: its steps alone, and the whole command beside TRL."""

import time
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import random_model
from benchmarks.bench import HEADING, Bench, timed
from benchmarks.gpu_check.common import mean_loss, open_run, random_samples, trainable
from stillhouse.background import ahead
from stillhouse.engine.optimizer import Optimizer
from stillhouse.models.flops import TextFlops
from stillhouse.models.hardware import peak_flops, peak_memory
from stillhouse.objectives.sft import SftObjective

SHAPES = {"tiny": random_model.TINY, "256m": random_model.SMOLVLM_256M, "3b": random_model.DECODER_3B}


def measure_speed(scratch: Path, folder: Path, batch: int, steps: int, peak: float | None) -> None:
    """LoRA steps on new pictures, and on the same ones again from the cache."""
    run = open_run(scratch / "speed", folder, student={"lora": {}})
    model = trainable(run)
    objective, optimizer = SftObjective(model), Optimizer(model, model.placement, run.recipe)
    peak = peak or peak_flops(model.device, model.dtype) / 1e12
    warm_up, *batches = (random_samples(batch, [1], 200, seed) for seed in range(steps + 1))
    for title, work in (("", [warm_up]), ("cold cache", batches), ("warm cache", batches)):
        before, start = model.sight.flops, time.perf_counter()
        for step in ahead(objective.prepare, work):
            mean_loss(step, optimizer.backward)
            optimizer.step(1e-4)
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        sequences = [model.renderer.render(row) for samples in work for row in samples]
        text = TextFlops(model.renderer.family, model.decoder, model.head).of(sequences)
        speed = (text + model.sight.flops - before) / seconds / 1e12
        if title:
            print(
                f"{folder.name}, {title}: {sum(map(len, sequences)) / seconds:,.0f} tokens/s, "
                f"{len(sequences) / seconds:,.1f} rows/s, {speed:.3g} TFLOP/s, MFU {speed / peak:.1%}, "
                f"peak memory {peak_memory(model.device) / 1e9:.2f} GB"
            )


def beside_trl(scratch: Path, folder: Path, batch: int, count: int) -> None:
    """One epoch in which no picture repeats, as `make bench` times it."""
    if not find_spec("trl"):
        print("TRL is not installed, so it was not timed.")
        return
    rows = [
        {"id": str(number), "image": {"bytes": row.pictures[0].data}}
        | dict(zip(("question", "answer"), (turn.text for turn in row.turns), strict=True))
        for number, row in enumerate(random_samples(count, [1], 200, seed=0))
    ]
    peer, ours, agreement = Bench(scratch, str(folder), batch).fine_tune(rows, "epochs=1")
    print(HEADING, timed(f"{folder.name}, {count:,} rows", peer, ours, 2, agreement), sep="\n")
