"""Models with their published weights."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText

from benchmarks.workloads import one_tile
from tests.families.checks import Case, assert_same_answers, assert_same_logits
from tests.support.products import quick_bfloat16
from tests.support.reference import Reference, kl, with_hints
from tests.support.rows import MIXED, as_json
from tests.support.training import samples_of

pytestmark = pytest.mark.release

SMALL, LARGE = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"
SETTINGS = (f"model.path={SMALL}", "model.processor.do_image_splitting=false")
ROWS = MIXED[:2]


@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_transformers_own(project):
    project.write("train.jsonl", as_json(ROWS))
    reference = Reference(SMALL, do_image_splitting=False)
    exact = torch.cat([reference.log_probs(row) for row in ROWS])
    reference.model = AutoModelForImageTextToText.from_pretrained(SMALL, dtype=torch.bfloat16)
    with quick_bfloat16():
        stock = torch.cat([reference.scored(row)[0].float().log_softmax(-1) for row in ROWS])
    run = project.open(*SETTINGS, "objective.kind=sft")
    errors = {}
    for precision in ("float32", "bfloat16"):
        model = run.student.load(precision, run.cache)
        states = model.hidden_states(list(map(model.renderer.render, samples_of(run))))
        with quick_bfloat16():
            errors[precision] = kl(exact, model.log_probs(torch.cat(list(states)))).mean()
    assert errors["float32"] < 1e-5
    assert errors["bfloat16"] < 2 * kl(exact, stock).mean()


def test_the_500m_model_teaches_the_256m_one(project):
    project.write("train.jsonl", as_json(ROWS))
    training = ["train.epochs=2", "train.lr=1e-4", "objective.ce_weight=0", "evaluate.max_new_tokens=2"]
    processor = one_tile(256)  # The other tests here have the published size.
    student = f"model.path={SMALL}", f"model.processor={json.dumps(processor)}"
    project("run", *student, f"objective.teacher={LARGE}", "data.eval=train.jsonl", *training)
    metrics = project.report()["metrics"]
    with torch.no_grad():
        expected = Reference(LARGE, **processor).loss(list(map(with_hints, ROWS))).item()
    assert metrics["teacher"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert metrics["trained"]["kl_closed"] > 0


@pytest.mark.parametrize(
    ("family", "name", "processor"),
    [
        ("idefics3", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", {"do_image_splitting": False}),
        ("qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct", {}),
        ("gpt2", "distilbert/distilgpt2", {}),
    ],
    ids=["SmolVLM2", "SmolLM2", "DistilGPT2"],
)
@torch.no_grad()
def test_other_published_models_match_transformers(project, family, name, processor):
    case = Case(family, name, project, processor, ROWS)
    assert "tensors match the model" in project("check", *case.settings)
    assert_same_logits(case, tolerance=1e-3)
    assert_same_answers(case)
