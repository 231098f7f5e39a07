"""`make test-node`: builds the real images, then runs tests/node on a kubelet that cannot touch this machine.

A kubelet rewrites global kernel settings, and this one's API has no password. So it runs in namespaces of
its own, with /proc/sys read-only and no route out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("NODE_FOLDER") or Path(tempfile.gettempdir(), "stillhouse-node"))
NODE_ADDRESS = "10.200.0.1"
API_ADDRESS = "10.96.0.1"
"""Where pods look for the API server. Without kube-proxy, it has to listen right there."""
# The kubelet only checks these, if it finds them as it wants them.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build_images():
    """On a base made from Debian's packages and this Python, so that no registry is needed."""
    if subprocess.run(["buildah", "inspect", "localhost/debian"], capture_output=True, check=False).returncode:
        # Debian's own Python is too old, but it brings the libraries that any build needs.
        packages = "--include=python3,ca-certificates"
        run("mmdebstrap", "--quiet", "--variant=minbase", packages, "bookworm", FOLDER / "debian.tar")
        for name, content, target in [
            ("debian", FOLDER / "debian.tar", "/"),
            ("pause", shutil.which("catatonit"), "/p"),
        ]:
            container = run("buildah", "from", "scratch")
            run("buildah", "add", container, content, target)
            run("buildah", "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
            if name == "pause":
                run("buildah", "config", "--entrypoint", '["/p", "-P"]', container)
            else:
                run("buildah", "add", container, Path(sys.base_prefix).resolve(), "/usr/local")
            run("buildah", "commit", "--quiet", "--rm", container, f"localhost/{name}")
    certificates = "/etc/ssl/certs/ca-certificates.crt"  # A package mirror may have its own authority.
    flags = f"--pull-never --isolation chroot -v {certificates}:{certificates}:ro"
    subprocess.run(["make", "images", "BASE=localhost/debian", f"BUILD_FLAGS={flags}"], cwd=ROOT, check=True)


def confine():
    """As process 1 of the new namespaces."""
    assert os.getpid() == 1
    run("mount", "-t", "cgroup2", "none", "/sys/fs/cgroup")
    for folder in ("/run", "/var/lib", "/var/log"):
        run("mount", "-t", "tmpfs", "none", folder)
    for folder in ("/proc/sys", "/proc/sys/net"):
        run("mount", "--bind", folder, folder)
    run("mount", "-o", "remount,bind,ro", "/proc/sys")
    for name, value in KERNEL_SETTINGS.items():
        (stand_in := Path("/run", name.replace("/", "."))).write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{name}")
    run("mount", "--bind", "/dev/null", "/dev/kmsg")
    run("mount", "--make-rshared", "/")
    run("hostname", "node")
    run("ip", "link", "add", "cni0", "type", "bridge")
    run("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", "cni0")
    run("ip", "address", "add", f"{API_ADDRESS}/32", "dev", "lo")
    for interface in ("lo", "cni0"):
        run("ip", "link", "set", interface, "up")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "node", "tests/node", *sys.argv[2:]]
    tests = subprocess.Popen(command, env=os.environ | {"CONFINED_IN": str(FOLDER)})
    while (ended := os.wait())[0] != tests.pid:  # Orphans are ours to reap.
        pass
    return os.waitstatus_to_exitcode(ended[1])


def main():
    FOLDER.mkdir(exist_ok=True)
    storage = FOLDER / "storage.conf"
    storage.write_text(f'[storage]\ndriver = "overlay"\ngraphroot = "{FOLDER}/images"\nrunroot = "{FOLDER}/run"\n')
    os.environ.update(CONTAINERS_STORAGE_CONF=str(storage), BUILDER="buildah")
    again = [sys.executable, "-m", "tests.node"]
    subprocess.run(["unshare", "--mount", *again, "build"], check=True)

    group = Path(run("findmnt", "-nt", "cgroup2", "-o", "TARGET").split()[0], f"stillhouse-node-{os.getpid()}")
    group.mkdir()
    namespaces = ["--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--kill-child", "--mount-proc"]
    try:
        return subprocess.call(
            ["unshare", *namespaces, *again, "confine", *sys.argv[1:]],
            preexec_fn=lambda: (group / "cgroup.procs").write_text("0"),
        )
    finally:
        time.sleep(2)
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()


if __name__ == "__main__":
    sys.exit({"build": build_images, "confine": confine}.get("".join(sys.argv[1:2]), main)())
