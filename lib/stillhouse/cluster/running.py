"""One job on a cluster: started or found, then followed to its end."""

import time
from contextlib import suppress

from stillhouse.cluster import Object, names
from stillhouse.cluster.client import ConflictError, ForbiddenError, Kubernetes
from stillhouse.cluster.explain import condition, failure, troubles
from stillhouse.cluster.manifests import KINDS
from stillhouse.errors import InputError, MissingError, StillhouseError
from stillhouse.telemetry import log, warn
from stillhouse.telemetry.console import relay

_SECONDS_BETWEEN_LOOKS = 2.0
"""Each look asks for the whole state, so there is no watch to drop and no event to miss."""
_SECONDS_FOR_A_FIRST_POD = 60
_DONE = ("Succeeded", "Complete")


class ClusterJob:
    def __init__(self, kubernetes: Kubernetes, objects: list[Object]) -> None:
        self._kubernetes, (*self._helpers, self._workload) = kubernetes, objects
        self._kind, self.name = self._workload["kind"], self._workload["metadata"]["name"]
        self._labels = {key: self._workload["metadata"]["labels"][key] for key in (names.INSTANCE, names.COMPONENT)}
        self._said: set[str] = set()
        self._read_up_to: dict[str, str] = {}

    def validate(self) -> None:
        """So that a later job's mistake shows before an earlier one has spent anything."""
        for body in (*self._helpers, self._workload):
            with suppress(ConflictError):
                self._kubernetes.create(body, dry_run=True)

    def has_succeeded(self) -> bool:
        found = self._find()
        return bool(found and self._is_ours(found) and condition(found, *_DONE))

    def run(self) -> None:
        found = self._find()
        if found and self._is_ours(found) and not _is_over(found):
            log(f"Following {self._kind} {self.name}, which is running already.")
        else:
            if found:
                self._remove(found)
            found = self._create()
        self._follow(found["metadata"]["uid"])

    def _find(self) -> Object | None:
        found = self._kubernetes.get(self._kind, self.name)
        if found:
            _require_same_store(found, self._workload["metadata"]["annotations"][names.STORE])
        return found

    def _is_ours(self, found: Object) -> bool:
        return found["metadata"]["annotations"].get(names.SPEC) == self._workload["metadata"]["annotations"][names.SPEC]

    def _remove(self, found: Object) -> None:
        if not _is_over(found):
            log(f"Replacing {self._kind} {self.name}, which has other settings. It saves its work first.")
        uid = found["metadata"]["uid"]
        self._kubernetes.delete(self._kind, self.name, uid)
        while (now := self._find()) is None or now["metadata"]["uid"] == uid:
            if not now and not self._kubernetes.listed("Pod", self._labels):
                return
            self._say(f"Waiting for the old pods of {self.name} to go.")
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _create(self) -> Object:
        if not (found := self._find()):  # Otherwise, another submit was quicker.
            for body in self._helpers:
                self._kubernetes.delete(body["kind"], self.name)
                with suppress(ConflictError):
                    self._kubernetes.create(body)
            with suppress(ConflictError):
                self._kubernetes.create(self._workload)
                log(f"Created {self._kind} {self.name} in the namespace {self._kubernetes.namespace}.")
        if not (found := self._find()) or not self._is_ours(found):
            raise self._taken()
        return found

    def _follow(self, uid: str) -> None:
        start, seen = time.monotonic(), dict[str, Object]()
        while True:
            if not (found := self._find()) or found["metadata"]["uid"] != uid:
                raise self._taken()
            pods = self._kubernetes.listed("Pod", self._labels)
            seen |= {pod["metadata"]["uid"]: pod for pod in pods}  # A controller may remove a failed pod.
            for pod in filter(_is_first_node, pods):
                self._relay_log(pod)
            if condition(found, *_DONE):
                return log(f"{self.name} has finished.")
            if condition(found, "Failed"):
                text, code = failure(found, list(seen.values()))
                error = StillhouseError(f"{self.name} failed. {text}")
                error.exit_code = code
                raise error
            is_running = bool(pods) and all(pod["status"].get("phase") != "Pending" for pod in pods)
            for trouble in troubles(found, pods, [] if is_running else self._kubernetes.warnings()):
                self._say(f"{self.name}: {trouble}", warning=True)
            if not seen and not found.get("status") and time.monotonic() - start > _SECONDS_FOR_A_FIRST_POD:
                self._say(f"Nothing has acted on {self._kind} {self.name}. Is its operator running?", warning=True)
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _relay_log(self, pod: Object) -> None:
        uid, container = pod["metadata"]["uid"], pod["spec"]["containers"][0]["name"]
        if pod["status"].get("phase", "Pending") == "Pending":
            return
        last = self._read_up_to.get(uid, "")
        since = {"sinceTime": f"{last[:19]}Z"} if last else {"tailLines": "50"}
        for line in self._kubernetes.log(pod["metadata"]["name"], container, **since).splitlines():
            stamp, _, text = line.partition(" ")
            if stamp > last and stamp[:4].isdecimal():
                self._read_up_to[uid] = stamp
                relay(text)

    def _say(self, text: str, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            (warn if warning else log)(text)

    def _taken(self) -> StillhouseError:
        """For good, or two drivers would take the job from each other for ever."""
        return StillhouseError(f"Someone deleted or replaced {self._kind} {self.name}. Submit again to go on.")


def remove_run(kubernetes: Kubernetes, run: str, store: str) -> int:
    """Its drivers first, which would otherwise start the next job. Returns the number of objects removed."""
    removed, refusals = 0, []
    for kind in ("Job", *(kind for kind in reversed(KINDS) if kind != "Job")):
        try:
            for found in kubernetes.listed(kind, {names.APP: "stillhouse", names.INSTANCE: names.base_name(run)}):
                metadata = found["metadata"]
                is_ours = metadata.get("annotations", {}).get(names.STORE) == store
                if is_ours and kubernetes.delete(kind, metadata["name"], metadata["uid"]):
                    log(f"Deleted {kind} {metadata['name']}.")
                    removed += 1
        except MissingError:
            pass  # The cluster has no such API.
        except ForbiddenError:
            refusals.append(kind)
    if {"Job", "PyTorchJob", "TrainJob"} <= set(refusals):
        raise InputError(f"This account may not list and delete jobs in the namespace {kubernetes.namespace}.")
    return removed


def _require_same_store(found: Object, store: str) -> None:
    if found["metadata"].get("annotations", {}).get(names.STORE) != store:
        raise InputError(
            f"{found['kind']} {found['metadata']['name']} belongs to something else, or to a run in another store. "
            "Use another name or namespace."
        )


def _is_over(found: Object) -> bool:
    return bool(condition(found, *_DONE, "Failed") or found["metadata"].get("deletionTimestamp"))


def _is_first_node(pod: Object) -> bool:
    labels = pod["metadata"].get("labels", {})
    index = pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index")
    return index == "0" or labels.get("training.kubeflow.org/replica-type") == "master"
