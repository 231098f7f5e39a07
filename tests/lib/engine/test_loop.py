import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_model import save_random_model
from stillhouse.engine.optimizer import learning_rate
from stillhouse.recipe.train import Train
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json

SFT = "objective.kind=sft"


def test_a_run_equals_a_plain_adamw_loop(project):
    project.write("train.jsonl", as_json(MIXED))
    train = "train={steps: 5, batch_size: 4, lr: 0.003, warmup_steps: 2, weight_decay: 0.1, clip: 0.5, eps: 1.0e-5}"
    project("train", SFT, "model.lora=null", "model.freeze=[]", train)

    reference = Reference(project.model)
    weights = list(reference.model.parameters())
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays} for decays in (1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    for line, factor in zip(project.lines("metrics.jsonl"), [0.5, 1, 1, 0.75, 0.25], strict=True):
        optimizer.zero_grad()
        (loss := reference.loss(MIXED)).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * factor
        optimizer.step()
        assert (line["loss"], line["grad_norm"], line["lr"]) == pytest.approx(
            (loss.item(), norm.item(), 0.003 * factor), rel=1e-4
        )
        assert norm > 0.5
    torch.testing.assert_close(project.weights(), reference.model.state_dict(), rtol=0, atol=3e-5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.8, 0.6, 0.4]), ("cosine", [1, 0.8828, 0.6, 0.3172])],
)
def test_schedules(schedule, expected):
    settings = Train(schedule=schedule, warmup_steps=2, min_lr=0.2)
    assert [learning_rate(settings, 1, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *expected], abs=1e-4)


def test_updates_too_small_for_bfloat16_add_up_in_the_master_weights(project):
    project("train", SFT, "model.lora=null", "model.dtype=bfloat16", "train.lr=1e-5")
    name = "model.text_model.norm.weight"
    master = load_file(next(project.store.rglob("state.safetensors")))[f"weights/{name}"]
    assert master.dtype == torch.float32
    assert 0 < (master - 1).abs().max() < 1e-3
    assert project.weights()[name].dtype == torch.bfloat16


def test_float16_trains_with_loss_scaling(project):
    project("train", SFT, "model.dtype=float16", "train.epochs=6")
    lines = project.lines("metrics.jsonl")
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert math.isfinite(lines[-1]["grad_norm"])


def test_a_loss_that_is_not_finite_ends_the_job_and_exports_nothing(project, tmp_path):
    file = save_random_model(tmp_path / "broken") / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][5] = torch.nan
    save_file(weights, file, {"format": "pt"})
    assert "The loss of step 1 is nan" in project("train", SFT, f"model.path={file.parent}", expect=1)
    assert not (project.run_folder() / "model").exists()
    assert "not finite" in project("collect", f"model.path={file.parent}", expect=2)
    assert project.shards() == []
