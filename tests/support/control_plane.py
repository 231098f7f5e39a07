"""A real etcd and kube-apiserver on loopback, with Kubeflow's and the Prometheus operator's CRDs."""

import json
import secrets
import subprocess
import time
from contextlib import ExitStack, suppress
from urllib.request import urlopen

import yaml

from benchmarks.servers import free_port
from tests.support.needs import program


def until(condition, seconds=60, what=None, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, what() if what else "timed out"
        time.sleep(pause)
    return result


def fetch(port, path):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}{path}", timeout=5) as reply:
        return reply.read().decode()
    return ""


def start(stack, folder, name, *arguments, **options):
    """A server that ends with `stack`, with its log in `folder`."""
    log = stack.enter_context((folder / f"{name}.log").open("a"))
    process = subprocess.Popen([program(name), *map(str, arguments)], stdout=log, stderr=log, **options)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


class ControlPlane(ExitStack):
    def __init__(self, folder, crds, address="127.0.0.1", port=None):
        super().__init__()
        self.folder, self._crds, self.port = folder, crds, port or free_port()
        self.server, self._address = f"https://{address}:{self.port}", address
        self.token, self.authority = secrets.token_hex(), folder / "certificates/apiserver.crt"
        self.admin = self.write_config(folder / "admin", self.token, "default")
        (folder / "tokens").write_text(f"{self.token},admin,0,system:masters\n")

    def launch(self):
        key, self._etcd, peer = self.folder / "key", *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        urls = [f"--{use}-client-urls={self._etcd}" for use in ("listen", "advertise")]
        urls += [f"--{use}-peer-urls={peer}" for use in ("listen", "initial-advertise")]
        start(self, self.folder, "etcd", f"--data-dir={self.folder}/etcd", f"--initial-cluster=default={peer}", *urls)
        self.start_api()
        self.kubectl("apply", "--server-side", "-f", self._crds)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        return self

    def start_api(self):
        options = {
            "etcd-servers": self._etcd,
            "bind-address": self._address,
            "advertise-address": self._address,
            "secure-port": self.port,
            "cert-dir": self.folder / "certificates",
            "token-auth-file": self.folder / "tokens",
            "authorization-mode": "RBAC",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/24",
            "service-account-issuer": self.server,
            "service-account-key-file": self.folder / "key",
            "service-account-signing-key-file": self.folder / "key",
            "kubelet-preferred-address-types": "InternalIP",
        }
        self.api = start(self, self.folder, "kube-apiserver", *(f"--{key}={value}" for key, value in options.items()))
        until(lambda: not self.attempt("get", "--raw", "/readyz").returncode, 120)

    def write_config(self, file, token, namespace):
        cluster = {"server": self.server, "certificate-authority": str(self.authority)}
        parts = {"cluster": cluster, "user": {"token": token}}
        parts["context"] = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        file.write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config}))
        return file

    def attempt(self, *arguments, given=None):
        command = [program("kubectl"), f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache", *arguments]
        text = given if isinstance(given, str | None) else json.dumps(given)
        return subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=False)

    def kubectl(self, *arguments, given=None):
        result = self.attempt(*arguments, given=given)
        assert result.returncode == 0, result.stderr
        assert "PodSecurity" not in result.stderr, result.stderr
        return result.stdout


class Namespace:
    """One that enforces the restricted Pod Security level."""

    def __init__(self, plane):
        self.plane, self.name = plane, f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})
        plane.attempt("-n", self.name, "create", "serviceaccount", "default")

    def kubectl(self, *arguments, given=None):
        return self.plane.kubectl("-n", self.name, *arguments, given=given)

    def create(self, body, *options):
        return self.kubectl("create", "--validate=strict", "-f", "-", *options, given=body)

    def items(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def set_status(self, kind, name, status):
        self.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))


def pod_templates(body):
    """Wherever they lie in an object."""
    if isinstance(body, dict) and "containers" in body.get("spec", ()):
        yield body
    for item in body.values() if isinstance(body, dict) else body if isinstance(body, list) else ():
        yield from pod_templates(item)


def as_pod(template, name):
    metadata = template["metadata"] | {"name": name}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"restartPolicy": "Never"} | template["spec"],
    }
