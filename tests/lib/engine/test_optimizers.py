"""Each optimiser against a plain loop over transformers' own model, and what happens when memory runs out."""

import signal
from functools import partial

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from stillhouse.engine.optimizer import LossScale
from stillhouse.models.model import Model
from tests.support.ranks import Hook, send
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json, plain_rows

SFT = "objective.kind=sft"
WHOLE = (SFT, "model.lora=null", "model.freeze=[]")
PLAIN = "train={steps: 3, batch_size: 4, lr: 0.003, schedule: constant, clip: 0, eps: 1.0e-4, weight_decay: 0.5}"
STEP = "stillhouse.engine.optimizer.Optimizer.step"


def plain_run(project, optimizers_for):
    reference = Reference(project.model)
    optimizers = optimizers_for(dict(reference.model.named_parameters()))
    for _ in range(3):
        reference.model.zero_grad()
        reference.loss(MIXED).backward()
        for optimizer in optimizers:
            optimizer.step()
    return reference.model.state_dict()


def adamw(weights, lr=lambda _: 0.003, decays=lambda _, weight: weight.ndim > 1):
    groups = [{"params": [w], "lr": lr(name), "weight_decay": 0.5 * decays(name, w)} for name, w in weights.items()]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-4)


def update_error(project, ours, theirs):
    """Relative to how far training moved the weights."""
    start = Reference(project.model).model.state_dict()
    ours, theirs = (torch.cat([(side[name] - start[name]).flatten() for name in start]) for side in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("optimizer", ["adamw", "host_adamw"])
def test_learning_rates_by_group_and_a_rule_for_decay(project, optimizer):
    project.write("train.jsonl", as_json(MIXED))
    rule = ["train.decay_only=[text_model.layers]", "train.decay_except=[mlp, post_attention]"]
    rates = "train.group_lr={vision: 0.0001, projector: 0.01}"
    project.ranks(1, "train", *WHOLE, PLAIN, rates, *rule, f"train.optimizer={optimizer}")

    def lr(name):
        return 0.0001 if "vision_model" in name else 0.01 if "connector" in name else 0.003

    def decays(name, _):
        return "text_model" in name and ("self_attn" in name or "input_layernorm" in name)

    expected = plain_run(project, lambda weights: [adamw(weights, lr, decays)])
    torch.testing.assert_close(project.weights(), expected, rtol=0, atol=2e-5)


@pytest.mark.ranks
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest_however_it_is_spread(project):
    project.write("train.jsonl", as_json(MIXED))
    muon = ["train.optimizer=muon", "train.muon_lr=0.005"]
    project.ranks(1, "train", *WHOLE, PLAIN, *muon)
    for count, kind in [(2, "replicated"), (3, "sharded"), (4, "hybrid")]:
        spread = [f"train.parallelism={kind}", f"name={kind}"]
        project.ranks(count, "train", *WHOLE, PLAIN, *muon, *spread, nodes=2 if kind == "hybrid" else 1)
        torch.testing.assert_close(project.weights(kind), project.weights(), rtol=0, atol=2e-5)

    def optimizers(weights):
        hidden = [name for name, w in weights.items() if w.ndim == 2 and "embed" not in name and "lm_head" not in name]
        rest = {name: weight for name, weight in weights.items() if name not in hidden}
        return [torch.optim.Muon([weights[name] for name in hidden], lr=0.005, weight_decay=0), adamw(rest)]

    # torch's Muon orthogonalises in bfloat16, which turns rounding in the gradient into a few percent of the update.
    assert update_error(project, project.weights(), plain_run(project, optimizers)) < 0.05
    assert update_error(project, project.weights(), plain_run(project, lambda weights: [adamw(weights)])) > 0.5


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2, ["train.optimizer=host_adamw", "model.dtype=bfloat16"]),
        (1, ["train.optimizer=muon"]),
        (2, ["train.optimizer=muon", "train.parallelism=sharded"]),
        (2, ["model.dtype=float16", "train.parallelism=sharded", "train.activation_checkpointing=2"]),
        (3, ["model.dtype=bfloat16"]),
    ],
    ids=["host", "muon", "sharded muon", "sharded float16", "three replicas"],
)
@pytest.mark.ranks
def test_each_resumes_exactly(project, count, settings):
    stop = Hook(STEP, partial(send, signal.SIGTERM), call=4, rank=0)
    project.ranks(count, "train", *WHOLE, *settings, hooks=[stop], expect=143)
    assert "Continuing after step 4." in project.ranks(count, "train", *WHOLE, *settings)
    project.ranks(count, "train", *WHOLE, *settings, "name=undisturbed")
    torch.testing.assert_close(project.weights(), project.weights("undisturbed"), rtol=0, atol=0)
    lines = project.lines("metrics.jsonl")
    assert lines[-1]["loss"] < lines[0]["loss"]


def test_the_loss_scale_follows_grad_scaler():
    ours, theirs = LossScale(), torch.amp.GradScaler("cpu")
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for step in range(4100):
        overflows = step in (0, 1, 50)
        weight.grad = theirs.scale(torch.tensor([torch.inf if overflows else 1.0]))
        theirs.step(optimizer)
        theirs.update()
        ours.update(overflows)
        assert float(ours.scale) == theirs.get_scale()


def test_a_step_without_pictures_leaves_the_image_side_alone(project):
    project.write("train.jsonl", [row | {"image": None} for row in plain_rows(4)])
    project.ranks(2, "train", *WHOLE, PLAIN, "train.parallelism=sharded")
    start = Reference(project.model).model.state_dict()
    moved = {name for name, weight in project.weights().items() if not torch.equal(weight, start[name])}
    assert moved == {name for name in start if "text_model" in name or "lm_head" in name}


@pytest.mark.parametrize(("setting", "calls"), [("false", 2), ("2", 3), ("true", 4)])
def test_recomputation_can_be_limited_to_some_layers(project, monkeypatch, setting, calls):
    seen, original = [], LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, hidden: seen.append(self) or original(self, hidden))
    project("train", SFT, "train={steps: 1, batch_size: 4}", f"train.activation_checkpointing={setting}")
    assert len(seen) == calls


def run_out_of_memory_above(tokens, _, pack):
    if len(pack.ids) > tokens:
        raise torch.OutOfMemoryError


def test_a_rank_that_runs_out_of_memory_starts_its_step_again_in_smaller_packs(project, monkeypatch):
    project.write("train.jsonl", [*as_json(MIXED), *plain_rows(12)])
    settings = [SFT, "train={steps: 3, batch_size: 16, lr: 0.01, eps: 1.0e-4}", "train.micro_batch_tokens=200"]
    project("train", *settings, "name=roomy")
    # The first pack goes through, so a gradient is there to be thrown away.
    hooks = [Hook("stillhouse.models.model.Model.hidden", partial(run_out_of_memory_above, 0), call=2, rank=1)]
    assert "[rank 1] Warning: Out of memory" in project.ranks(2, "train", *settings, hooks=hooks)
    torch.testing.assert_close(project.weights(), project.weights("roomy"), rtol=0, atol=2e-5)

    monkeypatch.setattr(Model, "hidden", partial(run_out_of_memory_above, 0))
    assert "train.activation_checkpointing" in project("train", *settings, "name=cramped", expect=1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.decay_only=[gated]", "train.decay_only matches no trainable parameter"),
        ("train.group_lr.vision=1e-5", "while model.freeze holds vision"),
        ("train.group_lr.langauge=1e-5", "train.group_lr"),
        ("train.muon_lr=0.01", "without optimizer: muon"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(project, setting, message):
    assert message in project("train", SFT, setting, expect=2)
