import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from stillhouse.store import locate, s3_client
from tests.support.recipes import REMOTE
from tests.support.rows import plain_rows


def command(*arguments, cwd=None):
    launch = [sys.executable, "-m", "stillhouse_jobs", *map(str, arguments)]
    return subprocess.run(launch, capture_output=True, text=True, check=False, cwd=cwd)


def test_check_shows_the_supervised_tokens_and_loads_no_weights(project, monkeypatch):
    monkeypatch.delattr("stillhouse.models.loading.Pretrained._network")
    message = project("check")
    assert "10 usable rows, 10 with pictures, 10 with hints" in message
    assert "Plan: 6 steps" in message
    assert message.count("ASSISTANT:⟦ red<end_of_utterance>⟧") == 2


def test_the_version_is_the_projects(project):
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert project.command(["--version"]).strip() == declared


def test_status_follows_the_jobs(project):
    def states():
        return [line.split()[1].strip(",") for line in project("status").splitlines()[1:4]]

    assert states() == ["not", "not", "not"]
    project("collect")
    assert states() == ["done", "not", "not"]
    project("run")
    assert states() == ["done", "done", "done"]
    assert "differs" not in project("status", "model.dtype=auto")
    assert "train.lr was 0.01 and is now 0.5" in project("status", "train.lr=0.5")
    assert "training files" not in project("status")
    assert "training files" in project("status", "data.train=[train.jsonl, eval.jsonl]")


def test_without_held_out_rows_a_run_ends_after_training(project):
    project("run", "data.eval=null")
    assert project.weights()
    assert not (project.run_folder() / "report.json").exists()


@pytest.mark.parametrize("job", ["check", "run"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epocs=1", "Did you mean 'epochs'?"),
        ("data.train.0.path=absent.parquet", "data.train.0.path: found no"),
        ("data.eval.0.columns.answer=label", "data.eval.0.columns.answer"),
        ("data.train=.", "which data.eval holds out"),
        ("data.max_length=20", "data.max_length is 20"),
        ("model.path=./absent", "has no config.json"),
        ("model.processor.do_image_spliting=true", "Did you mean 'do_image_splitting'?"),
        ("model.processor.do_image_splitting=maybe", "do_image_splitting"),
        ("model.processor.max_image_size={longest_edge: 16}", "image_seq_len"),
        ("model.lora.targets=[qproj]", "Did you mean 'q_proj'?"),
        ("store=train.jsonl", "Cannot write"),
        ("store=s3:/bucket", "starts with s3://"),
        ("store=~store/x", "starts with ~/"),
        ("store=${BUCKET}/x", "not expanded"),
        ("evaluate.gate.min=60", "0.6"),
        ("store=gs://bucket", "gs:// addresses are not supported"),
    ],
)
def test_bad_input_is_found_before_any_work(project, job, setting, message):
    assert message in project(job, setting, expect=2)
    assert project.shards() == []


def test_columns_that_are_not_used_are_named(project):
    project.write("train.jsonl", [row | {"choices": ["a"], "year": 1} for row in plain_rows(2)])
    assert "not used: choices." in project("check", "data.train.0.columns={year: null}")


def test_a_model_without_a_chat_template_gets_mimic_its_format_and_a_warning(project, tmp_path):
    shutil.copytree(project.model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    output = project("check", f"model.path={tmp_path / 'bare'}")
    assert "has no chat template" in output
    assert "<fake_token_around_image>User:what is 0? GPT:⟦red<end_of_utterance>⟧" in output
    assert "without mentioning them:\n<fake_token_around_image>" in output


def test_a_real_process_exits_with_2_and_no_traceback(project):
    result = command(*project.arguments("run", "data.train=absent.jsonl"))
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1


def test_help_status_and_manifests_do_not_import_torch(project):
    project("run")
    for arguments in (["--help"], project.arguments("status"), project.arguments("manifests", *REMOTE)):
        launch = [sys.executable, "-X", "importtime", "-m", "stillhouse_jobs", *arguments]
        imports = subprocess.run(launch, capture_output=True, text=True, check=True).stderr
        assert not {"torch", "boto3", "kubernetes"} & {line.split()[-1] for line in imports.splitlines()}


@pytest.mark.release
def test_the_demo_draws_its_data_and_runs(tiny, tmp_path):
    result = command("demo", "--set", f"model.path={tiny}", "--set", "train.epochs=1", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Accuracy" in result.stdout
    assert result.stdout.splitlines()[-1] == f"Report: {tmp_path}/stillhouse-demo/store/runs/demo/report.html"
    images = tmp_path / "stillhouse-demo/squares/images"
    train, held_out = ({file.read_bytes() for file in images.glob(f"{split}-*")} for split in ("train", "eval"))
    assert held_out
    assert not train & held_out


def test_the_demo_leaves_another_recipe_alone(project):
    before = project.recipe.read_text()
    assert command("demo", project.folder).returncode == 2
    assert project.recipe.read_text() == before


@pytest.mark.cluster
def test_data_model_cache_and_store_on_s3_give_the_same_result(project, bucket):
    project.write("train.parquet", plain_rows(10))
    project("run", "data.train=train.parquet")
    root = locate(bucket)
    for file in project.model.iterdir():
        (root / f"model/{file.name}").upload(file)
    for name in ("train.parquet", "eval.jsonl"):
        (root / name).upload(project.folder / name)
    places = {"store": "store", "model.path": "model", "data.train": "train.parquet", "data.eval": "eval.jsonl"}
    settings = [f"{key}={bucket}/{name}" for key, name in (places | {"cache.path": "features"}).items()]
    for job in ("check", "collect", "train", "evaluate", "status"):
        message = project(job, *settings)
    assert "evaluate: done" in message
    assert json.loads((root / "store/runs/test/report.json").read())["metrics"] == project.report()["metrics"]
    assert not [entry for entry in root.list() if b"testsecret" in entry.path.read()]


@pytest.mark.cluster
@pytest.mark.parametrize("job", ["check", "run", "status"])
def test_a_wrong_credential_is_one_message(project, bucket, monkeypatch, job):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    s3_client.connect.cache_clear()
    message = project(job, f"store={bucket}", expect=2)
    assert "AWS_SECRET_ACCESS_KEY" in message
    assert "hunter2" not in message
