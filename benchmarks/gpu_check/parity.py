"""The device's arithmetic, sampler and collectives, each against a plain reference."""

import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from benchmarks import random_model
from benchmarks.gpu_check.common import TOLERANCE, mean_loss, open_run, random_samples, trainable, verdict
from benchmarks.measure import measure
from stillhouse.models.generation import Request, generate, sample
from stillhouse.models.writing import Sampling
from stillhouse.objectives.sft import SftObjective

# Wide enough for the GPU's attention kernels, and small enough for a float32 reference.
PARITY_SHAPE = replace(random_model.TINY, text=random_model.Tower(256, 512, 2, 4), spread=0.06)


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
    return verdict(f"{precision}: error of {figures}; limit {TOLERANCE[precision]}", passed)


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
    text = f"Sampling takes {seconds[0]:.2f} s without graphs and {seconds[1]:.2f} s with"
    return verdict(text, drawn[0] == drawn[1])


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
        text = f"{name} on {count}: error of loss and gradient norm {error:.1e}"
        passed.append(verdict(text, error < TOLERANCE["float32"]))
    return all(passed)
