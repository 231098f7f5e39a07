"""The real launcher: `--nproc`, Kubeflow's variables, signals and exit codes."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from benchmarks.servers import free_port
from stillhouse.errors import InterruptionError
from stillhouse.ranks.launch import _exit_code

SFT = "objective.kind=sft"


def launch(arguments, **variables):
    command = [sys.executable, "-m", "stillhouse_jobs", *arguments]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_nproc_listens_on_loopback_alone_and_restores_the_exit_code(project):
    settings = ["evaluate.gate.min=1", "objective.intro=costs $$5 at ${local_rank}"]
    launcher, addresses = launch([*project.arguments("run", *settings), "--nproc", "2"]), set()
    for line in launcher.stdout:
        if "2 ranks (cpu), replicated" in line:
            family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
            addresses = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert (launcher.wait(), addresses) == (3, {"127.0.0.1"})
    assert line.startswith("Error: The gate failed")
    assert "costs $$5 at ${local_rank}" in (project.run_folder() / "recipe.yaml").read_text()


def test_a_signal_to_one_pod_of_a_pytorchjob_saves_and_stops_both(project):
    arguments, port = project.arguments("train", SFT, "train.epochs=9999", "train.checkpoint_steps=1"), free_port()
    common = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 1, "WORLD_SIZE": 2}
    common |= {f"{prefix}MASTER_ADDR": "127.0.0.1" for prefix in ("", "PET_")}
    common |= {f"{prefix}MASTER_PORT": port for prefix in ("", "PET_")}
    pods = [launch(arguments, **common, PET_NODE_RANK=node, RANK=node) for node in range(2)]
    try:
        while not any(project.store.glob("runs/test/checkpoints/*/commit.json")) and pods[0].poll() is None:
            time.sleep(0.1)
        pods[1].send_signal(signal.SIGTERM)
        outputs = [pod.communicate(timeout=60)[0] for pod in pods]
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [143, 143], outputs
    last = project.lines("metrics.jsonl")[-1]["step"]
    assert all(f"Stopped and saved at step {last}." in output for output in outputs)


@pytest.mark.parametrize(("node", "number"), [(0, signal.SIGTERM), (1, signal.SIGINT)])
def test_a_node_says_whom_it_waits_for_and_a_signal_ends_the_wait(project, node, number):
    port = free_port()
    variables = {"PET_NNODES": 2, "PET_NODE_RANK": node, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}
    launcher = launch(project.arguments("train", SFT), **variables)
    assert (waiting := launcher.stdout.readline()) == f"Waiting for node {1 - node} at 127.0.0.1:{port}.\n"
    launcher.send_signal(number)
    # The signal may land before rich has emptied its buffer, which it then prints again.
    assert (
        launcher.communicate(timeout=20)[0].removeprefix(waiting)
        == f"Error: Stopped by {number.name}. Run again to continue.\n"
    )
    assert launcher.returncode == 128 + number


def test_ranks_that_are_still_starting_end_with_their_launcher(project):
    launcher = launch([*project.arguments("train", SFT), "--nproc", "2"], TMPDIR=project.folder)
    while len(psutil.Process(launcher.pid).children()) < 2:
        time.sleep(0.01)
    launcher.kill()
    assert launcher.communicate(timeout=60)[0] == "Error: The launcher died. Run again to continue.\n"


@pytest.mark.cluster
@pytest.mark.parametrize("count", ["1", "2"])
def test_a_save_that_outlasts_the_grace_period_leaves_the_last_checkpoint(project, proxy, bucket, count):
    settings = [SFT, f"store={bucket}", "train.epochs=9999", "train.checkpoint_steps=3", "cluster.grace_seconds=2"]
    launcher, stuck = launch([*project.arguments("train", *settings), "--nproc", count]), threading.Event()

    def hold_the_second_checkpoint(method, path):
        if method == "PUT" and ".safetensors" in path and "step-000000003" not in path:
            stuck.set()
            return "throttling"

    proxy.on_request = hold_the_second_checkpoint
    assert stuck.wait(60)
    ranks = psutil.Process(launcher.pid).children()
    launcher.terminate()
    assert launcher.wait(25) == 143  # Not after torchrun's own 30 seconds.
    assert not psutil.wait_procs(ranks, 5)[1]
    assert "took longer than cluster.grace_seconds (2)" in launcher.stdout.read()
    assert "checkpoint at step 3" in project("status", *settings)


@pytest.mark.parametrize(
    ("option", "variables", "message"),
    [
        (" --nproc 0", {}, "--nproc is a positive number"),
        ("", {"WORLD_SIZE": "2"}, "PET_NNODES is not"),
        ("", {"PET_NNODES": "two"}, "PET_* variables"),
        ("", {"PET_NNODES": "2", "PET_NODE_RANK": "2"}, "PET_NODE_RANK from 0"),
        ("", {"PET_NNODES": "2"}, "set PET_MASTER_ADDR"),
        ("", {"PET_NNODES": "1:2", "PET_MASTER_ADDR": "127.0.0.1"}, "PET_NNODES to a number"),
        ("", {"PET_NNODES": "2", "PET_MASTER_PORT": "99999"}, "from 1 to 65535"),
        ("", {"PET_NNODES": "2", "PET_MASTER_PORT": "abc"}, "from 1 to 65535"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(project, monkeypatch, option, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in project(f"train{option}", expect=2)


def test_a_failure_for_good_outranks_interruptions():
    assert [_exit_code({0: 128, 1: 2}), _exit_code({0: -15, 1: 3}), _exit_code({0: 143})] == [2, 3, 143]
    with pytest.raises(InterruptionError, match="Rank 1 was ended by SIGKILL") as error:
        _exit_code({0: 128, 1: -9})
    assert error.value.exit_code == 137
