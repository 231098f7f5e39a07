import os
import socket
import subprocess
import time
import uuid
from dataclasses import replace
from pathlib import Path

import boto3
import pytest
from hypothesis import settings

from benchmarks.random_model import TINY, save_random_model
from stillhouse.models.loading import quieten_libraries
from stillhouse.store import locate, s3
from tests.support.needs import program, unavailable
from tests.support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
quieten_libraries()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No client's default can reach out, and no test sees another's cache."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "testkey",
        "AWS_SECRET_ACCESS_KEY": "testsecret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "KUBECONFIG": str(tmp_path / "kubeconfig"),
        "STILLHOUSE_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }.items():
        monkeypatch.setenv(name, value)
    s3.connect.cache_clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def larger(tmp_path_factory):
    """Another model with the same tokens, a wider body and a head padded to another size."""
    shape = replace(TINY, text=replace(TINY.text, width=48), vocabulary=400)
    return save_random_model(tmp_path_factory.mktemp("larger"), shape, seed=1)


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
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"ROOT_USER": "testkey", "ROOT_PASSWORD": "testsecret", "UPDATE": "off", "BROWSER": "off"}
    environment = os.environ | {f"MINIO_{k}": v for k, v in (options | {"CALLHOME_ENABLE": "off"}).items()}
    arguments = ["server", folder / "data", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    with subprocess.Popen([program("minio"), *arguments, "--quiet"], env=environment) as server:
        try:
            for _ in range(300):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def bucket(minio, isolated, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio)
    name = f"test-{uuid.uuid4().hex}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.cluster)])
def store(request, tmp_path):
    return locate(str(tmp_path / "root") if request.param == "folder" else request.getfixturevalue("bucket") + "/root")
