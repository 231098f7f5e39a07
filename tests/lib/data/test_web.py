import shutil

import pytest

from stillhouse.data import encoded, web
from stillhouse.data.web import Web, web_path
from stillhouse.errors import RowError
from tests.support.data import jsonl, reasons, samples, scan, serving
from tests.support.rows import png


def rows(folder, *addresses):
    (folder / "rows.jsonl").write_bytes(jsonl({"image": a, "question": "Q", "answer": "A"} for a in addresses))
    return folder / "rows.jsonl"


def picture(_):
    return 200, {}, png(0)


def test_a_listed_host_is_asked_once_and_may_then_go_away(tmp_path):
    with serving(picture) as server:
        file = rows(tmp_path, f"{server.address}/a.png")
        assert "not in data.web_hosts" in reasons(scan(file))[0]
        assert server.requests == []
        assert len(scan(file, hosts=[server.host])) == 1
        assert len(server.requests) == 1
    assert samples(scan(file, hosts=[server.host]))[0].pictures[0].data == png(0)


def test_a_redirect_is_followed_only_to_listed_hosts(tmp_path):
    with serving(picture) as other, serving(lambda path: (302, {"Location": other.address + path}, b"")) as server:
        file = rows(tmp_path, f"{server.address}/a.png")
        assert f"redirects elsewhere. The host {other.host} is not" in reasons(scan(file, hosts=[server.host]))[0]
        assert other.requests == []
        assert len(scan(file, hosts=[server.host, other.host])) == 1


def test_failures_name_their_cause_without_the_signature_and_stand_until_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(encoded, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(web._RETRY, "backoff_factor", 0)
    answers = {
        "gone": ((404, {}, b""), "answers 404"),
        "busy": ((503, {}, b""), "answers 503"),
        "loop": ((302, {"Location": "/loop?hunter2"}, b""), "redirects more than"),
        "file": ((302, {"Location": f"file://{tmp_path}/rows.jsonl"}, b""), "redirects elsewhere"),
        "large": ((200, {"Content-Length": 1 << 30}, b""), "larger than 1 MiB"),
        "endless": ((200, {"Content-Length": None}, bytes(1 + (1 << 20))), "larger than 1 MiB"),
        "cut": ((200, {"Content-Length": 999}, b"x"), "cannot be fetched"),
    }
    with serving(lambda path: answers[path[1:].partition("?")[0]][0]) as server:
        file = rows(tmp_path, *(f"{server.address}/{name}?hunter2" for name in answers))
        found = reasons(scan(file, hosts=[server.host]))
        assert all(cause in reason for (_, cause), reason in zip(answers.values(), found, strict=True)), found
        assert not [path for path in (tmp_path / "cache").rglob("*.*") if b"hunter2" in path.read_bytes()]
        answers["busy"] = (picture(""), "")
        asked = len(server.requests)
        assert (len(scan(file, hosts=[server.host])), len(server.requests)) == (0, asked)
        shutil.rmtree(found[0].partition("To try again, delete ")[2].removesuffix("."))
        assert len(scan(file, hosts=[server.host])) == 1


@pytest.mark.parametrize(
    ("address", "is_listed"),
    [
        ("https://A.example/x", True),
        ("http://deep.cdn.b.example:80/x", True),
        ("https://a.example:8443/x", False),
        ("https://not-a.example/x", False),
        ("https://a.example.c.example/x", False),
        ("https://notb.example/x", False),
        ("https://a.example@c.example/x", False),
        ("https://c.example\\@a.example/x", False),
        ("https://user:hunter2@a.example/x", False),
    ],
)
def test_which_addresses_a_list_of_hosts_covers(address, is_listed):
    """Nothing is fetched."""
    try:
        assert web_path(address, Web(("a.example", "*.b.example"), None)) and is_listed
    except RowError as error:
        assert not is_listed
        assert "hunter2" not in str(error)
