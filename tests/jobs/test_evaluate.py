import json
import re
from html.parser import HTMLParser

import pytest
import torch

from stillhouse.evaluation import examine
from tests.support.reference import Reference, kl, with_hints
from tests.support.rows import MIXED, as_json, plain_rows

SFT = "objective.kind=sft"


@torch.no_grad()
def test_figures_equal_plain_transformers(project, larger):
    project.write("eval.jsonl", as_json(MIXED))
    project("run", f"objective.teacher={larger}", "evaluate.batch_size=3")
    metrics, teacher = project.report()["metrics"], Reference(larger)
    hinted = list(map(with_hints, MIXED))
    assert metrics["teacher"]["loss"] == pytest.approx(teacher.loss(hinted).item(), rel=1e-5)
    outputs = [teacher.tokenizer.decode(teacher.generate(row, 6), skip_special_tokens=True).strip() for row in hinted]
    assert [line["teacher"]["output"] for line in project.lines("predictions.jsonl")] == outputs

    for role, folder in {"base": project.model, "trained": project.run_folder() / "model"}.items():
        student = Reference(folder)
        gaps = [kl(teacher.log_probs(with_hints(row)), student.log_probs(row)) for row in MIXED]
        after, inside = (len(student.tokenizer.encode(text)) for text in ("</answer>", "blue"))
        answers = [gaps[0][:-1], gaps[1][:-1], gaps[2][-1 - after - inside : -1 - after], gaps[3][:-1]]
        expected = [student.loss(MIXED), torch.cat(gaps).mean(), torch.cat(answers).mean()]
        assert [metrics[role][key] for key in ("loss", "kl", "answer_kl")] == pytest.approx(
            list(map(float, expected)), rel=1e-4
        )
    assert metrics["trained"]["kl_closed"] == pytest.approx(1 - metrics["trained"]["kl"] / metrics["base"]["kl"])


def test_accuracy_per_source_the_gate_and_promotion(project):
    project.write("train.jsonl", [row | {"answer": "red"} for row in plain_rows(10)])
    project.write("b.parquet", [{"question": "what is 1?", "answer": answer} for answer in ("Red.", "blue")])
    settings = [
        SFT,
        "model.lora=null",
        "train.epochs=8",
        "data.eval=[eval.jsonl, b.parquet]",
        "evaluate.promote_to=best",
    ]
    pointer = project.store / "models/best/current.json"

    assert "The gate failed: accuracy is 0.2857" in project("run", *settings, "evaluate.gate={min: 0.9}", expect=3)
    assert "The gate failed" in project("evaluate", *settings, "evaluate.gate={min: 0.9}", expect=3)
    assert not pointer.exists()
    sources = project.report()["sources"]
    assert {name: figures["trained"]["accuracy"] for name, figures in sources.items()} == {"eval": 0.2, "b": 0.5}
    assert len(project.lines("predictions.jsonl")) == 7

    assert "The gate passed" in project("evaluate", *settings, "evaluate.gate={min: 0.25}")
    assert json.loads(pointer.read_text())["model"] == "runs/test/model"


def test_distillation_without_cross_entropy_closes_held_out_kl(project, larger):
    project.write("train.jsonl", plain_rows(40))
    project("run", f"objective.teacher={larger}", "objective.ce_weight=0", "train.epochs=4")
    assert project.report()["metrics"]["trained"]["kl_closed"] > 0.3


def test_an_interrupted_evaluation_continues(project, monkeypatch):
    project.write("eval.jsonl", plain_rows(70, first=100))
    project("run")
    expected = project.report()["metrics"]
    (project.run_folder() / "report.json").unlink()
    for folder in (project.run_folder() / "results").iterdir():
        min(folder.iterdir(), key=lambda file: file.stat().st_size).unlink()
    batches, original = [], examine.generate
    monkeypatch.setattr(
        examine, "generate", lambda m, rows, *rest: batches.append(len(rows)) or original(m, rows, *rest)
    )
    project("evaluate")
    assert batches == [6, 6, 6]
    assert project.report()["metrics"] == expected


def test_any_model_can_be_scored_without_a_run(project, larger):
    project.write("eval.jsonl", as_json(MIXED))
    (project.folder / "train.jsonl").unlink()
    project(f"evaluate --model {larger}")
    [report] = project.run_folder().glob("scored/*/report.json")
    loss = json.loads(report.read_text())["metrics"]["model"]["loss"]
    assert loss == pytest.approx(Reference(larger).loss(MIXED).item(), rel=1e-5)
    assert not (project.run_folder() / "report.json").exists()


def test_text_from_the_data_stays_text_and_the_page_stands_alone(project):
    markup = '<script>alert(1)</script><img src="x" onerror="y">[/bold]\x1b[2J {{ 7 * 7 }}'
    rows = [row | dict.fromkeys(("id", "question", "answer", "teacher_text"), markup) for row in plain_rows(2)]
    project.write("eval.jsonl", rows)
    sources = json.dumps([{"path": "eval.jsonl", "name": markup}, "train.jsonl"])
    assert "\x1b" not in project("run", f"data.eval={sources}") + project("check", "data.train=eval.jsonl", "name=b")

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((project.run_folder() / "report.html").read_text())
    assert texts.count(markup) >= 6
    assert not {"script", "link", "iframe"} & {tag for tag, _ in tags}
    images = [dict(attributes) for tag, attributes in tags if tag == "img"]
    assert len(images) == 3 + 2 * 12  # The curves, and each row's picture and crop.
    assert all(re.match("data:image/", image["src"]) and "onerror" not in image for image in images)
