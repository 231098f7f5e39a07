import pytest

from tests.support.control_plane import ControlPlane, Namespace


@pytest.fixture(scope="session")
def plane(tmp_path_factory, shared):
    with ControlPlane(tmp_path_factory.mktemp("plane"), shared.parent / "crds") as servers:
        yield servers.launch()


@pytest.fixture
def namespace(plane):
    return Namespace(plane)
