"""The comparison with the promoted model, the pointer, rolling back and answering."""

import json
import shutil

import numpy as np
import pytest
import torch

from stillhouse.evaluation.markdown import render_markdown
from stillhouse.evaluation.paired import Paired
from stillhouse.evaluation.promotion import Promotions
from stillhouse.store import locate
from tests.support.reference import Reference
from tests.support.rows import IMAGE, chat, png, text

COMMON = ["objective.kind=sft", "evaluate.promote_to=best", "evaluate.gate={metric: loss, max: 99}"]
WEAK, FAIR, GOOD = (
    [*COMMON, f"name={name}", f"train.epochs={n}"] for name, n in (("weak", 1), ("fair", 3), ("good", 9))
)


def history(project):
    pointer = json.loads((project.store / "models/best/current.json").read_text())
    assert pointer["model"] == f"runs/{pointer['history'][-1]['run']}/model"
    return [f"{event['action']} {event['run']}" for event in pointer["history"]]


def differences(first, second):
    paired = Paired()
    for pair in zip(first, second, strict=True):
        paired.add(*({"accuracy": (value > 0, 1), "parse_rate": (1, 1), "loss": (2.0 * value, 2)} for value in pair))
    return paired.differences()


def test_the_interval_is_that_of_the_differences_row_by_row():
    numbers = np.random.RandomState(0)
    hardness, gaps = numbers.normal(0, 5, 2000), numbers.normal(0.02, 0.1, 2000)
    found = differences(hardness + gaps, hardness)
    for metric, values in {"loss": gaps, "accuracy": (hardness + gaps > 0) * 1.0 - (hardness > 0)}.items():
        margin = 1.96 * values.std() / np.sqrt(len(values))
        assert found[metric]["difference"] == pytest.approx(values.mean())
        assert found[metric]["interval"] == pytest.approx(
            [values.mean() - margin, values.mean() + margin], abs=margin / 5
        )
    assert found["loss"]["interval"][0] > 0  # Unpaired, the rows' hardness would drown it.


def test_a_worse_model_is_not_promoted_until_its_rival_is_rolled_back(project):
    project("run", *WEAK)
    assert "against the promoted weak" in project("run", *GOOD)
    assert ": worse." in project("run", *FAIR, expect=3)
    assert "Nothing to evaluate" in project("evaluate", *FAIR, expect=3)
    assert history(project) == ["promote weak", "promote good"]
    assert project.report("fair")["metrics"]["promoted"] == project.report("good")["metrics"]["trained"]

    assert "best is now weak" in project("rollback", *COMMON)
    project("evaluate", *FAIR)
    assert history(project)[2:] == ["rollback weak", "promote fair"]
    project("rollback --to good", *COMMON)
    assert "Promoted to best: good" in project("status", *GOOD)
    assert "never promoted" in project("rollback --to god", *COMMON, expect=2)


def test_repeating_evaluate_never_undoes_a_rollback(project):
    assert "Nothing has been promoted" in project("rollback", *COMMON, expect=2)
    project("run", *WEAK)
    project("run", *GOOD)
    project("rollback", *COMMON)
    assert "Nothing to evaluate" in project("run", *GOOD)
    assert "the pointer stays" in project("evaluate", *GOOD, "evaluate.max_new_tokens=5")
    (project.run_folder("good") / "report.json").unlink()
    project.ranks(2, "evaluate", *GOOD)
    assert history(project) == ["promote weak", "promote good", "rollback weak"]
    assert "none is before it" in project("rollback", *COMMON, expect=2)


@pytest.mark.parametrize(("rule", "epochs", "code"), [("not_worse", 3, 0), ("better", 3, 3), ("always", 1, 0)])
def test_what_it_takes_to_replace_a_model(project, rule, epochs, code):
    project("run", *FAIR)
    project("run", *COMMON, f"train.epochs={epochs}", f"evaluate.promote_if={rule}", expect=code)
    assert len(history(project)) == (1 if code else 2)


def test_a_model_that_is_promoted_meanwhile_is_compared_with_and_not_overwritten(project, monkeypatch):
    project("run", *WEAK)
    project("train", *GOOD)
    original = Promotions.promote

    def overtaken(self, *arguments):
        monkeypatch.setattr(Promotions, "promote", original)
        assert Promotions(locate(str(project.store)), "best").promote("good", "runs/good/model", "", {})
        return original(self, *arguments)

    monkeypatch.setattr(Promotions, "promote", overtaken)
    assert "against the promoted good" in project("run", *FAIR, expect=3)
    assert history(project) == ["promote weak", "promote good"]


def test_a_pointer_without_a_history_starts_one(project):
    project("run", *WEAK)
    pointer = project.store / "models/best/current.json"
    pointer.write_text(json.dumps({k: v for k, v in json.loads(pointer.read_text()).items() if k != "history"}))
    project("run", *GOOD)
    project("rollback", *COMMON)
    assert history(project) == ["promote weak", "promote good", "rollback weak"]
    shutil.rmtree(project.run_folder("weak"))
    assert "is gone" in project("run", *FAIR, expect=2)


def test_other_weights_never_take_a_promoted_models_place(project):
    assert "This model is promoted to best." in project("run", *WEAK)
    shutil.rmtree(project.run_folder("weak"))
    assert "points at an earlier run named weak" in project("run", *WEAK, "train.seed=1", expect=2)
    project("run", *GOOD, "evaluate.promote_if=always")
    project("train", *WEAK, "train.seed=1")
    assert "no longer the model that was promoted" in project("rollback", *COMMON, expect=2)
    assert "not promoted any more: best is good" in project("evaluate", *WEAK, "train.seed=1", expect=3)


def test_a_run_keeps_the_promoted_model_that_it_started_from(project, larger):
    start = "model.start_from=best"
    assert "Nothing is promoted to best yet" in project("run", *WEAK, start)
    assert "Starting from the promoted weak" in project("train", *FAIR, start)
    expected = {name: weight.clone() for name, weight in project.weights("fair").items()}
    project("train", *FAIR, "name=by-path", f"model.path={project.run_folder('weak') / 'model'}")
    torch.testing.assert_close(project.weights("by-path"), expected, rtol=0, atol=0)

    project("run", *GOOD)
    shutil.rmtree(project.run_folder("fair") / "model")
    project("train", *FAIR, start)
    torch.testing.assert_close(project.weights("fair"), expected, rtol=0, atol=0)
    assert "comes from another model.path" in project("train", *COMMON, start, f"model.path={larger}")


def test_predict_answers_as_plain_transformers_with_whichever_model_is_named(project):
    (picture := project.folder / "picture.png").write_bytes(png(3))
    row = {"messages": chat(("user", [IMAGE, text("what is 3?")]), ("assistant", [text("")])), "images": [png(3)]}

    def answer(model, *options, expect=0):
        question = ["-q", "what is 3?", "-i", str(picture), "--max-new-tokens", "6"]
        project.command(["predict", str(model), *question, *options], expect=expect)
        return project.answer.strip()

    answer(project.recipe, "--set", COMMON[1], expect=2)
    project("run", *WEAK)
    project("run", *GOOD)
    expected = {}
    for name in ("weak", "good"):
        reference = Reference(project.run_folder(name) / "model")
        expected[name] = reference.tokenizer.decode(reference.generate(row, 6), skip_special_tokens=True).strip()
    assert expected["weak"] != expected["good"]
    assert answer(project.recipe, "--set", COMMON[1]) == answer(project.store / "models/best") == expected["good"]
    assert answer(project.run_folder("weak")) == answer(project.run_folder("weak") / "model") == expected["weak"]
    project("rollback", *COMMON)
    assert answer(project.store / "models/best/current.json") == expected["weak"]


def test_names_stay_text_in_the_markdown_summary(project):
    sources = json.dumps([{"path": "eval.jsonl", "name": "a|b\n# [x](http://e) <img>"}, "train.jsonl"])
    project("run", "objective.kind=sft", f"data.eval={sources}")
    lines = render_markdown(project.report(), locate("/store"), []).splitlines()
    assert r"| a\|b \# \[x\](http\://e) \<img\> | base | trained |" in lines
