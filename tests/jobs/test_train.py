import shutil
import signal
from functools import partial

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from benchmarks.random_model import save_random_model
from tests.support.ranks import Hook, send_once_there
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json, plain_rows

SFT = "objective.kind=sft"
RESUMABLE = ("model.lora.dropout=0.2", "train.checkpoint_steps=2")
STEP = "stillhouse.engine.optimizer.Optimizer.step"


def assert_equals_an_undisturbed_run(project):
    project("train", *RESUMABLE, "name=undisturbed")
    torch.testing.assert_close(project.weights(), project.weights("undisturbed"), rtol=0, atol=0)
    ours, theirs = (
        [(m["step"], m["loss"]) for m in project.lines("metrics.jsonl", n)] for n in ("test", "undisturbed")
    )
    assert ours == theirs
    assert [step for step, _ in ours] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("method", "call", "about", "number", "code", "resumed"),
    [
        (STEP, 3, "", signal.SIGTERM, 143, 3),
        (STEP, 4, "", signal.SIGKILL, -9, 2),
        ("stillhouse.store.folder.LocalPath.create", 2, "commit.json", signal.SIGKILL, -9, 2),
        ("stillhouse.store.folder.LocalPath.upload", 1, "model/config.json", signal.SIGKILL, -9, 6),
    ],
    ids=["terminated", "killed in a step", "killed in a save", "killed in the export"],
)
def test_a_stopped_job_ends_with_the_same_model(project, method, call, about, number, code, resumed):
    project("collect")
    stop = partial(send_once_there, number, project.run_folder(), "checkpoints/*/commit.json")
    assert project.stopped(Hook(method, stop, call, about=about), "train", *RESUMABLE) == code
    assert f"checkpoint at step {resumed}" in project("status")
    assert "holds no trained model" in project("evaluate", expect=2)
    assert f"Continuing after step {resumed}." in project("train", *RESUMABLE)
    assert_equals_an_undisturbed_run(project)
    assert "Nothing to train" in project("train", *RESUMABLE)


def test_old_checkpoints_go_and_a_damaged_one_falls_back(project):
    project("collect")
    project("train", *RESUMABLE)
    checkpoints = sorted(project.run_folder().glob("checkpoints/*/*/state.safetensors"))
    assert [file.parents[1].name for file in checkpoints] == ["step-000000004", "step-000000006"]
    assert all("lora_" in name for name in load_file(checkpoints[0]))
    checkpoints[1].write_bytes(checkpoints[1].read_bytes()[:-4] + b"oops")
    shutil.rmtree(project.run_folder() / "model")
    message = project("train", *RESUMABLE)
    assert "step 6 is damaged" in message
    assert "Continuing after step 4." in message
    assert_equals_an_undisturbed_run(project)


def test_a_damaged_export_is_written_again(project):
    project("train", SFT)
    weights = {name: tensor.clone() for name, tensor in project.weights().items()}
    (project.run_folder() / "model/model.safetensors").unlink()
    project("run", SFT)
    torch.testing.assert_close(project.weights(), weights, rtol=0, atol=0)


def test_a_setting_that_would_change_the_result_is_refused_by_name(project, larger):
    project("run")
    project.write("other.jsonl", plain_rows(10, first=1))
    for setting, key in {
        "train.lr=0.5": "train.lr was 0.01 and is now 0.5",
        "train.epochs=3": "train.epochs",
        "model.lora.rank=8": "model.lora.rank",
        "model.dtype=bfloat16": "model.dtype",
        "objective.top_k=5": "objective.top_k",
        SFT: "objective.kind",
        f"model.path={larger}": "model.path",
        f"objective.teacher={larger}": "objective.teacher",
        "data.train=other.jsonl": "data.train",
        "data.train.0.limit=8": "data.train.0.limit",
    }.items():
        assert key in project("run", setting, expect=2)


def test_other_paths_to_the_same_bytes_and_settings_without_effect_are_accepted(project, tmp_path):
    project("run")
    shutil.copytree(project.model, tmp_path / "moved")
    shutil.copy(project.folder / "train.jsonl", tmp_path / "moved.jsonl")
    moved = [f"model.path={tmp_path / 'moved'}", f"data.train={tmp_path / 'moved.jsonl'}"]
    free = ["cluster.nodes=4", "train.micro_batch_tokens=50", "train.checkpoint_steps=1", "model.dtype=auto"]
    message = project("run", *moved, *free)
    assert "Nothing to train" in message
    assert "Nothing to evaluate" in message


def test_the_stored_recipe_is_resolved_and_runs(project):
    project("train", SFT, "model.dtype=auto")
    project.recipe = project.run_folder() / "recipe.yaml"
    stored = yaml.safe_load(project.recipe.read_text())
    assert stored["model"]["dtype"] in ("bfloat16", "float32")
    assert [file["path"] for file in stored["resolved"]["files"]] == [str(project.folder / "train.jsonl")]
    assert "Nothing to train" in project("train")


def test_a_name_with_inputs_follows_settings_and_data(project):
    def runs(*settings):
        project("run", "name=a-{inputs}", "data.eval=null", *settings)
        return len(list(project.store.glob("runs/a-*/model")))

    assert [runs(), runs("train.checkpoint_steps=1"), runs("train.lr=0.02")] == [1, 1, 2]
    project.write("train.jsonl", plain_rows(11))
    assert runs() == 3
    assert "train:    done" in project("status", "name=a-{inputs}")


@pytest.mark.parametrize("settings", [["model.lora=null"], [], ["model.freeze=[]"]], ids=["full", "lora", "all groups"])
def test_the_export_loads_in_plain_transformers_and_gives_the_same_answers(project, settings):
    project.write("mixed.jsonl", as_json(MIXED))
    data = "data={train: mixed.jsonl, eval: mixed.jsonl}"
    project("run", SFT, data, "train.epochs=8", "model.processor.do_image_splitting=true", *settings)
    loaded = [Reference(project.run_folder() / "model")]
    if "model.lora=null" not in settings:
        loaded.append(Reference(project.model, do_image_splitting=True))
        peft.PeftModel.from_pretrained(loaded[1].model, project.run_folder() / "adapter")
    metrics = project.report()["metrics"]
    assert metrics["trained"]["loss"] < metrics["base"]["loss"] - 0.5
    for reference in loaded:
        answers = [reference.tokenizer.decode(reference.generate(row, 6), skip_special_tokens=True) for row in MIXED]
        assert [line["trained"]["output"] for line in project.lines("predictions.jsonl")] == [
            a.strip() for a in answers
        ]
        assert reference.loss(MIXED).item() == pytest.approx(metrics["trained"]["loss"], rel=1e-4)


def test_a_model_with_a_missing_tensor_is_refused(project, tmp_path):
    file = save_random_model(tmp_path / "partial") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "connector" not in name}, file)
    assert "connector" in project("train", SFT, f"model.path={file.parent}", expect=2)
