"""One suite for the folder and for a real S3 server."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor
from io import BufferedReader
from unittest.mock import Mock

import pytest

from stillhouse.background import parallel
from stillhouse.errors import InputError, InterruptionError, MissingError
from stillhouse.store import locate, read_document, s3_client, write_document


@pytest.mark.parametrize("name", ["a", "a/b/c.bin", "with space & ünïcode +%20?.txt"])
@pytest.mark.parametrize("data", [b"", bytes(range(256))])
def test_what_is_written_is_read_and_listed(store, name, data):
    (store / name).write(data)
    assert (store / name).read() == data
    assert [(entry.path.below(store), entry.size) for entry in store.list()] == [(name, len(data))]
    assert list(store.list()) == [(store / name).stat()]


def test_absent_objects(store, tmp_path):
    (store / "folder/file").write(b"x")
    assert (store / "nothing").stat() is None
    assert (store / "folder").stat() is None
    assert list((store / "fold").list()) == []
    (store / "nothing").delete()
    for action in ((store / "nothing").read, (store / "nothing").open, lambda: (store / "no").download(tmp_path / "x")):
        with pytest.raises(MissingError):
            action()


def test_a_rewrite_changes_the_version_and_a_delete_removes(store):
    path = store / "key"
    path.write(b"one")
    before = path.stat()
    path.write(b"two")
    assert path.read() == b"two"
    assert path.stat().version != before.version
    path.delete()
    assert list(store.list()) == []


def test_ranges_and_seeking(store):
    data, choose = random.Random(0).randbytes(50_000), random.Random(1)
    (store / "key").write(data)
    with BufferedReader((store / "key").open(), 1000) as file:
        for _ in range(20):
            start, size = choose.randrange(len(data)), choose.randrange(1, 9000)
            file.seek(start)
            assert file.read(size) == (store / "key").read((start, start + size)) == data[start : start + size]
        assert file.seek(-3, os.SEEK_END) == len(data) - 3
        assert file.read() == data[-3:]


@pytest.mark.parametrize("across_file_systems", [False, True])
def test_a_scratch_file_is_stored_with_the_stores_permissions(tmp_path, monkeypatch, across_file_systems):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    (file := tmp_path / "up").write_bytes(b"weights")
    file.chmod(0o600)
    store = locate(str(tmp_path / "store"))
    (store / "copied").upload(file)
    if across_file_systems:
        monkeypatch.setattr(os, "link", refuse)
    (store / "shared").upload(file, is_scratch=True)
    assert file.samefile(store.path / "shared") != across_file_systems
    assert not file.samefile(store.path / "copied")
    file.unlink()
    assert (store / "shared").read() == b"weights"
    assert len({path.stat().st_mode for path in store.path.iterdir()}) == 1


def test_a_file_large_enough_for_several_parts(store, tmp_path):
    data = random.Random(0).randbytes(20 << 20)
    (tmp_path / "up").write_bytes(data)
    (store / "big").upload(tmp_path / "up")
    (store / "big").download(tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == data


def test_a_listing_longer_than_one_page(store):
    names = {f"{number % 3}/{number}" for number in range(1100)}
    list(parallel(lambda name: (store / name).write(b""), names))
    assert sorted(entry.path.below(store) for entry in store.list()) == sorted(names)


def test_a_reader_never_sees_half_a_write(store):
    versions = [bytes([number]) * 300_000 for number in range(2)]
    (store / "key").write(versions[0])

    def use(turn):
        return (store / "key").read() if turn % 2 else (store / "key").write(versions[turn // 2 % 2])

    assert all(seen in (None, *versions) for seen in parallel(use, range(60)))


def test_relative_paths(store):
    (store / "images/a").write(b"x")
    assert ((store / "data/rows.jsonl").parent / "./b").below(store) == "data/b"
    (store / "data/rows.jsonl").write(b"")
    assert ((store / "data/rows.jsonl").parent / "../images/a").read() == b"x"


def test_documents_name_their_version(store):
    assert read_document(store / "d.json") is None
    write_document(store / "d.json", {"a": 1})
    assert read_document(store / "d.json") == {"a": 1}
    for content, message in [(b'{"format_version": 99}', "Upgrade"), (b"{", "damaged"), (b"[]", "damaged")]:
        (store / "d.json").write(content)
        with pytest.raises(InputError, match=message):
            read_document(store / "d.json")


def test_a_failed_write_keeps_the_old_content_and_leaves_nothing(tmp_path):
    path = locate(str(tmp_path / "store/key"))
    path.write(b"old")
    with pytest.raises(InputError):
        path.upload(tmp_path / "absent")
    assert path.read() == b"old"
    assert [file.name for file in (tmp_path / "store").iterdir()] == ["key"]


def test_credentials_in_an_address_are_refused_and_not_repeated():
    with pytest.raises(InputError) as error:
        locate("s3://key:hunter2@bucket/path")
    assert "hunter2" not in str(error.value)


@pytest.mark.cluster
@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_credential_is_named_and_not_shown(bucket, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, "hunter2")
    path = locate(f"{bucket}/key")
    (tmp_path / "file").write_bytes(b"x")
    for action in (path.read, path.stat, lambda: path.write(b""), lambda: path.upload(tmp_path / "file")):
        with pytest.raises(InputError, match=variable) as error:
            action()
        assert "hunter2" not in str(error.value)


@pytest.mark.cluster
def test_a_missing_bucket_is_not_an_empty_one(bucket):
    with pytest.raises(InputError, match=r"bucket of .* does not exist"):
        list(locate(f"{bucket}-other/key").list())


def test_uploads_carry_no_checksum_framing():
    sent = []

    def capture(request, **_):
        sent.append(request)
        raise InterruptionError("not sent")

    s3_client.connect().client.meta.events.register("before-send", capture)
    with pytest.raises(InterruptionError):
        locate("s3://bucket/key").write(b"content")
    assert not [name for name in sent[0].headers if "checksum" in name.lower() or "trailer" in name.lower()]


def test_an_unreachable_server_is_worth_a_restart(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    with pytest.raises(InterruptionError) as error:
        locate("s3://bucket/key").read()
    assert error.value.exit_code >= 128


def test_of_racing_conditional_writers_one_wins(store):
    for name in map(str, range(5)):
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map((store / name).create, [bytes([writer]) for writer in range(8)]))
        assert won.count(True) == 1
        assert (store / name).read() == bytes([won.index(True)])
    assert len(list(store.list())) == 5


def test_of_racing_replacements_one_wins(store):
    for turn in range(5):
        (store / "key").write(b"old %d" % turn)
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map((store / "key").swap, [b"old %d" % turn] * 8, [bytes([writer]) for writer in range(8)]))
        assert won.count(True) == 1
        assert (store / "key").read() == bytes([won.index(True)])
    assert [entry.path.name for entry in store.list()] == ["key"]


def test_a_conditional_write_works_on_a_file_system_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    path = locate(str(tmp_path / "key"))
    assert [path.create(b"one"), path.create(b"two"), path.read()] == [True, False, b"one"]
