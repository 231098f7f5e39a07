"""`stillhouse submit` against a real API server and MinIO, with no more rights than the shipped Role gives."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import yaml

from stillhouse.store import locate
from tests.cluster.operator import Operator, add_pod, container_status, finish, template_of
from tests.support.control_plane import until
from tests.support.ranks import Hook
from tests.support.recipes import EVERYTHING, cluster, in_bucket
from tests.support.rows import plain_rows

pytestmark = pytest.mark.cluster

SFT = "objective.kind=sft"


@pytest.fixture
def prepare(project, namespace, bucket, monkeypatch):
    """Acts as the driver's service account from then on, and returns the recipe's settings."""
    monkeypatch.setattr("stillhouse.cluster.running._SECONDS_BETWEEN_LOOKS", 0.1)

    def as_driver(api, *settings):
        settings = [*in_bucket(project, bucket), cluster(images=EVERYTHING["images"]), *settings]
        account, role, binding, *_ = yaml.safe_load_all(project(f"manifests --driver --api {api}", *settings))
        namespace.create({"apiVersion": "v1", "kind": "List", "items": [account, role, binding]})
        token = namespace.kubectl("create", "token", account["metadata"]["name"]).strip()
        namespace.plane.write_config(Path(os.environ["KUBECONFIG"]), token, namespace.name)
        return settings

    return as_driver


@contextmanager
def submitting(project, settings):
    """In a process of its own, whose log can be waited for."""
    log = project.folder / "submit.log"
    with log.open("w") as file:
        command = [sys.executable, "-m", "stillhouse_jobs", *project.arguments("submit", *settings)]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        yield process, lambda text: until(lambda: text in log.read_text(), 60, log.read_text)
    finally:
        process.kill()


@pytest.mark.parametrize("api", ["pytorchjob", "trainjob", "job"])
def test_jobs_run_in_order_once_and_delete_leaves_the_data(project, namespace, bucket, prepare, api):
    settings, summary = prepare(api, "evaluate.promote_to=best"), project.folder / "summary.md"
    with Operator(namespace, project.folder, api) as operator:
        project(f"submit --api {api} --summary {summary}", *settings)
        assert project(f"submit --api {api}", *settings).count("is finished already") == 3
    assert operator.ran == ["test-collect", "test-train", "test-evaluate"]
    assert "| 5 held-out rows | base | trained | teacher |" in summary.read_text()

    stored = set(locate(bucket).list())
    namespace.kubectl("create", "configmap", "unrelated")
    assert "has no objects" in project("submit --delete", *settings, f"store={bucket}/another")
    project("submit --delete", *settings)
    left = namespace.items("configmaps,services,jobs,pytorchjobs,trainjobs,trainingruntimes")
    assert [each["metadata"]["name"] for each in left] == ["unrelated"]
    assert set(locate(bucket).list()) == stored


def test_a_failed_job_gives_its_message_and_code_and_stops_the_pipeline(project, namespace, bucket, prepare):
    settings, summary = prepare("pytorchjob", SFT, "evaluate.gate.min=1"), project.folder / "summary.md"
    with Operator(namespace, project.folder, "pytorchjob") as operator:
        assert "data.max_length is 9" in project("submit", *settings, "data.max_length=9", expect=2)
        namespace.kubectl("delete", "pods", "--all")
        for _ in range(2):
            assert "The gate failed: accuracy" in project(f"submit --summary {summary}", *settings, expect=3)
        assert "train.lr was 0.01" in project("submit", *settings, "train.lr=0.5", expect=2)
    assert operator.ran == ["test-train", "test-train", "test-evaluate"]
    assert summary.read_text().count("The gate failed") == 2


def test_a_misspelt_field_or_a_missing_right_stops_it_before_anything_is_created(project, namespace, prepare):
    settings = prepare("pytorchjob")
    assert "unknown field" in project("submit", *settings, "cluster.pod_patch.spec.nodeSelecter={a: b}", expect=2)
    assert "is forbidden" in project("submit --api job", *settings, expect=2)
    assert not namespace.items("configmaps,pytorchjobs")


def test_it_reattaches_outlasts_the_api_server_and_explains_what_it_sees(project, namespace, prepare):
    settings = prepare("pytorchjob", SFT, "data.eval=null")
    with submitting(project, settings) as (_, says):
        says("Created PyTorchJob test-train")
    [first] = namespace.items("pytorchjobs")

    with submitting(project, settings) as (process, says):
        says("which is running already")
        namespace.plane.api.kill()
        says("The Kubernetes API is not answering")
        namespace.plane.start_api()

        waiting = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Too few GPUs."}
        add_pod(namespace, template_of(namespace, "pytorchjob", "test-train"), "test-train", {"conditions": [waiting]})
        says("Pod test-train-0 is pending. Unschedulable: Too few GPUs. It starts when there is room.")
        for state, text in [
            ({"waiting": {"reason": "ImagePullBackOff"}}, "Check cluster.images"),
            ({"waiting": None, "terminated": {"exitCode": 137, "reason": "OOMKilled"}}, "Raise cluster.memory"),
        ]:
            namespace.set_status("pod", "test-train-0", {"containerStatuses": [container_status(state)]})
            says(text)
        finish(namespace, "pytorchjob", "test-train", failed=True, reason="DeadlineExceeded")
        says("Raise cluster.deadline_hours")
        assert process.wait(10) == 1
    assert [each["metadata"]["uid"] for each in namespace.items("pytorchjobs")] == [first["metadata"]["uid"]]


def test_other_settings_replace_a_waiting_job_and_its_follower_gives_up(project, namespace, bucket, prepare):
    settings = prepare("pytorchjob", SFT, "data.eval=null")
    with submitting(project, settings) as (process, says):
        says("Created")
        assert "another store" in project("submit", *settings, f"store={bucket}/another", expect=2)
        other = project.folder / "other"
        other.mkdir()
        project.folder = other
        with submitting(project, [*settings, "cluster.memory=1Gi"]) as (_, also_says):
            also_says("Created")
        says("Someone deleted or replaced")
        assert process.wait(10) == 1
    assert "'memory': '1Gi'" in str(namespace.items("pytorchjobs"))


def test_without_access_to_the_store_the_cluster_tells_what_is_finished(project, namespace, prepare, monkeypatch):
    settings = prepare("pytorchjob", SFT, "data.eval=null")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with submitting(project, settings) as (process, says):
        says("Created")
        finish(namespace, "pytorchjob", "test-train", failed=False)
        assert process.wait(10) == 0
    with submitting(project, settings) as (process, says):
        says("train is finished already")
    with submitting(project, [*settings, "name=a-{inputs}"]) as (process, says):
        says("needs the store")


def note_ids(file, _, samples, *__):
    with file.open("a") as lines:
        print(*(sample.id for sample in samples), file=lines)


def test_new_data_retrains_from_the_promoted_model_and_collects_only_its_rows(project, namespace, bucket, prepare):
    settings = prepare("pytorchjob", "name=charts-{inputs}", "evaluate.promote_to=charts", "model.start_from=charts")
    settings.append("evaluate.gate={metric: loss, max: 99}")
    collected, store = project.folder / "collected", locate(f"{bucket}/store")

    def add_file(name, first):
        locate(f"{bucket}/train/{name}").upload(project.write(name, plain_rows(6, first)))

    with Operator(namespace, project.folder, "pytorchjob") as operator:
        operator.hooks = [Hook("stillhouse.objectives.distill.teacher.Collector.collect", partial(note_ids, collected))]
        # A file that lands in the middle of a run belongs to the next one.
        operator.before_each = lambda name: name.endswith("train") and add_file("second.jsonl", 50)
        project("submit", *settings)
        collected.unlink()
        project("submit", *settings)
        assert project("submit", *settings).count("is finished already") == 3
    assert len(operator.ran) == len(set(operator.ran)) == 6
    assert collected.read_text().split() == [f"r{number}" for number in range(50, 56)]

    first, second = json.loads((store / "models/charts/current.json").read())["history"]
    report = json.loads((store / f"runs/{second['run']}/report.json").read())
    assert (report["comparison"]["run"], report["comparison"]["outcome"]) == (first["run"], "better")
    assert report["metrics"]["promoted"]["loss"] == report["metrics"]["base"]["loss"] == first["metrics"]["loss"]
