"""The packed path against plain transformers, row by row."""

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.models import model as model_module
from stillhouse.models.pack import split_evenly
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json, plain_rows
from tests.support.training import assert_same_gradients, gradients_of, load, one_step, relative_error, samples_of

SFT, FULL, UNFROZEN = "objective.kind=sft", "model.lora=null", "model.freeze=[]"


@pytest.fixture(autouse=True)
def mixed(project):
    project.write("train.jsonl", as_json(MIXED))


@pytest.mark.parametrize("splitting", [False, True])
def test_packed_loss_and_gradients_equal_a_plain_loop(project, splitting):
    reference = Reference(project.model, do_image_splitting=splitting)
    (loss := reference.loss(MIXED)).backward()
    losses, gradients = one_step(project.open(SFT, FULL, UNFROZEN, f"model.processor.do_image_splitting={splitting}"))
    assert losses["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients, gradients_of(reference.model))


@pytest.mark.parametrize("freeze", ["[vision, projector]", "[vision]", "[]", "[language, projector]"])
def test_lora_equals_pefts_own_layers(project, tmp_path, freeze):
    run = project.open(SFT, f"model.freeze={freeze}")
    model = load(run)
    model.adapters.save_pretrained(tmp_path / "adapter")
    reference = Reference(project.model)
    peft.PeftModel.from_pretrained(reference.model, tmp_path / "adapter", is_trainable=True)
    (loss := reference.loss(MIXED)).backward()
    losses, gradients = one_step(run, model)
    assert losses["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients, gradients_of(reference.model))


@pytest.mark.parametrize("tuning", [[FULL], []], ids=["full", "lora"])
@pytest.mark.parametrize(
    "setting", ["train.micro_batch_tokens=1", "train.micro_batch_tokens=150", "train.activation_checkpointing=true"]
)
def test_memory_settings_change_nothing(project, monkeypatch, tuning, setting):
    losses, gradients = one_step(project.open(SFT, UNFROZEN, *tuning))
    monkeypatch.setitem(model_module._LOGITS_AT_ONCE, "cpu", 1)
    other_losses, others = one_step(project.open(SFT, UNFROZEN, *tuning, setting))
    assert other_losses == pytest.approx(losses, rel=1e-5)
    assert_same_gradients(others, gradients)


def test_a_sample_does_not_see_its_neighbours(project):
    run = project.open(SFT)
    model = load(run)
    first, second, third, _ = map(model.renderer.render, samples_of(run))
    [_, after_one], [_, after_another] = model.hidden_states([first, second]), model.hidden_states([third, second])
    torch.testing.assert_close(after_one, after_another)


def test_no_padding_is_computed_and_the_head_sees_only_scored_positions(project, monkeypatch):
    monkeypatch.setitem(model_module._LOGITS_AT_ONCE, "cpu", 1)
    run = project.open(SFT)
    model, body, head = load(run), [], []
    model.decoder.norm.register_forward_hook(lambda _, inputs, output: body.append(output.shape[:2].numel()))
    model.head.register_forward_hook(lambda _, inputs, output: head.append(len(output)))
    one_step(run, model)
    supervised = list(map(Reference(project.model).supervised, MIXED))
    assert sum(body) == sum(places[-1] for places in supervised)
    assert sum(head) == sum(map(len, supervised)) > max(head)


@pytest.mark.parametrize("tuning", [[FULL], []], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_keeps_float32_masters_and_stays_close(project, tuning, precision):
    losses, gradients = one_step(project.open(SFT, UNFROZEN, *tuning))
    half_losses, halves = one_step(project.open(SFT, UNFROZEN, *tuning, f"model.dtype={precision}"))
    assert {gradient.dtype for gradient in halves.values()} == {torch.float32}
    assert half_losses == pytest.approx(losses, rel=0.01)
    assert 0 < relative_error(halves, gradients) < 0.1


def test_pictures_alone_can_train_with_text_rows_among_them(project):
    project.write("train.jsonl", [*plain_rows(2), {"question": "q", "answer": "a"}])
    project("train", SFT, FULL, "model.freeze=[vision, language]", "train.batch_size=1")
    assert sorted(line["grad_norm"] > 0 for line in project.lines("metrics.jsonl")) == [False] * 2 + [True] * 4


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 100))
def test_packs_keep_order_and_budget(costs, budget):
    groups = split_evenly(costs, int, budget)
    assert [cost for group in groups for cost in group] == costs
    assert all(sum(group) <= budget or len(group) == 1 for group in groups)
