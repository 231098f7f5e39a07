import json

import pytest
import torch

from stillhouse.evaluation.diagnosis import verdict
from tests.support.reference import Reference, kl, with_hints
from tests.support.rows import MIXED, as_json


@torch.no_grad()
def test_the_figures_equal_dense_ones_for_each_source(project):
    project.write("a.jsonl", as_json(MIXED[:2]))
    project.write("b.jsonl", as_json(MIXED[2:]))
    output = project("diagnose", "data.train=[a.jsonl, b.jsonl]")
    reference, report = Reference(project.model), json.loads((project.run_folder() / "diagnosis.json").read_text())
    shifts = [kl(reference.log_probs(with_hints(row)), reference.log_probs(row)) for row in MIXED[:3]]
    for figures, own in [
        (report["metrics"], shifts),
        (report["sources"]["a"], shifts[:2]),
        (report["sources"]["b"], shifts[2:]),
    ]:
        values = torch.cat(own)
        expected = {"rows": len(own), "mean": values.mean(), "median": values.quantile(0.5), "maximum": values.max()}
        assert {name: figures[name] for name in expected} == pytest.approx(
            {k: float(v) for k, v in expected.items()}, rel=1e-3
        )
    page = (project.run_folder() / "diagnosis.html").read_text()
    assert page.count("<mark ") == len(torch.cat(shifts))
    assert "<answer>" not in page
    assert ">a: The " in page
    assert "The hints move the teacher" in output
    assert "train:    not started" in project("status", "data.train=[a.jsonl, b.jsonl]")


def test_rows_without_an_answer_get_a_drawn_one_and_rows_without_hints_are_refused(project):
    project.write("train.jsonl", [{"question": f"what is {n}?", "teacher_text": "red"} for n in range(9)])
    project("diagnose --rows 4", "objective={kind: on_policy, max_new_tokens: 3}")
    assert (project.run_folder() / "diagnosis.html").read_text().count("<mark ") == 12
    project.write("train.jsonl", [{"question": "what?", "answer": "red"}])
    assert "nothing to diagnose" in project("diagnose", expect=2)
    assert "has no teacher" in project("diagnose", "objective.kind=sft", expect=2)


def test_wording_alone_is_not_enough():
    figures = [
        {"answer_mean": moved, "answer_beyond_noise": beyond} for moved, beyond in [(0.01, 1), (1, 0.01), (1, 1)]
    ]
    assert [verdict(each)[0] for each in figures] == [False, False, True]
