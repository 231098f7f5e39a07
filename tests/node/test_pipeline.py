"""The real images on a real kubelet, under the restricted Pod Security level."""

import json
import shutil
import time
from importlib.metadata import version

import pytest
import torch
import yaml
from safetensors.torch import load

from stillhouse.cluster.explain import condition
from stillhouse.store import locate
from tests.node.__main__ import ROOT, run
from tests.node.kubeflow import PyTorchJob
from tests.support.control_plane import until
from tests.support.recipes import cluster, in_bucket
from tests.support.rows import plain_rows

pytestmark = pytest.mark.node

STEPS = 300
RECIPE = [
    f"train={{steps: {STEPS}, batch_size: 4, lr: 1.0e-3, eps: 1.0e-4, checkpoint_steps: 20}}",
    "evaluate={max_new_tokens: 6, gate: {metric: loss, max: 99}, promote_to: best}",
]


@pytest.fixture
def settings(project, node, minio, bucket):
    project.write("train.jsonl", plain_rows(150))
    project.write("eval.jsonl", plain_rows(70, first=200))
    size = {"nodes": 2, "gpus_per_node": 0, "cpu": "200m", "memory": "3Gi"}
    access = {"images": str(node.images), "secret": "store", "s3_endpoint": minio.address}
    return [*in_bucket(project, bucket), *RECIPE, cluster(**size, **access)]


def has_checkpoint(store):
    return any(entry.path.name == "commit.json" for entry in (store / "runs").list())


def assert_promoted_and_as_if_undisturbed(project, store):
    promoted = json.loads((store / "models/best/current.json").read())
    lines = (store / f"runs/{promoted['run']}/metrics.jsonl").read().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, STEPS + 1))
    project("run", *RECIPE)
    weights, expected = load((store / promoted["model"] / "model.safetensors").read()), project.weights()
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)
    error = max(float((weights[name] - expected[name]).abs().max()) for name in expected)
    return f"Promoted {promoted['run']}. Its weights are within {error:.1e} of one undisturbed process's."


def show(capsys, *lines):
    with capsys.disabled():
        print("", *lines, sep="\n")


def test_the_images_share_every_layer_and_the_code_is_a_thin_one(node, capsys):
    def layers(image):
        inspected = json.loads(run("buildah", "inspect", "--type=image", image))
        assert inspected["OCIv1"]["config"]["User"] == "65532:65532"
        return [(layer["digest"], layer["size"]) for layer in json.loads(inspected["Manifest"])["layers"]]

    pins = [line.partition("=")[2] for line in node.images.read_text().splitlines()]
    assert all("@sha256:" in pin for pin in pins)
    collect, train, evaluate = (layers(f"{pin.partition('@')[0]}:{version('stillhouse')}") for pin in pins)
    assert collect == train == evaluate
    sizes = [size for _, size in train]
    code = sum(sizes[sizes.index(max(sizes)) + 1 :])
    assert 0 < code < 10e6
    show(
        capsys, f"Each image is {sum(sizes) / 1e9:.2f} GB, of which a change to the code replaces {code / 1e6:.1f} MB."
    )


def test_one_apply_runs_the_pipeline_through_a_deleted_pod(project, node, namespace, bucket, settings, capsys):
    base, store, began = shutil.copytree(ROOT / "k8s", project.folder / "k8s"), locate(f"{bucket}/store"), time.time()
    (base / "driver.yaml").write_text(project("manifests --driver --api job", *settings, "name=charts-{inputs}"))
    namespace.kubectl("apply", "-k", base)
    [driver] = namespace.items("jobs")

    def drivers_log():
        return namespace.plane.attempt("-n", namespace.name, "logs", f"job/{driver['metadata']['name']}").stdout

    def outcome():
        [now] = [job for job in namespace.items("jobs") if job["metadata"]["uid"] == driver["metadata"]["uid"]]
        return condition(now, "Complete", "Failed")

    until(lambda: has_checkpoint(store) or outcome(), 1200, drivers_log, pause=1)
    second = "app.kubernetes.io/component=train,batch.kubernetes.io/job-completion-index=1"
    deleted = namespace.kubectl("delete", "pod", "-l", second, "--wait=false")
    ended = until(outcome, 900, drivers_log, pause=2)
    messages = [json.loads(line)["message"] for line in drivers_log().splitlines()]
    show(capsys, deleted, *messages, namespace.kubectl("get", "pods"), f"It took {time.time() - began:.0f} s.")
    assert ended["type"] == "Complete"
    assert any(message.startswith("Continuing after step") for message in messages)
    show(capsys, assert_promoted_and_as_if_undisturbed(project, store))

    for name, value in {"step": STEPS, "restarts": 1, "gate_passed": 1}.items():
        assert node.query(f"max(max_over_time(stillhouse_{name}[1h]))") == [value], name
    assert node.query("count(last_over_time(stillhouse_exit_code[1h]) == 0)") == [6]


def test_the_pods_of_a_pytorchjob_come_back_when_the_master_is_deleted(project, namespace, bucket, settings, capsys):
    store = locate(f"{bucket}/store")
    for name in ("collect", "train", "evaluate"):
        text = project(f"manifests --job {name}", *settings, "cluster.jobs.train.processes_per_node=2")
        namespace.kubectl("apply", "-f", "-", given=text)
        job = PyTorchJob(namespace, list(yaml.safe_load_all(text))[-1])
        if name == "train":
            until(lambda job=job: job.has_succeeded() or has_checkpoint(store), 600, pause=1)
            namespace.kubectl("delete", "pod", job.master, "--wait=false")
        until(job.has_succeeded, 900, lambda: namespace.kubectl("describe", "pods"), pause=2)
        messages = [json.loads(line)["message"] for line in namespace.kubectl("logs", job.master).splitlines()]
        show(capsys, f"{job.master}, after recreating {job.recreated or 'nothing'}:", *messages)
        assert any(message.startswith("Continuing after step") for message in messages) == (name == "train")
    show(capsys, assert_promoted_and_as_if_undisturbed(project, store))


def test_a_bad_recipe_ends_its_job_without_a_restart(project, namespace, settings, capsys):
    output = project("submit --api job", *settings, "data.max_length=9", expect=2)
    show(capsys, output.splitlines()[0], namespace.kubectl("get", "jobs,pods"))
    assert "test-collect failed. 150 of 150 rows" in output
    assert len(namespace.items("pods")) <= 2
