"""Rows, runs and verdicts for the checks."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from stillhouse.data.images import Picture
from stillhouse.data.sample import Image as ImagePart
from stillhouse.data.sample import Sample, Text, Turn
from stillhouse.engine.gradients import accumulate
from stillhouse.engine.objective import Step
from stillhouse.engine.parallelism import choose_spread
from stillhouse.models.model import Model
from stillhouse.recipe import Recipe
from stillhouse.runs.run import Run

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


def verdict(text: str, passed: bool) -> bool:
    print(f"{text}: {'ok' if passed else 'FAILED'}")
    return passed
