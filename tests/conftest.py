import atexit
import gc
import os
import uuid
from dataclasses import replace
from pathlib import Path

import boto3
import pytest
from hypothesis import settings

from benchmarks.random_model import TINY, save_random_model, save_whisper
from benchmarks.servers import CLIENT_ENVIRONMENT, Minio, Proxy
from stillhouse.models.loading import quieten_libraries
from stillhouse.store import locate, s3_client
from tests.support.needs import program, unavailable
from tests.support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
quieten_libraries()
gc.freeze()  # Each model that is loaded collects garbage first, which would search all the imports.
atexit.register(gc.unfreeze)  # Or Triton reports them as leaks.


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Let the tests see the GPU.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "ranks":
            item.add_marker("ranks")
    # The longest go first, so that no worker is left with them at the end.
    items.sort(key=lambda item: not (item.get_closest_marker("release") or item.get_closest_marker("chaos")))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, pytestconfig):
    """No client's default can reach out, and no test sees another's cache."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "PET_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        **CLIENT_ENVIRONMENT,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "KUBECONFIG": str(tmp_path / "kubeconfig"),
        "STILLHOUSE_CACHE": str(tmp_path / "cache"),
        **({} if pytestconfig.getoption("gpu") else {"CUDA_VISIBLE_DEVICES": ""}),
    }.items():
        monkeypatch.setenv(name, value)
    s3_client.connect.cache_clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def larger(tmp_path_factory):
    """Another model with the same tokens, a wider body and a head padded to another size."""
    shape = replace(TINY, text=replace(TINY.text, width=48), vocabulary=400)
    return save_random_model(tmp_path_factory.mktemp("larger"), shape, seed=1)


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def project(tmp_path, tiny, capsys):
    return Project(tmp_path / "project", tiny, capsys)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("STILLHOUSE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        unavailable(f"{folder} holds no public test data; set STILLHOUSE_SHARED")
    return folder / "data"


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(program("minio"), tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def proxy(minio, bucket, monkeypatch):
    """Stands between every client and the bucket."""
    with Proxy(minio.port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.address)
        s3_client.connect.cache_clear()
        yield server


@pytest.fixture
def bucket(minio, isolated, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.address)
    name = f"test-{uuid.uuid4().hex}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.cluster)])
def store(request, tmp_path):
    return locate(str(tmp_path / "root") if request.param == "folder" else request.getfixturevalue("bucket") + "/root")
