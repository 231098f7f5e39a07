"""The metrics, the alerts and the dashboard, with a real Prometheus and a real Pushgateway."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from benchmarks.servers import free_port
from stillhouse.telemetry.metrics import COUNTERS, GAUGES
from tests.support.control_plane import fetch, start, until
from tests.support.needs import program
from tests.support.recipes import in_bucket
from tests.support.robots import add_robots

pytestmark = pytest.mark.cluster

MONITORING = Path(__file__).parents[2] / "k8s/monitoring"


def test_each_alert_fires_when_it_should(tmp_path):
    rules = yaml.safe_load((MONITORING / "rules.yaml").read_text())["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    cases = Path(shutil.copy(Path(__file__).with_name("alerts.yaml"), tmp_path))
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)
    assert all(rule["alert"] in cases.read_text() for rule in rules["groups"][0]["rules"])


def test_prometheus_gets_the_final_values_of_a_real_run_and_every_panel_has_data(project, proxy, bucket, tmp_path):
    ports, own = {job: free_port() for job in ("collect", "train", "evaluate")}, free_port()
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports.values()]}]
    scraping = {
        "global": {"scrape_interval": "500ms"},
        "scrape_configs": [{"job_name": "j", "static_configs": targets}],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(scraping))
    settings = [*in_bucket(project, bucket), "train.epochs=20", "train.validation_steps=30", "evaluate.gate.min=1"]
    faults = iter(["throttling"] * 3)
    proxy.on_request = lambda method, path: next(faults, None) if ".safetensors" in path and method == "PUT" else None

    def query(expression):
        span = {"query": expression, "start": began, "end": time.time(), "step": 0.5}
        return json.loads(fetch(own, f"/api/v1/query_range?{urlencode(span)}"))["data"]["result"]

    def last(expression):
        [series] = query(expression)
        return float(series["values"][-1][1])

    with ExitStack() as stack:
        options = {"config.file": tmp_path / "prometheus.yaml", "storage.tsdb.path": tmp_path / "series"}
        options["web.listen-address"] = f"127.0.0.1:{own}"
        start(stack, tmp_path, "prometheus", *(f"--{key}={value}" for key, value in options.items()))
        began = time.time()
        for (job, port), ranks, code in zip(ports.items(), (1, 2, 1), (0, 0, 3), strict=True):
            variables = {"STILLHOUSE_METRICS": str(port), "STILLHOUSE_RESTARTED_BY_CLUSTER": "1"}
            command = [sys.executable, "-m", "stillhouse_jobs", *project.arguments(f"{job} --nproc {ranks}", *settings)]
            assert subprocess.run(command, env=os.environ | variables, check=False).returncode == code
        variables = {"STILLHOUSE_METRICS": ports["train"], "STILLHOUSE_METRICS_WAIT": 30}
        project.ranks(
            1,
            "train",
            *settings,
            "name=drawn",
            "objective={kind: on_policy, max_new_tokens: 2}",
            "train.epochs=1",
            **variables,
        )
        robots = [*add_robots(project), "name=acts", "objective.decoder=diffusion", "train.epochs=1"]
        project("collect", *robots)
        project.ranks(1, "train", *robots, **variables)
        time.sleep(1)

        assert [last(f'stillhouse_exit_code{{run="test", stage="{job}"}}') for job in ports] == [0, 0, 3]
        assert (last('stillhouse_step{run="test"}'), last("stillhouse_gate_passed")) == (60, 0)
        assert last('stillhouse_store_errors_total{run="test", stage="train"}') == 3
        # Over both ranks. Two rows of one pack may share a picture.
        assert 160 < last('stillhouse_feature_cache_hits_total{run="test", stage="train"}') <= 210
        assert 0 < last('stillhouse_goodput_ratio{run="test", stage="train"}') < 1

        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        filled = [re.sub(r"\$__\w+", "5m", expression).replace("$run", "test|drawn|acts") for expression in expressions]
        assert [expression for expression in filled if not query(expression)] == []
        [selector] = [each["query"] for each in dashboard["templating"]["list"] if each["name"] == "run"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", selector).groups()
        assert {series["metric"][label] for series in query(metric)} == {"test", "drawn", "acts"}

        exported = set(json.loads(fetch(own, "/api/v1/label/__name__/values"))["data"])
        assert {f"stillhouse_{name}" for name in [*GAUGES, *(f"{name}_total" for name in COUNTERS)]} <= exported
        assert set(re.findall(r"stillhouse_\w+", (MONITORING / "rules.yaml").read_text())) <= exported


def test_pushes_of_different_jobs_and_nodes_do_not_erase_each_other_and_pass_promtool(project, tmp_path):
    with ExitStack() as stack:
        port = free_port()
        start(
            stack, tmp_path, "prometheus-pushgateway", f"--web.listen-address=127.0.0.1:{port}", "--persistence.file="
        )
        until(lambda: fetch(port, "/-/ready"))
        for job, node in [("collect", 0), ("collect", 1), ("train", 0), ("evaluate", 0)]:
            variables = {"STILLHOUSE_PUSHGATEWAY": f"http://127.0.0.1:{port}", "PET_NODE_RANK": node}
            project.ranks(1, job, **variables)
        lines = [line for line in fetch(port, "/metrics").splitlines() if "stillhouse_" in line]
    assert len([line for line in lines if line.startswith("stillhouse_exit_code")]) == 4
    subprocess.run([program("promtool"), "check", "metrics"], input="\n".join([*lines, ""]), text=True, check=True)
