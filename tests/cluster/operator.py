"""Stands in for a controller and a kubelet: it runs each new job's command here, and reports as they would."""

import json
import threading
from datetime import UTC, datetime

from tests.support.control_plane import as_pod, pod_templates
from tests.support.ranks import Ranks


class Operator(threading.Thread):
    def __init__(self, namespace, folder, kind):
        super().__init__(daemon=True)
        self._namespace, self._folder, self._kind = namespace, folder, kind
        self.ran, self.hooks, self._seen = [], [], set()
        self.before_each = lambda name: None
        self._ending = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self.join()

    def run(self):
        while not self._ending.wait(0.2):
            for workload in self._namespace.items(self._kind):
                metadata = workload["metadata"]
                if metadata["uid"] not in self._seen and "driver" not in metadata["name"]:
                    self._seen.add(metadata["uid"])
                    self._execute(metadata["name"])

    def _execute(self, name):
        self.before_each(name)
        self.ran.append(name)
        template, recipe = template_of(self._namespace, self._kind, name), self._folder / f"{name}.yaml"
        recipe.write_text(json.loads(self._namespace.kubectl("get", "cm", name, "-o", "json"))["data"]["recipe.yaml"])
        [container] = template["spec"]["containers"]
        wanted = ("STILLHOUSE_LOG", "STILLHOUSE_RESTARTED_BY_CLUSTER")
        variables = {each["name"]: each["value"] for each in container["env"] if each["name"] in wanted}
        [code], output = Ranks([container["args"][0], str(recipe)], 1, hooks=self.hooks, **variables).wait()
        if code:
            end = {"terminated": {"exitCode": code, "message": output[-2000:]}}
            add_pod(self._namespace, template, name, {"phase": "Failed", "containerStatuses": [container_status(end)]})
        finish(self._namespace, self._kind, name, failed=bool(code))


def template_of(namespace, kind, name):
    holder = namespace.kubectl("get", "trainingruntime" if kind == "trainjob" else kind, name, "-o", "json")
    return next(pod_templates(json.loads(holder)))


def add_pod(namespace, template, name, status):
    namespace.create(as_pod(template, f"{name}-0"))
    namespace.set_status("pod", f"{name}-0", status)


def container_status(state):
    return {"name": "pytorch", "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state}


def finish(namespace, kind, name, failed, reason="Finished"):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    types = ["Failed"] if failed else ["Succeeded" if kind == "pytorchjob" else "Complete"]
    status = {}
    if kind == "job":  # The API server checks that these come as the real controller's do.
        types.insert(0, "FailureTarget" if failed else "SuccessCriteriaMet")
        status = {"startTime": now} | ({} if failed else {"completionTime": now})
    common = {"status": "True", "reason": reason, "message": "", "lastTransitionTime": now}
    namespace.set_status(kind, name, status | {"conditions": [{"type": each, **common} for each in types]})
