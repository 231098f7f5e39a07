"""Traces and the loss against dense distillation in plain transformers."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.objectives.distill.loss import divergence
from tests.support.reference import Reference, kl, with_hints
from tests.support.rows import MIXED, as_json
from tests.support.training import assert_same_gradients, gradients_of, one_step, relative_error

FULL = ("model.lora=null", "model.freeze=[]")


@pytest.fixture(autouse=True)
def mixed(project):
    project.write("train.jsonl", as_json(MIXED))


def sensitivity(teacher, row):
    hinted, plain = teacher.log_probs(with_hints(row)), teacher.log_probs(row)
    return kl(hinted, plain) if with_hints(row) is not row else torch.ones(len(plain))


@torch.no_grad()
def test_traces_hold_the_teachers_distribution(project, larger):
    project("collect", f"objective.teacher={larger}", "objective.temperature=3")
    teacher = Reference(larger)
    for row, trace in zip(MIXED, pq.read_table(project.shards()[0]).to_pylist(), strict=True):
        top, ids = teacher.log_probs(with_hints(row)).topk(24)
        tails = [(1 - teacher.log_probs(with_hints(row), t).exp().gather(1, ids).sum(1)).log() for t in (1, 2, 3)]
        assert trace["targets"] == teacher.scored(row)[1].tolist()
        assert trace["ids"] == ids.flatten().tolist()
        np.testing.assert_allclose(trace["log_probs"], top.flatten(), rtol=1e-3)
        np.testing.assert_allclose(trace["log_tail"], torch.stack(tails, 1).flatten(), rtol=1e-3)
        np.testing.assert_allclose(trace["weights"], sensitivity(teacher, row), rtol=1e-3, atol=1e-5)


def dense(p, q):
    return kl(p, q)


def bucketed(p, q, k=24):
    ids = p.topk(k).indices
    p, q = (side.exp().gather(1, ids) for side in (p, q))
    p, q = (torch.cat([side, 1 - side.sum(1, keepdim=True)], 1) for side in (p, q))
    return kl(p.log(), q.log())


def published(p, q, k=256):
    top, ids = p.topk(k)
    return kl(top.log_softmax(1), q.gather(1, ids))


@pytest.mark.parametrize("own_teacher", [True, False])
@pytest.mark.parametrize(
    ("formula", "temperature", "settings"),
    [
        (dense, 1, ["objective.top_k=1000"]),
        (dense, 2, ["objective.top_k=1000"]),
        (bucketed, 1, []),
        (bucketed, 1.5, ["objective.weighting=uniform"]),
        (published, 2, ["objective.tail=drop", "objective.top_k=256"]),
    ],
)
def test_loss_and_gradients_equal_the_formula(project, larger, own_teacher, formula, temperature, settings):
    teacher, student = Reference(project.model if own_teacher else larger), Reference(project.model)
    terms = []
    for row in MIXED:
        with torch.no_grad():
            p, weights = teacher.log_probs(with_hints(row), temperature), sensitivity(teacher, row)
        weights = torch.ones_like(weights) if "objective.weighting=uniform" in settings else weights
        terms.append(temperature**2 * (weights * formula(p, student.log_probs(row, temperature))).sum() / weights.sum())
    kd, ce = torch.stack(terms).mean(), student.loss(MIXED)
    (0.1 * ce + 0.5 * kd).backward()

    settings = [*FULL, *settings, f"objective.temperature={temperature}", "objective.ce_weight=0.1"]
    settings += [] if own_teacher else [f"objective.teacher={larger}"]
    project("collect", *settings)
    losses, gradients = one_step(project.open(*settings))
    # Traces are float16, which has about three digits.
    assert losses == pytest.approx({"loss": (0.1 * ce + 0.5 * kd).item(), "ce": ce.item(), "kd": kd.item()}, rel=1e-3)
    assert relative_error(gradients, gradients_of(student.model)) < 2e-3


def test_the_split_of_a_step_changes_nothing(project):
    project("collect")
    losses, gradients = one_step(project.open(*FULL))
    split_losses, split = one_step(project.open(*FULL, "train.micro_batch_tokens=1"))
    assert split_losses == pytest.approx(losses, rel=1e-5)
    assert_same_gradients(split, gradients)


def test_a_student_equal_to_its_teacher_gets_no_gradient(project):
    def norm(*settings):
        project("collect", *settings)
        losses, gradients = one_step(project.open(*FULL, "objective.ce_weight=0", *settings))
        return losses["kd"], torch.nn.utils.get_total_norm(gradients.values())

    _, with_a_gap = norm()
    project.write("train.jsonl", as_json([{k: v for k, v in row.items() if "teacher" not in k} for row in MIXED]))
    loss, equal = norm()
    assert abs(loss) < 1e-5
    assert equal < 2e-3 * with_a_gap  # What rounding the traces to float16 leaves.
    assert norm("objective.tail=drop")[1] > 100 * equal  # The published form does pull such a student.


@given(st.integers(1, 50), st.sampled_from([0.5, 1, 2]), st.sampled_from([1, 10, 60]), st.integers(0, 99))
def test_the_divergence_is_finite_and_at_most_the_dense_one(k, temperature, spread, seed):
    teacher, student = spread * torch.randn(
        2, 4, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )
    top, ids = teacher.log_softmax(-1).topk(k)
    p = (teacher / temperature).log_softmax(-1)
    tail = p.scatter(1, ids, -torch.inf).logsumexp(1)
    values = divergence(student.requires_grad_(), ids, top, tail, temperature)
    limit = temperature**2 * kl(p, (student / temperature).log_softmax(-1))
    assert ((values > -1e-9) & (values < limit + 1e-9)).all()
    assert torch.autograd.grad(values.sum(), student)[0].isfinite().all()
    same = divergence(teacher.requires_grad_(), ids, top, tail, temperature)
    assert torch.autograd.grad(same.sum(), teacher)[0].abs().max() < 1e-9
