import hashlib
import json
import shutil
import signal
import threading
from functools import partial

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from stillhouse.engine import checkpoints, snapshot
from stillhouse.engine.commits import committed_steps
from stillhouse.engine.optimizer import Optimizer
from stillhouse.store import locate, s3_client
from tests.support.ranks import Hook, send

SFT = "objective.kind=sft"
STEP = "stillhouse.engine.optimizer.Optimizer.step"
KEEP_ALL = "train.keep_checkpoints=99"


def saved_steps(project, name="test"):
    return committed_steps(locate(str(project.run_folder(name) / "checkpoints")))


def files_of(project, step, name="test"):
    folder = project.run_folder(name) / f"checkpoints/step-{step:09d}"
    commit = json.loads((folder / "commit.json").read_text())
    return {folder / commit["attempt"] / file: digest for file, digest in commit["sha256"].items()}


def state_of(project, step, name="test"):
    return load_file(next(file for file in files_of(project, step, name) if file.name == "state.safetensors"))


@pytest.fixture
def patient(monkeypatch):
    """However busy the machine is, no checkpoint is put off."""
    monkeypatch.setattr("stillhouse.engine.saver._SECONDS_FOR_THE_LAST_UPLOAD", 60)


@pytest.mark.parametrize(
    ("setting", "steps"),
    [("checkpoint_steps=4", [4, 6]), ("checkpoint_epochs=1", [3, 6]), ("checkpoint_minutes=1e-9", [1, 2, 3, 4, 5, 6])],
)
def test_by_steps_epochs_or_time(project, patient, setting, steps):
    project("train", SFT, KEEP_ALL, f"train.{setting}")
    assert saved_steps(project) == steps


@pytest.mark.ranks
def test_training_goes_on_during_an_upload_which_holds_its_own_step(project, monkeypatch):
    project.stopped(Hook(STEP, partial(send, signal.SIGTERM), call=2), "train", SFT, "name=stopped")
    steps, released, write, step = [], threading.Event(), checkpoints.write_state, Optimizer.step

    def counted(*arguments):
        steps.append(None)
        if len(steps) == 6:
            released.set()
        return step(*arguments)

    monkeypatch.setattr(Optimizer, "step", counted)
    monkeypatch.setattr(checkpoints, "write_state", lambda *arguments: released.wait(30) and write(*arguments))
    project("train", SFT, KEEP_ALL, "train.checkpoint_steps=2")
    assert saved_steps(project) == [2, 6]  # One is in flight at a time.
    torch.testing.assert_close(state_of(project, 2), state_of(project, 2, "stopped"), rtol=0, atol=0)
    assert len(next(file for file in files_of(project, 2) if "metrics" in file.name).read_text().splitlines()) == 2


def test_without_room_for_a_copy_training_waits_instead(project, monkeypatch):
    monkeypatch.setattr(snapshot, "memory_for_each", lambda *_: 1)
    monkeypatch.delattr(snapshot.Snapshot, "reserve")
    assert "training waits for each checkpoint" in project("train", SFT, KEEP_ALL, "train.checkpoint_steps=2")
    assert saved_steps(project) == [2, 4, 6]


@pytest.mark.parametrize(("count", "nodes", "kind"), [(3, 1, "replicated"), (3, 1, "sharded"), (4, 2, "hybrid")])
@pytest.mark.ranks
def test_ranks_store_each_value_once_and_a_damaged_file_of_any_falls_back(project, count, nodes, kind):
    settings = [SFT, f"train.parallelism={kind}", "train.checkpoint_epochs=1"]
    project.ranks(count, "train", *settings, nodes=nodes)
    files, expected = files_of(project, 6), {name: weight.clone() for name, weight in project.weights().items()}
    assert all(hashlib.sha256(file.read_bytes()).hexdigest() == digest for file, digest in files.items())
    states = [load_file(file) for file in files if file.suffix == ".safetensors"]
    assert len(states) >= count
    assert sum(tensor.numel() for state in states for tensor in state.values() if tensor.ndim) == 3 * 4096
    assert all("lora_" in name for state in states for name in state)

    victim = max(file for file in files if file.name.endswith(f"-{count - 1}.safetensors"))
    victim.write_bytes(victim.read_bytes()[:-4] + b"oops")
    shutil.rmtree(project.run_folder() / "model")
    output = project.ranks(count, "train", *settings, nodes=nodes)
    assert output.count("step 6 is damaged") == output.count("Continuing after step 3.") == 1
    torch.testing.assert_close(project.weights(), expected, rtol=0, atol=0)
    assert not victim.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: b"\xff" * 9 + data[9:], lambda data: data.replace(b"weights/", b"wrights/", 1), None],
    ids=["empty", "header length", "a name", "missing"],
)
def test_when_the_only_checkpoint_is_damaged_training_starts_again_from_untouched_weights(project, damage):
    project("train", SFT)
    expected = {name: weight.clone() for name, weight in project.weights().items()}
    [file] = project.run_folder().rglob("state.safetensors")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    shutil.rmtree(project.run_folder() / "model")
    assert "step 6 is damaged" in project("train", SFT)
    torch.testing.assert_close(project.weights(), expected, rtol=0, atol=0)


def test_abandoned_uploads_go_once_a_later_step_is_committed(project, store):
    place = store / "runs/test/checkpoints"
    for step in (2, 6, 9):
        (place / f"step-{step:09d}/dead/metrics.jsonl").write(b"")
        unfinished = place / f"step-{step:09d}/dead/state.safetensors"
        if on_s3 := str(store).startswith("s3:"):
            s3_client.connect().client.create_multipart_upload(Bucket=store.bucket, Key=unfinished.key)
        else:
            unfinished.path.with_name(".0.partial").touch()
    project("train", SFT, f"store={store}")
    assert {entry.path.below(place)[:14] for entry in place.list() if "dead" in str(entry.path)} == {"step-000000009"}
    left = []
    place.discard_unfinished(lambda folder: left.append(folder.below(place)))
    assert [folder for folder in left if folder.endswith("dead")] == ["step-000000009/dead"]
    assert on_s3 or not (place.path / "step-000000002").exists()


@pytest.mark.cluster
def test_after_a_long_outage_the_job_exits_restartably_and_goes_on_later(project, proxy, bucket):
    settings = [SFT, f"store={bucket}", "train.checkpoint_steps=3"]
    proxy.on_request = lambda _, path: "reset" if "step-000000006" in path else None
    project.ranks(2, "train", *settings, expect=128, STILLHOUSE_STORE_PATIENCE=0)
    proxy.on_request = lambda *_: None
    assert "Continuing after step 3." in project("train", *settings)


def test_a_checkpoint_without_a_binding_or_unused_moments_continues_on_any_ranks(project):
    """As earlier releases wrote it: no checkpoints/recipe.yaml, fewer settings, and moments only once used."""
    settings = [SFT, "model.freeze=[vision]", "train.eps=1e-4"]
    project.write("train.jsonl", [{"question": str(number), "answer": "red"} for number in range(10)])
    project("train", *settings, "name=undisturbed")
    project.stopped(Hook(STEP, partial(send, signal.SIGTERM), call=3), "train", *settings)
    (project.run_folder() / "checkpoints/recipe.yaml").unlink()
    record = yaml.safe_load((project.run_folder() / "recipe.yaml").read_text())
    record["train"] = {key: record["train"][key] for key in ("epochs", "batch_size", "lr", "eps")}
    (project.run_folder() / "recipe.yaml").write_text(yaml.safe_dump(record))
    [file] = project.run_folder().rglob("state.safetensors")
    state = {k: v.clone() for k, v in load_file(file).items() if k.startswith("weights/") or "connector" not in k}
    save_file(state, file)
    digests = {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in file.parent.iterdir()}
    commit = {"format_version": 1, "step": 3, "attempt": file.parent.name, "sha256": digests}
    (file.parents[1] / "commit.json").write_text(json.dumps(commit))

    assert "train.lr was 0.01" in project("train", *settings, "train.lr=0.5", expect=2)
    assert "Continuing after step 3." in project.ranks(2, "train", *settings, "train.parallelism=sharded")
    torch.testing.assert_close(project.weights(), project.weights("undisturbed"), rtol=0, atol=2e-5)
