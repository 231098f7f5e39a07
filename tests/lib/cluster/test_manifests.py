"""The rendered objects, and above all what the operators demand but their schemas let through."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.cluster.names import object_name
from stillhouse.cluster.pod import patched
from stillhouse.recipe import load_recipe
from stillhouse.store import locate
from tests.support.control_plane import pod_templates
from tests.support.recipes import EVERYTHING, REMOTE, cluster

K8S = Path(__file__).parents[3] / "k8s"
RUN_NAMES = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9._-]{0,100}(\{inputs\})?", fullmatch=True)


def rendered(project, options="", *settings):
    return list(yaml.safe_load_all(project(f"manifests {options}", *REMOTE, cluster(**EVERYTHING), *settings)))


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


@given(RUN_NAMES, RUN_NAMES)
def test_names_fit_every_operator_and_never_collide(run, other):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,44}[a-z0-9]", object_name(run, "evaluate"))
    for variant in {other, run.lower(), run.replace(".", "-"), run + "x"} - {run}:
        assert object_name(variant, "train") != object_name(run, "train")


def test_a_pytorchjob_keeps_the_operators_contract(project):
    _, job = rendered(project, "--job train")
    spec = job["spec"]
    assert (job["kind"], job["metadata"]["name"], spec["nprocPerNode"]) == ("PyTorchJob", "test-train", "8")
    replicas = {role: (each["replicas"], each["restartPolicy"]) for role, each in spec["pytorchReplicaSpecs"].items()}
    assert replicas == {"Master": (1, "ExitCode"), "Worker": (2, "ExitCode")}
    assert spec["runPolicy"]["activeDeadlineSeconds"] == 168 * 3600
    assert "backoffLimit" not in spec["runPolicy"]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    for pod in pod_templates(job):
        [container] = pod["spec"]["containers"]
        assert container["name"] == "pytorch"
        assert "readinessProbe" not in container
        assert not [name for name in variables(pod) if name.startswith("PET_")]
    assert list(rendered(project, "--job evaluate")[1]["spec"]["pytorchReplicaSpecs"]) == ["Master"]


def test_a_trainjob_brings_its_runtime(project):
    _, runtime, job = rendered(project, "--job train --api trainjob")
    assert job["spec"]["runtimeRef"] == {"kind": runtime["kind"], "name": runtime["metadata"]["name"]}
    assert job["spec"]["trainer"] == {"numNodes": 3, "numProcPerNode": 8}
    assert "torch" in runtime["spec"]["mlPolicy"]
    [node] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    [pod] = pod_templates(node)
    assert node["name"] == pod["spec"]["containers"][0]["name"] == "node"
    assert node["template"]["metadata"]["labels"] == {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    final = node["template"]["spec"]["podFailurePolicy"]["rules"][1]["onExitCodes"]
    assert (final["containerName"], final["values"][:3], max(final["values"])) == ("node", [1, 2, 3], 127)
    assert not [name for name in variables(pod) if name.startswith("PET_")]


def test_all_three_apis_run_the_same_pod_with_every_setting(project):
    pods = [
        next(pod_templates(rendered(project, f"--job train --api {api}"))) for api in ("pytorchjob", "trainjob", "job")
    ]
    for pod in pods:
        [container] = pod["spec"]["containers"]
        container |= {"name": "", "env": [each for each in container["env"] if not each["name"].startswith("PET_")]}
        pod["spec"] |= {"subdomain": "", "restartPolicy": ""}
    assert pods[0] == pods[1] == pods[2]

    spec, [container] = pods[0]["spec"], pods[0]["spec"]["containers"]
    limits = {"memory": "400Gi", "nvidia.com/gpu": "8", "rdma/ib": "1"}
    assert container["resources"] == {
        "limits": limits,
        "requests": limits | {"cpu": "48", "ephemeral-storage": "200Gi"},
    }
    expected = {"NCCL_DEBUG": "WARN", "TOKENIZERS_PARALLELISM": "false", "B": "$$(HOME) y", "OMP_NUM_THREADS": "6"}
    assert variables(pods[0]).items() >= (expected | {"AWS_ENDPOINT_URL": "http://minio.storage:9000"}).items()
    assert container["envFrom"] == [{"secretRef": {"name": "credentials"}}]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}} in spec["volumes"]
    assert (spec["nodeSelector"], spec["imagePullSecrets"]) == ({"pool": "n"}, [{"name": "registry"}])
    assert (spec["tolerations"], spec["terminationGracePeriodSeconds"]) == (EVERYTHING["tolerations"], 130)
    assert (container["imagePullPolicy"], "enableServiceLinks" in spec) == ("Always", False)


@pytest.mark.parametrize("options", ["--job train", "--driver"])
def test_the_pod_reads_the_same_recipe_whatever_its_text(project, tmp_path, options):
    settings = [
        'objective.intro="\\n--- $(HOME) {{ x }}: é\\u001b #"',
        "data.train=[{path: 's3://b/a', columns: {x: null}}]",
    ]
    [data] = [each["data"] for each in rendered(project, options, *settings) if each["kind"] == "ConfigMap"]
    (tmp_path / "mounted.yaml").write_text(data["recipe.yaml"])
    ours, theirs = load_recipe(tmp_path / "mounted.yaml"), load_recipe(project.recipe, [*REMOTE, *settings])
    assert ours.model_dump(exclude={"cluster"}) == theirs.model_dump(exclude={"cluster"})
    assert ours.cluster.pod_patch == (EVERYTHING["pod_patch"] if options == "--driver" else {})


def test_only_the_jobs_that_the_recipe_needs(project):
    objects = rendered(project, "", "objective.kind=sft", "data.eval=null")
    assert [each["metadata"]["name"] for each in objects] == ["test-train"] * 2
    assert "no collect job" in project("manifests --job collect", *REMOTE, "objective.kind=sft", expect=2)


def test_patches_merge_by_name():
    base = {"a": [{"name": "x", "v": 1, "w": 1}, {"name": "y"}], "b": [1, 2], "c": 1}
    patch = {"a": [{"name": "z"}, {"name": "x", "v": 2}], "b": [3], "c": None}
    assert patched(base, patch) == {"a": [{"name": "x", "v": 2, "w": 1}, {"name": "y"}, {"name": "z"}], "b": [3]}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.env.AWS_SECRET_ACCESS_KEY=hunter2", "cluster.secret"),
        ("cluster.env.HTTPS_PROXY=http://me:hunter2@proxy", "cluster.secret"),
        (
            "cluster.pod_patch.spec.containers=[{name: pytorch, env: [{name: HF_TOKEN, value: hunter2}]}]",
            "cluster.secret",
        ),
        ("cluster.s3_endpoint=http://me:hunter2@minio", "without credentials"),
        ("cluster.env.PET_NNODES=4", "set by the launch"),
        ("cluster.memory=64", "with its unit"),
        ("cluster.processes_per_node=2", "Each needs its own"),
        ("cluster.images={train: a}", "names no image for"),
        ("cluster.images=absent.env", "make push"),
        ("cluster.pod_patch.spec.containers=[{name: main, tty: true}]", "is named pytorch"),
        ("cluster.pod_patch.nodeName=a", "cluster.pod_patch"),
    ],
)
def test_mistakes_and_inline_credentials_are_refused(project, setting, message):
    output = project("manifests", *REMOTE, setting, expect=2)
    assert message in output
    assert "hunter2" not in output


def test_paths_on_a_mounted_volume_are_the_clusters_own(project):
    patch = "cluster.pod_patch.spec.containers=[{name: pytorch, volumeMounts: [{name: d, mountPath: /data}]}]"
    assert rendered(project, "", patch, "data.train=/data/rows")
    assert "stillhouse upload" in project("manifests", *REMOTE, patch, "data.train=/database/rows", expect=2)


@pytest.mark.cluster
def test_local_paths_are_refused_with_commands_that_fix_them(project, bucket):
    (project.folder / "my data").mkdir()
    (project.folder / "train.jsonl").rename(project.folder / "my data/a.jsonl")
    (project.folder / "my data/.env").write_text("secret")
    assert "set store to an s3:// address" in project("manifests", expect=2)
    settings = [f"store={bucket}/store", "data.train=my data/*.jsonl"]
    fixes = re.findall(r"run `(.*)`, and set (\S+) to (.*)", project("submit", *settings, expect=2))
    assert [key for _, key, _ in fixes] == ["model.path", "data.train.0.path", "data.eval.0.path"]
    uploads = [project.command(shlex.split(command)[1:]) for command, _, _ in fixes]
    assert "Uploaded 1 file," in uploads[1]
    settings = [settings[0], *(f"{key}={address}" for _, key, address in fixes)]
    project("manifests", *settings)
    assert "Ready to run" in project("check", *settings)


@pytest.mark.parametrize("file", ["driver", "jobs/collect", "jobs/train", "jobs/evaluate"])
def test_the_shipped_example_is_the_renderers_output(project, file):
    project.recipe = K8S / "recipe.yaml"
    options = "--driver" if file == "driver" else f"--job {Path(file).name}"
    assert project(f"manifests {options}") == (K8S / f"{file}.yaml").read_text(), "Run `make k8s`."


def test_an_address_with_a_password_is_refused_without_showing_it(project):
    output = project("manifests", *REMOTE, "store=s3://bob:hunter/2@bucket/store", expect=2)
    assert "no credentials" in output
    assert "hunter" not in output


@pytest.mark.cluster
def test_uploaded_folders_keep_their_names_under_a_prefix(project, bucket):
    for name in ("a", "b", "a"):
        output = project.command(["upload", str(project.write(f"{name}/rows.jsonl", [{}]).parent), f"{bucket}/x/"])
    assert sorted(str(entry.path) for entry in locate(bucket).list()) == [f"{bucket}/x/{n}/rows.jsonl" for n in "ab"]
    assert "Replacing 1 existing file," in output
