import os
from pathlib import Path

import pytest

from benchmarks.servers import Minio
from tests.node.__main__ import NODE_ADDRESS
from tests.node.node import Node
from tests.support.control_plane import Namespace
from tests.support.needs import program


@pytest.fixture(scope="session")
def node(tmp_path_factory, shared):
    if not (kept := os.environ.get("CONFINED_IN")):
        pytest.skip("only `make test-node` may start a kubelet")
    with Node(tmp_path_factory.mktemp("node"), Path(kept), shared.parent / "crds") as servers:
        yield servers.launch()


@pytest.fixture(scope="session")
def minio(node, tmp_path_factory):
    with Minio(program("minio"), tmp_path_factory.mktemp("minio"), NODE_ADDRESS) as server:
        yield server


@pytest.fixture
def namespace(node):
    namespace = Namespace(node.plane)
    namespace.kubectl("create", "secret", "generic", "store", *(f"--from-literal={pair}" for pair in _credentials()))
    node.plane.write_config(Path(os.environ["KUBECONFIG"]), node.plane.token, namespace.name)
    yield namespace
    namespace.kubectl("delete", "jobs,pods", "--all", "--grace-period=1")


def _credentials():
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED")
    return [f"{name}={os.environ[name]}" for name in names]
