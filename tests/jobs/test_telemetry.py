"""What a job in a pod does differently: JSON logs, an endpoint, and an end to restart loops."""

import json
import re
import signal
import socket
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import psutil

from benchmarks.servers import free_port
from stillhouse.telemetry.metrics import COUNTERS, GAUGES
from tests.support.ranks import Hook, send
from tests.support.rows import plain_rows

SFT = "objective.kind=sft"
STEP = "stillhouse.engine.optimizer.Optimizer.step"
IN_A_POD = {"STILLHOUSE_RESTARTED_BY_CLUSTER": 1}


def note_listeners(file, *_):
    file.write_text(str([c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]))


def scrape(file, port, *_):
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        file.write_bytes(reply.read())


def test_nothing_listens_unless_asked_and_then_on_loopback(project):
    file = project.folder / "listeners"
    hooks = [Hook(STEP, partial(note_listeners, file), call=1)]
    project.ranks(1, "train", SFT, hooks=hooks)
    assert file.read_text() == "[]"
    project.ranks(1, "train", SFT, "name=b", hooks=hooks, STILLHOUSE_METRICS=free_port(), STILLHOUSE_METRICS_WAIT=0)
    assert file.read_text() == "['127.0.0.1']"


def test_a_taken_port_and_an_absent_pushgateway_do_not_stop_a_job(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        variables = {"STILLHOUSE_METRICS": taken.getsockname()[1], "STILLHOUSE_PUSHGATEWAY": "http://127.0.0.1:9"}
        output = project.ranks(1, "train", SFT, **variables)
    assert "Cannot serve metrics" in output
    assert "Cannot send the final metrics" in output


def test_labels_are_bounded_and_stay_text(project):
    project.write("one.jsonl", plain_rows(1))
    sources = json.dumps([{"path": "one.jsonl", "name": f'{n}"}} 1\nevil{"x" * 99}'} for n in range(40)])
    file, port = project.folder / "scraped", free_port()
    settings = [SFT, f"data.train={sources}", "train.batch_size=40"]
    hooks = [Hook(STEP, partial(scrape, file, port), call=2)]
    project.ranks(1, "train", *settings, hooks=hooks, STILLHOUSE_METRICS=port, STILLHOUSE_METRICS_WAIT=0)
    lines = file.read_text().splitlines()
    assert sum(line.startswith("stillhouse_source_loss") for line in lines) == 32
    assert all(line.startswith(("#", "stillhouse_")) and len(line) < 200 for line in lines)


def test_every_line_of_a_pods_log_is_json(project):
    project.write("train.jsonl", [row | {"\x1b[2J\n": 1} for row in plain_rows(4)])
    output = project.ranks(2, "run", "evaluate.gate.min=1", expect=3, STILLHOUSE_LOG="json")
    lines = list(map(json.loads, output.splitlines()))
    assert (lines[-1]["level"], lines[-1]["message"][:15]) == ("error", "The gate failed")
    assert any("Accuracy" in line["message"] for line in lines)
    assert any(line.get("done") == line.get("total") == 2 for line in lines)


def test_restarts_without_progress_end_and_those_with_progress_do_not(project):
    settings = [SFT, "cluster.max_idle_restarts=1"]
    for _ in range(3):
        project.ranks(1, "train", *settings, hooks=[Hook(STEP, partial(send, signal.SIGTERM))], expect=143, **IN_A_POD)
    for _ in range(2):
        project.ranks(1, "train", *settings, hooks=[Hook(STEP, partial(send, signal.SIGKILL))], expect=-9, **IN_A_POD)
    assert "interrupted 2 times in a row" in project.ranks(2, "train", *settings, expect=1, **IN_A_POD)
    project.ranks(1, "train", *settings, **IN_A_POD)


def test_the_manual_lists_every_metric():
    documented = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/monitoring.md").read_text()))
    assert {*GAUGES, *(f"{name}_total" for name in COUNTERS)} <= documented
