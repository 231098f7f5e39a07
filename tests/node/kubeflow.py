"""Does for a PyTorchJob what Kubeflow's controller is documented to do, less the workers' init container."""

from copy import deepcopy

from tests.support.control_plane import as_pod

_PORT = 23456


class PyTorchJob:
    def __init__(self, namespace, body):
        self._namespace, self._pods, self.recreated = namespace, {}, []
        name, spec = body["metadata"]["name"], body["spec"]
        replicas = [
            (role.lower(), index, replica)
            for role, replica in spec["pytorchReplicaSpecs"].items()
            for index in range(replica["replicas"])
        ]
        self.master = f"{name}-master-0"
        for rank, (role, index, replica) in enumerate(replicas):
            assert replica["restartPolicy"] == "ExitCode"
            own = {"job-name": name, "replica-type": role, "replica-index": str(index)}
            labels = {f"training.kubeflow.org/{key}": value for key, value in own.items()}
            variables = {"MASTER_ADDR": self.master, "MASTER_PORT": _PORT}
            variables |= {f"PET_{key}": value for key, value in variables.items()}
            variables |= {"RANK": rank, "WORLD_SIZE": len(replicas) * int(spec["nprocPerNode"])}
            variables |= {"PET_NODE_RANK": rank, "PET_NNODES": len(replicas)}
            variables["PET_NPROC_PER_NODE"] = spec["nprocPerNode"]
            pod = self._pods[f"{name}-{role}-{index}"] = as_pod(deepcopy(replica["template"]), f"{name}-{role}-{index}")
            pod["metadata"]["labels"] |= labels
            pod["spec"]["containers"][0]["env"] += [{"name": k, "value": str(v)} for k, v in variables.items()]
            service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "pytorchjob-port", "port": _PORT}]}
            metadata = {"name": pod["metadata"]["name"]}
            namespace.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service})
            namespace.create(pod)

    def has_succeeded(self):
        """One round of the controller's loop."""
        found = {pod["metadata"]["name"]: pod for pod in self._namespace.items("pods")}
        for name, pod in self._pods.items():
            if name not in found:
                self._namespace.create(pod)
                self.recreated.append(name)
            elif found[name]["status"]["phase"] == "Failed":
                [container] = found[name]["status"]["containerStatuses"]
                assert container["state"]["terminated"]["exitCode"] >= 128, container
                self._namespace.kubectl("delete", "pod", name, "--ignore-not-found")
        return self.master in found and found[self.master]["status"]["phase"] == "Succeeded"
