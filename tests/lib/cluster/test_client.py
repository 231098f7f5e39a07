import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from stillhouse.cluster import client


@pytest.fixture
def replying(monkeypatch):
    """A client whose server gives these statuses and then repeats the last, with a clock that only sleeping moves."""
    parts = {"cluster": {"server": "http://127.0.0.1:9"}, "user": {}, "context": {"cluster": "a", "user": "a"}}
    config = {f"{kind}s": [{"name": "a", kind: part}] for kind, part in parts.items()}
    Path(os.environ["KUBECONFIG"]).write_text(yaml.safe_dump(config | {"current-context": "a"}))
    slept = []
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))

    def connect(*statuses):
        replies = itertools.chain(statuses, itertools.repeat(statuses[-1]))
        monkeypatch.setattr(client.Kubernetes, "_once", lambda *_: (next(replies), "{}"))
        kubernetes = client.Kubernetes("test")
        kubernetes.get("Job", "first")
        return kubernetes, slept

    return connect


def test_a_server_that_has_just_restarted_may_refuse_at_first(replying):
    kubernetes, _ = replying(200, 0, 0, 401, 403, 200, 403, 200)
    assert [kubernetes.get("Job", "a"), kubernetes.get("Job", "b")] == [{}, {}]


@pytest.mark.parametrize(("statuses", "seconds"), [((200, 403), 0), ((200, 0, 403), 30)])
def test_a_refusal_that_lasts_is_an_error(replying, statuses, seconds):
    kubernetes, slept = replying(*statuses)
    with pytest.raises(client.ForbiddenError):
        kubernetes.get("Job", "a")
    assert sum(slept) == seconds
