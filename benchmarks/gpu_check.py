"""`make gpu-check`: the device's path against plain float32 transformers, then its speed. It needs no network."""

import argparse
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from benchmarks import random_model
from benchmarks.measure import measure
from stillhouse.background import ahead
from stillhouse.data.images import Picture
from stillhouse.data.sample import Image as ImagePart
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.engine.gradients import accumulate
from stillhouse.engine.objective import Step
from stillhouse.engine.optimizer import Optimizer
from stillhouse.engine.parallelism import choose_spread
from stillhouse.models.flops import TextFlops
from stillhouse.models.generation import Request, generate, sample
from stillhouse.models.hardware import native_precision, peak_flops, peak_memory, pick_device
from stillhouse.models.loading import quieten_libraries
from stillhouse.models.model import Model
from stillhouse.models.writing import Sampling
from stillhouse.objectives.sft import SftObjective
from stillhouse.recipe import Recipe
from stillhouse.runs.run import Run
from stillhouse_jobs.pipeline import run_all

SHAPES = {"tiny": random_model.TINY, "256m": random_model.SMOLVLM_256M, "3b": random_model.DECODER_3B}
# Wide enough for the GPU's attention kernels, and small enough for a float32 reference.
PARITY_SHAPE = replace(random_model.TINY, text=random_model.Tower(256, 512, 2, 4), spread=0.06)
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.05, "float16": 0.02}


def random_samples(count: int, pictures: list[int], words: int, seed: int) -> list[Sample]:
    numbers = np.random.RandomState(seed)

    def picture() -> ImagePart:
        content = io.BytesIO()
        Image.fromarray(numbers.randint(0, 256, (48, 64, 3), dtype=np.uint8)).save(content, "PNG")
        return ImagePart(Picture(content.getvalue()))

    def text() -> Text:
        return Text(" ".join(numbers.choice(["red", "green", "blue", "the"], numbers.randint(words // 2, words))))

    prompts = ((*(picture() for _ in range(pictures[row % len(pictures)])), text()) for row in range(count))
    return [Sample((Turn("user", prompt), Turn("assistant", (text(),)))) for prompt in prompts]


def open_run(scratch: Path, model: Path, **sections: Any) -> Run:
    recipe = {"name": "check", "store": str(scratch), "data": {"train": "unused"}, "objective": {"kind": "sft"}}
    sections["model"] = {"path": str(model), **sections.pop("student", {})}
    return Run(Recipe.model_validate(recipe | {"cache": {"path": str(scratch / "features")}} | sections))


def trainable(run: Run) -> Model:
    choose = partial(choose_spread, run.team, run.recipe.train)
    return run.student.load_trainable(run.precision, run.cache, run.recipe, choose)


def mean_loss(step: Step, backward: Callable[[torch.Tensor], None]) -> float:
    count = sum(step.terms["ce"].counts)
    return accumulate(step, {"ce": count}, backward)["ce"].sum() / count


def check_parity(scratch: Path, folder: Path, precision: str) -> bool:
    """Loss, gradients and greedy tokens, against transformers one row at a time in float32 on the CPU."""
    samples = random_samples(6, pictures=[1, 0, 2], words=60, seed=0)
    model = trainable(open_run(scratch, folder, student={"freeze": [], "dtype": precision}))
    sequences = list(map(model.renderer.render, samples))
    scale = 256  # As in training, float16 gradients would otherwise underflow.
    loss = mean_loss(SftObjective(model).prepare(samples), lambda value: (scale * value).backward())
    completions = generate(model, [sequence.prompt() for sequence in sequences], 40, 40)

    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    family, expected, shortfall = model.renderer.family, 0.0, 0.0
    for row, sequence, completion in zip(samples, sequences, completions, strict=True):
        images = [picture.decode() for picture in row.pictures]
        pixels = family.processor.image_processor([images], return_tensors="pt") if images else {}
        logits = reference(input_ids=torch.tensor(sequence.ids)[None], **pixels).logits[0, sequence.scored]
        share = torch.nn.functional.cross_entropy(logits, torch.tensor(sequence.targets), reduction="sum")
        (share := share / sum(len(each.scored) for each in sequences)).backward()
        expected += share.item()
        # Rounding may flip a near tie, so each chosen token must be nearly the reference's best.
        ids = torch.tensor([*sequence.ids[: sequence.prompt_length], *completion.ids])
        logits = reference(input_ids=ids[None], **pixels).logits[0, sequence.prompt_length - 1 : -1].detach()
        logits[:, [family.image_token, family.end_token]] = -torch.inf
        chosen = logits.gather(1, ids[sequence.prompt_length :, None])[:, 0]
        best = logits[:, : model.renderer.vocabulary_size].amax(1)
        shortfall = max(shortfall, float((best - chosen).max() / best.mean()))

    ours = torch.cat([weight.grad.flatten().cpu() / scale for weight in model.network.parameters()])
    theirs = torch.cat([weight.grad.flatten() for weight in reference.parameters()])
    errors = {"loss": abs(loss / expected - 1), "gradient": float((ours - theirs).norm() / theirs.norm())}
    errors["greedy logit"] = shortfall
    passed = all(error < TOLERANCE[precision] for error in errors.values())
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"{precision}: error of {figures}; limit {TOLERANCE[precision]}: {'ok' if passed else 'FAILED'}")
    return passed


def check_sampler(scratch: Path, folder: Path) -> bool:
    """CUDA graphs against plain decoding, through a growth of the cache and rows that end early."""
    model = trainable(open_run(scratch, folder, student={"lora": {}, "dtype": "float32"}))
    prompts = [model.renderer.render(each).prompt() for each in random_samples(4, [1, 0, 2], words=20, seed=1)]
    requests = [
        Request(p, limit, (2 * n, 2 * n + 1))
        for n, (p, limit) in enumerate(zip(prompts, (9, 20, 40, 300), strict=True))
    ]
    drawn, seconds = [], []
    for model.placement.allows_graphs in (False, True):
        start = time.perf_counter()
        with model.paused():
            drawn.append([completion.tokens for completion in sample(model, requests, Sampling(300, 1.0))])
        seconds.append(time.perf_counter() - start)
    passed = drawn[0] == drawn[1]
    print(
        f"Sampling takes {seconds[0]:.2f} s without graphs and {seconds[1]:.2f} s with: {'ok' if passed else 'FAILED'}"
    )
    return passed


def check_jobs(scratch: Path, folder: Path, objective: dict[str, Any]) -> bool:
    """Every job of an objective, with LoRA, the feature cache and a checkpoint."""
    Image.new("RGB", (40, 30), "red").save(scratch / "red.png")
    row = {"image": "red.png", "answer": "the square is red", "teacher_images": "red.png"}
    (file := scratch / "rows.jsonl").write_text("".join(json.dumps(row | {"question": i}) + "\n" for i in range(8)))
    sections = {
        "data": {"train": str(file), "eval": str(scratch / "rows*.jsonl")},
        "objective": objective,
        "name": objective["kind"],
    }
    sections |= {"train": {"steps": 10, "lr": 3e-3}, "evaluate": {"max_new_tokens": 8}}
    run_all(open_run(scratch, folder, student={"lora": {}}, **sections))
    metrics = json.loads((scratch / f"runs/{objective['kind']}/report.json").read_text())["metrics"]
    passed = metrics["trained"]["loss"] < metrics["base"]["loss"]
    print(f"The jobs of {objective['kind']} lower the loss: {'ok' if passed else 'FAILED'}")
    return passed


def check_ranks(scratch: Path, folder: Path, ranks: int) -> bool:
    """Each way of spreading a model against one process, through the command line. On GPUs, this runs NCCL."""
    recipe = {"name": "check", "store": str(scratch), "data": {"train": "rows.jsonl"}, "objective": {"kind": "sft"}}
    recipe |= {"model": {"path": str(folder), "freeze": [], "dtype": "float32"}}
    recipe |= {"train": {"steps": 3, "batch_size": 3, "lr": 1e-3, "eps": 1e-4, "checkpoint_steps": 1}}
    (file := scratch / "ranks.json").write_text(json.dumps(recipe))

    def curve(name: str, count: int, setting: str) -> np.ndarray:
        measure("stillhouse_jobs", "train", file, "--nproc", count, "--set", f"name={name}", "--set", setting)
        lines = map(json.loads, (scratch / f"runs/{name}/metrics.jsonl").read_text().splitlines())
        return np.array([(line["loss"], line["grad_norm"]) for line in lines])

    ways = {"host_adamw": (1, "train.optimizer=host_adamw")}
    ways |= {kind: (ranks, f"train.parallelism={kind}") for kind in ("replicated", "sharded") if ranks > 1}
    expected, passed = curve("alone", 1, "train.optimizer=adamw"), []
    for name, (count, setting) in ways.items():
        error = np.abs(curve(name, count, setting) / expected - 1).max()
        passed.append(error < TOLERANCE["float32"])
        print(f"{name} on {count}: error of loss and gradient norm {error:.1e}: {'ok' if passed[-1] else 'FAILED'}")
    return all(passed)


def measure_speed(scratch: Path, shape: str, batch: int, steps: int, peak: float | None) -> None:
    """LoRA steps on new pictures, and on the same ones again from the cache."""
    folder = random_model.save_random_model(scratch / shape, SHAPES[shape])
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
                f"{shape}, {title}: {sum(map(len, sequences)) / seconds:,.0f} tokens/s, "
                f"{len(sequences) / seconds:,.1f} rows/s, {speed:.3g} TFLOP/s, MFU {speed / peak:.1%}, "
                f"peak memory {peak_memory(model.device) / 1e9:.2f} GB"
            )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="By default 3b on a card with 30 GB or more, else 256m.")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--peak-tflops", type=float, help="The device's dense 16-bit peak, for MFU.")
    parser.add_argument("--ranks", type=int, help="For the check of sharding. By default, one on each GPU.")
    parser.add_argument("--allow-cpu", action="store_true", help="Run the same checks without a GPU.")
    options = parser.parse_args(arguments)
    device = pick_device()
    if device.type != "cuda" and not options.allow_cpu:
        print("torch sees no CUDA device, so nothing was checked.", file=sys.stderr)
        return 1
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    large = device.type == "cuda" and torch.cuda.mem_get_info()[1] > 30e9
    print(f"{name}, torch {torch.__version__}")
    quieten_libraries()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folder = random_model.save_random_model(scratch / "parity", PARITY_SHAPE)
        precisions = dict.fromkeys(["float32", native_precision(device), "float16"])
        passed = [
            *(check_parity(scratch, folder, precision) for precision in precisions),
            check_sampler(scratch, folder),
        ]
        for objective in ({"kind": "distill"}, {"kind": "on_policy", "max_new_tokens": 16, "ce_weight": 1}):
            passed.append(check_jobs(scratch, folder, objective))
        if ranks := options.ranks or torch.cuda.device_count():
            passed.append(check_ranks(scratch, folder, ranks))
        shape = options.shape or ("3b" if large else "256m")
        measure_speed(scratch, shape, options.batch, options.steps, options.peak_tflops)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
