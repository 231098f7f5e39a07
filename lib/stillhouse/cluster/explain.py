"""Why a job's pods are waiting or have failed, in words, and the exit code that stands for it."""

import json
from collections.abc import Iterator
from contextlib import suppress

from stillhouse.cluster import Object

_ADVICE = {
    "ErrImagePull": "Check cluster.images and cluster.pull_secrets.",
    "ImagePullBackOff": "Check cluster.images and cluster.pull_secrets.",
    "CreateContainerConfigError": "Check that the Secret in cluster.secret exists in this namespace.",
    "Unschedulable": "It starts when there is room. Check the requests, cluster.node_selector and cluster.tolerations.",
    "OOMKilled": "Raise cluster.memory.",
    "Evicted": "If it ran out of disk, raise cluster.scratch.",
    "DeadlineExceeded": "Raise cluster.deadline_hours, and submit again to continue.",
}
_BLOCKING_EVENTS = ("FailedCreate", "FailedMount", "FailedAttach")
_ORDINARY = ("ContainerCreating", "PodInitializing")


def condition(workload: Object, *types: str) -> Object | None:
    """The first of these types that holds."""
    conditions = (workload.get("status") or {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] in types and each["status"] == "True"), None)


def troubles(workload: Object, pods: list[Object], events: list[Object]) -> Iterator[str]:
    if condition(workload, "Suspended"):
        yield "It is suspended, as Kueue keeps a job until its queue has room."
    for pod in pods:
        yield from (f"Pod {pod['metadata']['name']} {trouble}" for trouble in _of_pod(pod))
    name, created = workload["metadata"]["name"], workload["metadata"]["creationTimestamp"]
    for event in events:  # A pod that a quota or a policy refuses never exists, so only an event tells.
        about, recent = event["involvedObject"].get("name", ""), (event.get("lastTimestamp") or created) >= created
        if recent and f"{about}-".startswith(f"{name}-") and event.get("reason", "").startswith(_BLOCKING_EVENTS):
            yield f"{about}: {event.get('message')}"


def failure(workload: Object, pods: list[Object]) -> tuple[str, int]:
    """A job's own verdict comes first. Anything else that ended it for good is a 1."""
    ends = [end for pod in pods for end in _ends(pod) if 0 < end["exitCode"] <= 3]
    if ends:
        end = max(ends, key=lambda end: end["exitCode"])
        return _last_words(end), end["exitCode"]
    verdict = condition(workload, "Failed") or {}
    text = f"{verdict.get('reason')}: {verdict.get('message', '')}"
    reason = "DeadlineExceeded" if "deadline" in text.lower() else ""
    return " ".join([text, *troubles(workload, pods, []), _ADVICE.get(reason, "")]).strip(), 1


def _of_pod(pod: Object) -> Iterator[str]:
    status = pod.get("status", {})
    if status.get("reason"):
        yield f"was stopped. {_reason(status)}"
    for each in status.get("conditions", ()):
        if (each["type"], each["status"]) == ("PodScheduled", "False"):
            yield f"is pending. {_reason(each)}"
        elif (each["type"], each["status"]) == ("DisruptionTarget", "True"):
            yield f"was preempted or evicted. {_reason(each)}"
    for container in [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]:
        if (waiting := container["state"].get("waiting")) and waiting.get("reason") not in _ORDINARY:
            yield f"cannot start. {_reason(waiting)}"
    for end in _ends(pod):
        if end["exitCode"] > 3:
            yield f"exited with {end['exitCode']}. {_last_words(end)}"


def _ends(pod: Object) -> list[Object]:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return [container["state"]["terminated"] for container in containers if "terminated" in container["state"]]


def _last_words(end: Object) -> str:
    """The kubelet keeps the end of a failed container's log."""
    if end.get("reason") in _ADVICE:
        return _reason({"reason": end["reason"]})
    lines = end.get("message", "").splitlines()
    for line in reversed(lines):
        with suppress(ValueError, KeyError, TypeError):
            if (entry := json.loads(line))["level"] == "error":
                return str(entry["message"])
    return lines[-1][:500] if lines and not lines[-1].startswith("{") else "See its log."


def _reason(status: Object) -> str:
    reason = status.get("reason", "")
    text = ": ".join(filter(None, [reason, status.get("message", "").rstrip(". ")]))
    return f"{text}. {_ADVICE.get(reason, '')}".strip()
