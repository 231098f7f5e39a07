"""One rank's trouble ends all of them, soon and with its cause."""

import json
import signal
import time
from functools import partial

import pytest
import torch

from stillhouse.engine.commits import committed_steps
from stillhouse.errors import InputError
from stillhouse.store import locate
from tests.support.ranks import Hook, Ranks, pause, send
from tests.support.rows import plain_rows

SFT = "objective.kind=sft"
STEP = "stillhouse.engine.optimizer.Optimizer.step"
PASS = "stillhouse.models.model.Model.hidden"
TRACE = "stillhouse.objectives.distill.teacher.Trace"


def fail(error, *_):
    raise error


def steps_of(project, name="test"):
    return [line["step"] for line in project.lines("metrics.jsonl", name)]


@pytest.mark.parametrize("kind", ["replicated", "sharded"])
def test_a_signal_to_one_rank_in_the_middle_of_a_step_saves_the_step_before(project, kind):
    settings = [SFT, f"train.parallelism={kind}", "train.micro_batch_tokens=1", "model.lora.dropout=0.2"]
    in_step_2 = Hook(PASS, partial(send, signal.SIGTERM), call=3, rank=1)
    output = project.ranks(2, "train", *settings, nodes=2, hooks=[in_step_2], expect=143)
    assert output.count("Stopped and saved at step 1.") == 2
    assert steps_of(project) == committed_steps(locate(str(project.run_folder() / "checkpoints"))) == [1]
    project.ranks(2, "train", *settings)
    project.ranks(2, "train", *settings, "name=undisturbed")
    torch.testing.assert_close(project.weights(), project.weights("undisturbed"), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "call"), [("replicated", 8), ("replicated", 13), ("sharded", 8)])
def test_a_signal_in_either_pass_of_grad_cache_leaves_no_rank_waiting(project, kind, call):
    """A rank has four items in a step, so step 2 makes passes 8 to 11 and then repeats three."""
    project.write("train.jsonl", [{"query": f"is {n}", "target": f"red {n}"} for n in range(12)])
    settings = ["objective.kind=contrastive", f"train.parallelism={kind}", "train.micro_batch_tokens=1"]
    stop = Hook(PASS, partial(send, signal.SIGTERM), call=call, rank=1)
    assert "Stopped and saved at step 1." in project.ranks(2, "train", *settings, hooks=[stop], expect=143)


@pytest.mark.parametrize(("job", "method"), [("collect", TRACE), ("train", STEP)])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_others_exit_when_a_node_dies(project, job, method, number):
    project.write("train.jsonl", plain_rows(70))
    arguments = project.arguments(job, "cluster.peer_timeout_seconds=2", *[SFT] * (job == "train"))
    ranks = Ranks(arguments, 2, nodes=2, hooks=[Hook(method, partial(send, number), call=2, rank=1)])
    ranks.processes[0].join(60)
    codes, output = ranks.wait(0)
    assert codes[0] == 128, output
    assert "Run again to continue" in output
    assert "Traceback" not in output


def test_a_node_that_restarts_alone_restarts_the_group(project):
    project.write("train.jsonl", plain_rows(70))
    ranks = Ranks(project.arguments("collect"), 2, nodes=2, hooks=[Hook(TRACE, partial(send, 9), call=1, rank=1)])
    ranks.processes[1].join(60)
    ranks.processes[1] = ranks.start(1)
    codes, output = ranks.wait(30)
    assert codes == [128, 128]
    assert output.count("Rank 1 was restarted alone") == 2


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (InputError("A file is bad."), 2, "A file is bad."),
        (ZeroDivisionError("oops"), 1, "Rank 1 failed with ZeroDivisionError: oops"),
        (torch.OutOfMemoryError(), 1, "Lower train.micro_batch_tokens"),
    ],
)
def test_every_node_exits_with_the_first_failure(project, error, code, message):
    hook = Hook(PASS, partial(fail, error), call=2, rank=1)
    codes, output = Ranks(project.arguments("train", SFT, "train.parallelism=sharded"), 2, 2, [hook]).wait()
    assert codes == [code, code]
    assert len([line for line in output.splitlines() if "Error: " in line and message in line]) == 2


def stop_and_blame_the_import(*_):
    try:
        send(signal.SIGTERM)
        time.sleep(5)
    except BaseException as error:
        raise ImportError from error


@pytest.mark.parametrize("count", [1, 2])
def test_a_signal_that_a_library_turns_into_another_error_is_still_an_interruption(project, count):
    hook = Hook("stillhouse.runs.history.History.require_unchanged", stop_and_blame_the_import, rank=0)
    assert "Stopped by SIGTERM" in project.ranks(count, "train", SFT, hooks=[hook], expect=143)


def test_bad_rows_are_one_message(project):
    project.write("train.jsonl", [*plain_rows(3), {"question": "?"}])
    assert project.ranks(2, "run", expect=2).count("1 of 4 rows") == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (("train", "train.lr=0.5"), "different recipes"),
        (("train", "store=own"), "not all see"),
        (("evaluate",), "different commands: evaluate and train"),
    ],
)
def test_nodes_that_disagree_are_refused(project, other, message):
    class Unequal(Ranks):
        def start(self, rank):
            return super().start(rank, project.arguments(*(other if rank else ["train"]), SFT))

    codes, output = Unequal(None, 2, nodes=2).wait()
    assert codes == [2, 2]
    assert message in output


def test_two_launches_of_one_run_end_with_one_model(project):
    settings = [SFT, "train.checkpoint_steps=1", "train.epochs=4", "model.lora.dropout=0.2"]
    slow = [Hook(STEP, partial(pause, 0.1))]
    # With dropout, different numbers of ranks give different weights.
    launches = [Ranks(project.arguments("train", *settings), count, hooks=slow) for count in (1, 2)]
    results = [launch.wait() for launch in launches]
    assert [codes for codes, _ in results] == [[0], [0, 0]], results
    assert any("Another launch" in output for _, output in results)
    assert steps_of(project) == list(range(1, 13))
    last = project.run_folder() / "checkpoints/step-000000012"
    winner = last / json.loads((last / "commit.json").read_text())["attempt"]
    assert (winner / "metrics.jsonl").read_text() == (project.run_folder() / "metrics.jsonl").read_text()
    exported = {name: weight.clone() for name, weight in project.weights().items()}
    (project.run_folder() / "model/stillhouse.json").unlink()
    assert "Continuing after step 12" in project("train", *settings)
    torch.testing.assert_close(project.weights(), exported, rtol=0, atol=0)


def wait_for(file, *_):
    file.with_suffix(".waiting").touch()
    while not file.exists():
        time.sleep(0.01)


def test_a_launch_with_other_settings_cannot_commit_into_the_run(project):
    gate = project.folder / "gate"
    late = Ranks(project.arguments("train", SFT, "train.lr=0.5"), 1, hooks=[Hook(STEP, partial(wait_for, gate), 1)])
    while not gate.with_suffix(".waiting").exists():
        time.sleep(0.01)
    assert project.stopped(Hook(STEP, partial(send, signal.SIGTERM), call=2), "train", SFT) == 143
    gate.touch()
    codes, output = late.wait()
    assert codes == [2]
    assert "train.lr was 0.01 and is now 0.5" in output
    assert "Continuing after step 2." in project("train", SFT)
    assert len(list(project.run_folder().glob("checkpoints/step-*/*/state.safetensors"))) == 2
