"""The one description of a pod, for every job, the driver and all three APIs."""

from dataclasses import dataclass
from typing import Any

from stillhouse.cluster import Object, names
from stillhouse.errors import InputError
from stillhouse.ranks.environment import RESTARTED
from stillhouse.recipe import Recipe
from stillhouse.recipe.cluster import Cluster, Job, Size
from stillhouse.telemetry.console import LOG_FORMAT
from stillhouse.telemetry.exporter import LISTEN, PUSHGATEWAY

CONTAINER = "pytorch"
"""The name that Kubeflow's PyTorchJob demands."""
RECIPE = "/recipe/recipe.yaml"
METRICS_PORT = 9400
_USER = 65532
_TIME_TO_EXIT = 10
"""Seconds between the launcher's giving up on a save and the kubelet's SIGKILL."""


@dataclass(frozen=True)
class Shape:
    nodes: int
    gpus: int
    processes: int
    cpu: str
    memory: str

    @classmethod
    def of(cls, cluster: Cluster, job: Job) -> "Shape":
        size = cluster.model_copy(update=cluster.jobs.get(job, Size()).model_dump(exclude_none=True))
        gpus = size.gpus_per_node
        processes = size.processes_per_node or gpus or 1
        if 0 < gpus < processes:
            raise InputError(f"cluster: {job} has {processes} processes on {gpus} GPUs. Each needs its own.")
        cores, gigabytes = (4 * processes, 32 * processes) if gpus else (2 * processes, 8 * processes)
        return cls(size.nodes, gpus, processes, size.cpu or str(cores), size.memory or f"{gigabytes}Gi")

    @property
    def threads(self) -> int:
        """For each process. Torch would otherwise count the whole node's cores."""
        cores = float(self.cpu.removesuffix("m")) / (1000 if self.cpu.endswith("m") else 1)
        return max(1, int(cores // self.processes))


def job_pod(recipe: Recipe, job: Job, variables: list[Object]) -> Object:
    """`variables` are those of the launch, where no operator sets them."""
    cluster, shape = recipe.cluster, Shape.of(recipe.cluster, job)
    own = {RESTARTED: "1", LISTEN: f"0.0.0.0:{METRICS_PORT}", PUSHGATEWAY: cluster.pushgateway}
    pod = _pod(recipe, job, names.object_name(recipe.name, job), _image(cluster, job), [job, RECIPE], shape, own)
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    container["env"] += variables
    container["ports"] = [{"name": "metrics", "containerPort": METRICS_PORT}]
    devices = {"nvidia.com/gpu": str(shape.gpus)} if shape.gpus else {}
    for amounts in container["resources"].values():
        amounts |= devices | cluster.resources
    _mount(pod, "shared-memory", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": cluster.shared_memory}})
    if cluster.cache_claim:
        claim = {"name": "cache", "emptyDir": None, "persistentVolumeClaim": {"claimName": cluster.cache_claim}}
        spec["volumes"] = patched(spec["volumes"], [claim])
    if cluster.scratch:
        container["resources"]["requests"]["ephemeral-storage"] = cluster.scratch
    spec |= _present({"serviceAccountName": cluster.service_account, "nodeSelector": cluster.node_selector})
    spec |= _present({"tolerations": list(cluster.tolerations)})
    spec["automountServiceAccountToken"] = False  # Workload identity mounts a token of its own.
    spec["terminationGracePeriodSeconds"] = cluster.grace_seconds + _TIME_TO_EXIT
    pod = patched(pod, cluster.pod_patch)
    if not _is_named_list(containers := pod["spec"].get("containers")) or not all("image" in c for c in containers):
        raise InputError(f"cluster.pod_patch: the job's container is named {CONTAINER}. Any other needs an image.")
    return pod


def driver_pod(recipe: Recipe, name: str, arguments: list[str], account: str) -> Object:
    """It holds no GPU and is placed anywhere. It may have to read every row, to find a name with `{inputs}`."""
    shape = Shape(nodes=1, gpus=0, processes=1, cpu="250m", memory="4Gi")
    pod = _pod(recipe, "driver", name, _image(recipe.cluster, "train"), arguments, shape, {})
    pod["spec"]["containers"][0]["resources"]["requests"]["memory"] = "1Gi"
    pod["spec"]["serviceAccountName"] = account
    return patched(pod, {"metadata": recipe.cluster.pod_patch.get("metadata", {})})


def patched(base: Any, patch: Any) -> Any:
    """Maps merge, lists of named items merge by name, null removes, and anything else replaces."""
    if isinstance(patch, dict):
        merged = base if isinstance(base, dict) else {}
        merged = merged | {key: patched(merged.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if _is_named_list(base) and _is_named_list(patch):
        changes = {item["name"]: item for item in patch}
        kept = [patched(item, changes.get(item["name"], {})) for item in base]
        return kept + [item for item in patch if item["name"] not in {each["name"] for each in base}]
    return patch


def _pod(
    recipe: Recipe, job: str, name: str, image: str, arguments: list[str], shape: Shape, own: dict[str, Any]
) -> Object:
    cluster = recipe.cluster
    variables = {LOG_FORMAT: "json", "STILLHOUSE_CACHE": "/cache/stillhouse", "HF_HOME": "/cache/huggingface"}
    variables |= {"OMP_NUM_THREADS": str(shape.threads)} | _present({"AWS_ENDPOINT_URL": cluster.s3_endpoint, **own})
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["stillhouse"],
        "args": arguments,
        # Kubernetes would expand $(NAME).
        "env": [{"name": key, "value": value.replace("$", "$$")} for key, value in (variables | cluster.env).items()],
        **_present({"envFrom": cluster.secret and [{"secretRef": {"name": cluster.secret}}]}),
        "resources": {"requests": {"cpu": shape.cpu, "memory": shape.memory}, "limits": {"memory": shape.memory}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [],
    }
    identity = {"runAsNonRoot": True, "runAsUser": _USER, "runAsGroup": _USER, "fsGroup": _USER}
    spec = {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "securityContext": {
            **identity,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **_present({"imagePullSecrets": [{"name": secret} for secret in cluster.pull_secrets]}),
        "containers": [container],
        "volumes": [],
    }
    pod = {"metadata": {"labels": names.labels(recipe.name, job)}, "spec": spec}
    _mount(pod, "recipe", "/recipe", {"configMap": {"name": name}})
    _mount(pod, "scratch", "/tmp", {"emptyDir": {}})
    _mount(pod, "cache", "/cache", {"emptyDir": {}})
    return pod


def _mount(pod: Object, name: str, path: str, source: Object) -> None:
    pod["spec"]["volumes"].append({"name": name, **source})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})


def _image(cluster: Cluster, job: Job) -> str:
    assert isinstance(cluster.images, dict)
    return cluster.images[job]


def _present(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value}


def _is_named_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "name" in each for each in value)
