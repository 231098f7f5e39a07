"""A real API server takes every manifest, strictly and under the restricted Pod Security level."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.control_plane import as_pod, pod_templates
from tests.support.needs import program
from tests.support.recipes import EVERYTHING, REMOTE, cluster

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("api", ["pytorchjob", "trainjob", "job"])
def test_every_object_and_the_pods_that_operators_would_make(project, namespace, api):
    plain, full = [cluster(images=EVERYTHING["images"])], [cluster(**EVERYTHING), f"name=9_Long.{'x' * 100}"]
    for settings in (plain, full):
        text = project(f"manifests --api {api}", *REMOTE, *settings)
        text += project(f"manifests --api {api} --driver", *REMOTE, *settings)
        namespace.kubectl("apply", "--validate=strict", "-f", "-", given=text)
        pods = [as_pod(template, "pod") for template in pod_templates(list(yaml.safe_load_all(text)))]
        assert len(pods) >= 4
        namespace.create({"apiVersion": "v1", "kind": "List", "items": pods}, "--dry-run=server")

    pods[0]["spec"]["containers"][0]["securityContext"] = {}
    assert "PodSecurity" in namespace.plane.attempt("-n", namespace.name, "create", "-f", "-", given=pods[0]).stderr


def test_the_kustomize_base_and_each_job_alone(namespace):
    for _ in range(2):
        namespace.kubectl("apply", "--validate=strict", "-k", ROOT / "k8s")
    kinds = [each["kind"] for each in namespace.items("jobs,pytorchjobs,podmonitors,prometheusrules")]
    assert kinds == ["Job", "PodMonitor", "PrometheusRule"]
    assert "nvidia" not in str(namespace.items("jobs"))
    namespace.kubectl("apply", "--validate=strict", "-f", ROOT / "k8s/jobs")

    [monitor], pods = namespace.items("podmonitors"), list(pod_templates(namespace.items("pytorchjobs")))
    assert len(pods) == 5
    for pod in pods:
        assert pod["metadata"]["labels"].items() >= monitor["spec"]["selector"]["matchLabels"].items()
        assert pod["spec"]["containers"][0]["ports"][0]["name"] == monitor["spec"]["podMetricsEndpoints"][0]["port"]
    [dashboard] = [each for each in namespace.items("configmaps") if "grafana_dashboard" in each["metadata"]["labels"]]
    assert dashboard["data"]["stillhouse.json"] == (ROOT / "k8s/monitoring/dashboard.json").read_text()


def test_the_workflow_is_sound_and_calls_only_make_and_stillhouse():
    file = ROOT / ".github/workflows/retrain.yaml"
    subprocess.run([program("actionlint"), file], check=True)
    steps = yaml.safe_load(file.read_text())["jobs"]["retrain"]["steps"]
    assert [step["run"].split()[0] for step in steps if "run" in step] == ["make", ".venv/bin/stillhouse"]
