"""The objects that run one job, for each API. The one that starts pods comes last."""

from collections.abc import Callable
from typing import Any

import yaml

from stillhouse.cluster import Api, Object, names
from stillhouse.cluster.pod import CONTAINER, Shape, job_pod
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.recipe import Recipe
from stillhouse.recipe.cluster import Job

KINDS = {
    "ConfigMap": "v1",
    "Service": "v1",
    "ServiceAccount": "v1",
    "Job": "batch/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "TrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
}
KINDS_OF: dict[Api, tuple[str, ...]] = {
    "pytorchjob": ("ConfigMap", "PyTorchJob"),
    "trainjob": ("ConfigMap", "TrainingRuntime", "TrainJob"),
    "job": ("ConfigMap", "Service", "Job"),
}
_USED_IN_PODS = {"grace_seconds", "peer_timeout_seconds", "max_idle_restarts", "peak_tflops"}
_FINAL_EXIT_CODES = [1, 2, 3, 126, 127]
_SECONDS_KEPT = 7 * 24 * 3600
_PORT = 29500


def job_objects(recipe: Recipe, job: Job, api: Api, stamp: str = "") -> list[Object]:
    """Of a portable recipe. `stamp` stands for whatever else should make `submit` replace them."""
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    settings["cluster"] = {key: value for key, value in settings["cluster"].items() if key in _USED_IN_PODS}
    bodies = [recipe_data(settings), *({"spec": spec} for spec in _SPECS[api](recipe, job))]
    name = names.object_name(recipe.name, job)
    objects = [new_object(recipe, kind, name, job, body) for kind, body in zip(KINDS_OF[api], bodies, strict=True)]
    metadata = objects[-1]["metadata"]
    metadata["labels"] |= {"kueue.x-k8s.io/queue-name": recipe.cluster.queue} if recipe.cluster.queue else {}
    metadata["annotations"][names.SPEC] = digest(objects, stamp)
    return objects


def new_object(recipe: Recipe, kind: str, name: str, job: str, body: Object) -> Object:
    metadata: Object = {"name": name} | ({"namespace": recipe.cluster.namespace} if recipe.cluster.namespace else {})
    metadata |= {"labels": names.labels(recipe.name, job), "annotations": {names.STORE: recipe.store}}
    return {"apiVersion": KINDS[kind], "kind": kind, "metadata": metadata, **body}


def recipe_data(settings: dict[str, Any]) -> Object:
    text = yaml.safe_dump({key: value for key, value in settings.items() if value}, sort_keys=False)
    if len(text) > 1_000_000:
        raise InputError("The recipe is larger than the megabyte that a ConfigMap holds.")
    return {"data": {"recipe.yaml": text}}


def batch_spec(pod: Object) -> Object:
    """Every pod that is interrupted comes back, and one that failed for good ends the Job."""
    final = {"containerName": pod["spec"]["containers"][0]["name"], "operator": "In", "values": _FINAL_EXIT_CODES}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": final},
    ]
    return {"backoffLimit": 1000, "podFailurePolicy": {"rules": rules}, "template": pod}


def lifetime(recipe: Recipe) -> Object:
    deadline = max(1, round(recipe.cluster.deadline_hours * 3600))
    return {"activeDeadlineSeconds": deadline, "ttlSecondsAfterFinished": _SECONDS_KEPT}


def to_yaml(objects: list[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=120)


def _pytorchjob(recipe: Recipe, job: Job) -> list[Object]:
    """`ExitCode` recreates a pod after 128 and above. The job itself ends a loop that makes no progress."""
    shape, pod = Shape.of(recipe.cluster, job), job_pod(recipe, job, [])
    del pod["spec"]["restartPolicy"]  # The operator sets it.
    roles = {"Master": 1, "Worker": shape.nodes - 1}
    replicas = {role: {"replicas": n, "restartPolicy": "ExitCode", "template": pod} for role, n in roles.items() if n}
    policy = {"cleanPodPolicy": "Running", **lifetime(recipe)}
    return [{"nprocPerNode": str(shape.processes), "runPolicy": policy, "pytorchReplicaSpecs": replicas}]


def _trainjob(recipe: Recipe, job: Job) -> list[Object]:
    """With a runtime of its own, since a TrainJob cannot say how its pods restart."""
    shape, pod = Shape.of(recipe.cluster, job), job_pod(recipe, job, [])
    for container in pod["spec"]["containers"]:
        container["name"] = "node" if container["name"] == CONTAINER else container["name"]
    trainer = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    jobs = [{"name": "node", "template": {"metadata": trainer, "spec": batch_spec(pod)}}]
    runtime = {"mlPolicy": {"numNodes": shape.nodes, "torch": {}}, "template": {"spec": {"replicatedJobs": jobs}}}
    reference = {"kind": "TrainingRuntime", "name": names.object_name(recipe.name, job)}
    size = {"numNodes": shape.nodes, "numProcPerNode": shape.processes}
    deadline = lifetime(recipe)["activeDeadlineSeconds"]
    return [runtime, {"runtimeRef": reference, "trainer": size, "activeDeadlineSeconds": deadline}]


def _indexed_job(recipe: Recipe, job: Job) -> list[Object]:
    shape, name = Shape.of(recipe.cluster, job), names.object_name(recipe.name, job)
    launch = {"NNODES": shape.nodes, "NPROC_PER_NODE": shape.processes, "MASTER_ADDR": f"{name}-0.{name}"}
    launch["MASTER_PORT"] = _PORT
    variables: list[Object] = [{"name": f"PET_{key}", "value": str(value)} for key, value in launch.items()]
    index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    pod = job_pod(recipe, job, [*variables, {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": index}}])
    pod["spec"]["subdomain"] = name
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": names.labels(recipe.name, job)}
    size = {"completionMode": "Indexed", "completions": shape.nodes, "parallelism": shape.nodes}
    return [service, size | lifetime(recipe) | batch_spec(pod)]


_SPECS: dict[Api, Callable[[Recipe, Job], list[Object]]] = {
    "pytorchjob": _pytorchjob,
    "trainjob": _trainjob,
    "job": _indexed_job,
}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Kubernetes reads YAML 1.1 its own way: unquoted, y is true and 1e3 is a number."""
        ambiguous = text[:1] in "+-.0123456789" or text.lower() in ("y", "n")
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else "'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)
