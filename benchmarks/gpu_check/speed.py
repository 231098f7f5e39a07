"""LoRA fine-tuning at the size of a real model, as whole commands beside TRL's."""

import gc
import io
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.bench import HEADING, Bench, Line, read_lines, timed
from benchmarks.random_model import QWEN_3B, SMOLVLM_256M, Tower, save_qwen, save_random_model
from benchmarks.workloads import Rows
from stillhouse.background import parallel

_TINY = replace(QWEN_3B, text=Tower(64, 64, 2, 4), vocabulary=384, vision=Tower(16, 20, 2, 2))
SHAPES: dict[str, Callable[[Path], Path]] = {
    "tiny": partial(save_qwen, shape=_TINY),
    "256m": partial(save_random_model, shape=SMOLVLM_256M),
    "3b": save_qwen,
}


def chart_like(number: int) -> dict[str, object]:
    """A picture of 400 to 850 pixels a side, a question of 10 to 40 words and an answer of 10 to 200."""
    numbers, content = np.random.RandomState(number), io.BytesIO()
    blocks = Image.fromarray(numbers.randint(0, 256, (12, 16, 3), dtype=np.uint8))
    blocks.resize(numbers.randint(400, 850, 2).tolist(), Image.Resampling.NEAREST).save(content, "PNG")
    texts = (" ".join(numbers.choice(["red", "green", "blue", "the"], numbers.randint(10, n))) for n in (40, 200))
    return {"id": str(number), "image": {"bytes": content.getvalue()}, "question": next(texts), "answer": next(texts)}


def measure_speed(scratch: Path, shape: str, batch: int, count: int, with_peer: bool) -> None:
    """One epoch in which no picture repeats, and the same again from the cache."""
    bench = Bench(scratch, str(SHAPES[shape](scratch / shape)), batch)
    gc.collect()
    torch.cuda.empty_cache()  # The commands get all of the device's memory.
    bench.processor = bench.processor if shape == "256m" else {}
    rows: Rows = list(parallel(chart_like, range(count)))
    file, cache, costs = bench.file(rows), bench.folder(), {}
    for title in ("cold cache", "warm cache"):
        cost = bench.ours("train", file, store=(store := bench.folder()), cache=cache)
        lines = read_lines(store / "runs/bench/metrics.jsonl")
        seconds, tokens = (np.array([line[key] for line in lines]) for key in ("seconds", "tokens"))
        costs[title] = cost, seconds.sum(), lines[-1]["peak_memory_bytes"]
        print(
            f"{shape}, {count:,} rows in batches of {batch}, {title}: {cost}, {seconds.sum():.1f} s in steps, "
            f"{tokens.sum() / seconds.sum():,.0f} tokens/s, "
            f"MFU {np.average([line['mfu'] for line in lines], weights=seconds):.1%}, "
            f"peak memory {lines[-1]['peak_memory_bytes'] / 1e9:.2f} GB",
            flush=True,
        )
    if not with_peer:
        return
    peer, output = bench.peer(rows)
    theirs, (ours, seconds, memory) = json.loads((output / "result.json").read_text()), costs["cold cache"]
    steps, peaks = (theirs["seconds"], seconds), (theirs["device_bytes"] / 1e9, memory / 1e9)
    print(HEADING, timed("Cold cache", peer, ours, (2,), bench.agreement(output, store)), sep="\n")
    print(Line("Its steps alone", *(f"{each:.1f} s" for each in steps), steps[0] / steps[1], ()))
    print(Line("Peak memory on the device", *(f"{each:.1f} GB" for each in peaks), peaks[0] / peaks[1], ()))
    print(timed("Warm cache", peer, costs["warm cache"][0], ()))
