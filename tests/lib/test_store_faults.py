"""A real S3 server that fails in every way that a network and a busy server do."""

import random
import threading
import time
from types import SimpleNamespace

import pytest

from benchmarks.servers import FAULTS
from stillhouse.background import parallel
from stillhouse.errors import InterruptionError
from stillhouse.store import locate, s3_client

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None, time=time.time))


@pytest.mark.parametrize("fault", FAULTS)
def test_every_operation_outlasts_a_run_of_faults(proxy, bucket, tmp_path, fault):
    root = locate(bucket)
    (root / "first").write(b"content")

    def despite_faults(action):
        faults = iter([fault] * (2 if fault == "cut reply" else 6))  # More than boto3 itself tries.
        proxy.on_request = lambda *_: next(faults, None)
        return action()

    assert despite_faults((root / "first").read) == b"content"
    assert despite_faults(lambda: (root / "once").create(b"mine"))
    assert not despite_faults(lambda: (root / "once").create(b"another's"))
    despite_faults((root / "first").delete)
    assert despite_faults(lambda: [entry.path.name for entry in root.list()]) == ["once"]
    assert proxy.faults[fault] >= 5


def test_a_process_whose_first_reply_is_cut_tries_again(proxy, bucket):
    (locate(bucket) / "first").write(b"content")
    s3_client.connect.cache_clear()
    faults = iter(["cut reply"])
    proxy.on_request = lambda *_: next(faults, None)
    assert (locate(bucket) / "first").read() == b"content"


def test_large_objects_go_in_parallel_parts_and_long_listings_stay_whole(proxy, bucket, tmp_path):
    root, data, at_once = locate(bucket), random.Random(0).randbytes(60 << 20), []
    (tmp_path / "up").write_bytes(data)
    list(parallel(lambda number: (root / f"many/{number}").write(b""), range(1050)))
    proxy.fault_rate, proxy.bytes_per_second = 0.3, 400e6
    proxy.on_request = lambda *_: at_once.append(sum("partNumber" in path for _, path in [*proxy.in_flight.values()]))
    (root / "big").upload(tmp_path / "up")
    (root / "big").download(tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == data
    assert max(at_once) > 1
    assert sorted(int(entry.path.name) for entry in (root / "many").list()) == list(range(1050))


def test_a_restart_of_the_server_is_waited_out(minio, bucket):
    path = locate(f"{bucket}/key")
    path.write(b"before")
    minio.kill()
    restart = threading.Timer(1, minio.start)
    restart.start()
    assert path.read() == b"before"
    restart.join()


def test_a_long_outage_ends_in_a_restartable_error(proxy, bucket, monkeypatch):
    monkeypatch.setenv("STILLHOUSE_STORE_PATIENCE", "1")
    path = locate(f"{bucket}/key")
    path.write(b"before")
    proxy.on_request = lambda *_: "server error"
    with pytest.raises(InterruptionError, match="is failing") as error:
        path.write(b"after")
    assert error.value.exit_code >= 128


def test_unfinished_uploads_are_discarded_by_their_folder(bucket):
    client, name = s3_client.connect().client, bucket.removeprefix("s3://")
    keys = ["run/old/a", "run/new/a", "other/old/a"]
    for key in keys:
        client.create_multipart_upload(Bucket=name, Key=key)
    locate(f"{bucket}/run").discard_unfinished(lambda folder: folder.name == "old")
    # Without a prefix, MinIO also lists those of other buckets.
    assert [key for key in keys if client.list_multipart_uploads(Bucket=name, Prefix=key).get("Uploads")] == keys[1:]
