"""The recipe's `cluster` section. A recipe is stored and printed, so nothing here may hold a secret."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from stillhouse.recipe.section import Location, Section

Job = Literal["collect", "train", "evaluate"]
JOBS: tuple[Job, ...] = get_args(Job)

_SECRET_NAME = re.compile(r"(^|_)(KEY|KEY_ID|SECRET|TOKEN|PASSWORD)$", re.IGNORECASE)
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/\s]*@")
_SET_BY_LAUNCH = re.compile(r"PET_\w+|MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)")


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


def _spelt(value: Any) -> Any:
    """YAML reads an unquoted `true` as a boolean, and Kubernetes wants text."""
    return str(value).lower() if isinstance(value, bool) else value


Text = Annotated[str, BeforeValidator(_spelt)]
Bytes = Annotated[str, _matching(r"\d+(\.\d+)?[MGT]i?", "give a size with its unit, such as 64Gi.")]
Cores = Annotated[str, _matching(r"(?=.*[1-9])(\d+(\.\d+)?|\d+m)", "give a number of cores, such as 8 or 500m.")]
Name = Annotated[
    str, _matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a Kubernetes name has lower-case letters, digits and '-'.")
]
Address = Annotated[
    str, _matching(r"https?://[^\s@?#]+", "give an address such as http://host:9000, without credentials.")
]
Image = Annotated[str, _matching(r"[a-z0-9][\w.:/-]*(@sha256:[0-9a-f]{64})?", "this is not an image's name.")]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "this is not a variable's name.")]


class Size(Section):
    """What one job asks for. What it leaves out is as for the whole cluster."""

    nodes: PositiveInt | None = None
    gpus_per_node: NonNegativeInt | None = None
    processes_per_node: PositiveInt | None = None
    cpu: Cores | None = None
    memory: Bytes | None = None


class Cluster(Section):
    """For [Kubernetes](kubernetes.md). `grace_seconds`, `peer_timeout_seconds` and `peak_tflops` apply anywhere."""

    nodes: PositiveInt = 1
    """Pods."""
    gpus_per_node: NonNegativeInt = 1
    """`nvidia.com/gpu` in each. With 0, the job runs on CPUs."""
    processes_per_node: PositiveInt | None = None
    """By default, one for each GPU, or 1."""
    cpu: Cores | None = None
    """A pod's request. By default, 4 cores a process, or 2 without GPUs."""
    memory: Bytes | None = None
    """A pod's request and limit. By default, `32Gi` a process, or `8Gi` without GPUs."""
    jobs: dict[Job, Size] = {}
    """Other values of the five keys above for one job, such as `{evaluate: {nodes: 1}}`."""
    resources: dict[str, Text] = {}
    """Further requests, such as `{rdma/ib: 1}`."""
    shared_memory: Bytes = "8Gi"
    """The size of `/dev/shm`."""
    scratch: Bytes | None = None
    """A request for the node's disk, which holds `/tmp` and, without a claim, `/cache`."""
    cache_claim: Name | None = None
    """A PersistentVolumeClaim for `/cache`, so that models and features outlive a pod. Several nodes need
    `ReadWriteMany`."""

    images: Annotated[dict[Job, Image], Field(min_length=1)] | Location | None = None
    """The file that `make push` writes, or `{collect: …, train: …, evaluate: …}`. By default, the local ones of `make
    images`."""
    pull_secrets: tuple[Name, ...] = ()
    """Names of Secrets for the registry."""
    secret: Name | None = None
    """A Secret whose keys become variables."""
    service_account: Name | None = None
    """For the jobs' pods, where workload identity gives access to S3. The driver keeps its own account, which then
    needs that access too."""
    s3_endpoint: Address | None = None
    """Such as `http://minio.storage:9000`. By default, Amazon's."""
    env: dict[Variable, Text] = {}
    """Variables, such as `{NCCL_DEBUG: WARN}`. One that looks like a credential is refused."""

    namespace: Name | None = None
    """By default, kubectl's."""
    queue: Name | None = None
    """A Kueue LocalQueue."""
    node_selector: dict[str, Text] = {}
    """As in a pod."""
    tolerations: tuple[dict[str, Any], ...] = ()
    """Likewise."""
    pod_patch: dict[Literal["metadata", "spec"], dict[str, Any]] = {}
    """`metadata` and `spec` to merge into the jobs' pods. Maps merge, lists of named items merge by name, and `null`
    removes. The container is named `pytorch`. The driver gets only `metadata`; to place it, patch its Job in
    `k8s/kustomization.yaml`."""

    grace_seconds: PositiveInt = 120
    """The time to [save after SIGTERM](scaling.md#stopping). A pod's grace period is ten seconds more."""
    peer_timeout_seconds: Annotated[int, Field(ge=2)] = 60
    """After this much silence, a node counts as lost."""
    deadline_hours: PositiveFloat = 168
    """For each job, restarts included."""
    max_idle_restarts: PositiveInt = 5
    """Restarts in a row that may store no progress."""
    pushgateway: Address | None = None
    """Where [final metrics](monitoring.md#final-values) go."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak, for MFU. By default, from its data sheet or measured."""

    @model_validator(mode="after")
    def holds_no_secret(self) -> Self:
        for name, value in [*self.env.items(), *_variables(self.pod_patch)]:
            if _SECRET_NAME.search(name) or _PASSWORD_IN_ADDRESS.search(value):
                raise ValueError(f"{name} looks like a credential. Put it in the Secret that cluster.secret names.")
        for name in filter(_SET_BY_LAUNCH.fullmatch, self.env):
            raise ValueError(f"env.{name} is set by the launch. Use cluster.nodes and cluster.gpus_per_node.")
        return self


def _variables(patch: Any) -> Iterator[tuple[str, str]]:
    """Every name with a literal value, at any depth."""
    if isinstance(patch, dict) and {"name", "value"} <= patch.keys():
        yield str(patch["name"]), str(patch["value"])
    for item in patch.values() if isinstance(patch, dict) else patch if isinstance(patch, list) else ():
        yield from _variables(item)
