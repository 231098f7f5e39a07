"""A whole cluster of one node, with a registry that holds the images and a Prometheus that scrapes the pods."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import yaml

from stillhouse.cluster.pod import METRICS_PORT
from tests.node.__main__ import API_ADDRESS, NODE_ADDRESS, ROOT, run
from tests.support.control_plane import ControlPlane, fetch, start, until

REGISTRY_PORT, _PROMETHEUS_PORT = 5000, 9090
_REGISTRY = f"localhost:{REGISTRY_PORT}"


class Node(ExitStack):
    def __init__(self, folder, kept, crds):
        """What is in `kept` outlives the run, and saves the next one the gigabytes of the base layer."""
        super().__init__()
        self._folder, self._kept, self.images = folder, kept, folder / "images.env"
        self.plane = self.enter_context(ControlPlane(folder, crds, API_ADDRESS, 443))

    def launch(self):
        self._publish_images()
        self.plane.launch()
        self._start_runtime()
        self._start_controllers()
        self._start_kubelet()
        self._start_prometheus()
        return self

    def query(self, expression):
        reply = fetch(_PROMETHEUS_PORT, f"/api/v1/query?{urlencode({'query': expression})}")
        return [float(series["value"][1]) for series in json.loads(reply)["data"]["result"]]

    def _write(self, name, content):
        (file := self._folder / name).parent.mkdir(exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def _start(self, *command):
        start(self, self._folder, *command)

    def _publish_images(self):
        storage = {"filesystem": {"rootdirectory": str(self._kept / "registry")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{REGISTRY_PORT}"}}
        self._start("docker-registry", "serve", self._write("registry.yaml", settings))
        until(lambda: fetch(REGISTRY_PORT, "/v2/"))
        (self._kept / "pushed").mkdir(exist_ok=True)
        Path("/var/lib/containers").symlink_to(self._kept / "pushed")
        run("buildah", "push", "--quiet", "--tls-verify=false", "localhost/pause", f"{_REGISTRY}/pause")
        options = [f"REGISTRY={_REGISTRY}", "PUSH_FLAGS=--quiet --tls-verify=false", f"PINS={self.images}"]
        subprocess.run(["make", "--silent", "push", *options], cwd=ROOT, check=True)

    def _start_runtime(self):
        addresses = {"type": "host-local", "subnet": f"{NODE_ADDRESS[:-1]}0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        plugins = [{"type": "bridge", "bridge": "cni0", "ipam": addresses}]
        network = self._write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins})
        settings = f"""
            version = 2
            root = "{self._kept}/containerd"
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{_REGISTRY}/pause:latest"
            disable_cgroup = true
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni.bin_dir = "/usr/lib/cni"
            cni.conf_dir = "{network.parent}"
        """
        self._start("containerd", "--config", self._write("containerd.toml", settings))
        until(Path("/run/containerd/containerd.sock").exists)

    def _start_controllers(self):
        common = [f"--kubeconfig={self.plane.admin}", "--leader-elect=false", "--secure-port=0"]
        own = [f"--root-ca-file={self.plane.authority}", f"--flex-volume-plugin-dir={self._folder}/plugins"]
        self._start("kube-controller-manager", *common, *own)
        self._start("kube-scheduler", *common)
        names = f"kubernetes cluster.local in-addr.arpa {{\nkubeconfig {self.plane.admin} test\n}}"
        self._start("coredns", "-conf", self._write("Corefile", f".:53 {{\nbind {NODE_ADDRESS}\n{names}\n}}\n"))

    def _start_kubelet(self):
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": NODE_ADDRESS,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": str(self._write("resolv.conf", "")),
            "volumePluginDir": str(self._folder / "plugins"),
            # It must leave the machine's kernel, cgroups and disk alone.
            "protectKernelDefaults": True,
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "1Gi"},
        }
        options = [f"--kubeconfig={self.plane.admin}", f"--root-dir={self._folder}/pods", f"--node-ip={NODE_ADDRESS}"]
        self._start("kubelet", "--config", self._write("kubelet.json", settings), *options)
        for state in ("create", "condition=Ready"):
            self.plane.kubectl("wait", f"--for={state}", "node/node", "--timeout=120s")

    def _start_prometheus(self):
        """At the shipped PodMonitor's interval. Debian's build cannot discover pods, so it tries their addresses."""
        [endpoint] = yaml.safe_load((ROOT / "k8s/monitoring/podmonitor.yaml").read_text())["spec"][
            "podMetricsEndpoints"
        ]
        targets = [f"{NODE_ADDRESS[:-1]}{host}:{METRICS_PORT}" for host in range(2, 60)]
        job = {"job_name": "pods", "scrape_interval": endpoint["interval"], "static_configs": [{"targets": targets}]}
        file = self._write("prometheus.yaml", {"scrape_configs": [job]})
        options = [f"--storage.tsdb.path={self._folder}/series", f"--web.listen-address=127.0.0.1:{_PROMETHEUS_PORT}"]
        self._start("prometheus", f"--config.file={file}", *options)
        until(lambda: fetch(_PROMETHEUS_PORT, "/-/ready"))
