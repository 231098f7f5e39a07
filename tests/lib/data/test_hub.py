import hashlib
import json
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from stillhouse.cluster.portable import with_todays_files
from stillhouse.errors import InputError, InterruptionError
from stillhouse.recipe.data import Source
from stillhouse.store.hub import describe
from tests.support.data import jsonl, parquet, samples, scan_sources, serving
from tests.support.rows import plain_rows, png

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `files` and `card` as the data set org/set, to the hub's own client."""

    def answer(address):
        path = unquote(urlsplit(address).path)
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in server.files.items()}
        if path in [f"/api/datasets/org/set{revision}" for revision in ("", f"/revision/{COMMIT}")]:
            siblings = [{"rfilename": n, "size": len(server.files[n]), "blobId": blob} for n, blob in hashes.items()]
            info = {"id": "org/set", "sha": COMMIT, "siblings": siblings, "cardData": server.card}
            return server.status, {}, json.dumps(info).encode()
        if (name := path.removeprefix(f"/datasets/org/set/resolve/{COMMIT}/")) in hashes:
            return 200, {"X-Repo-Commit": COMMIT, "ETag": hashes[name]}, server.files[name]
        return 404, {}, b""

    with serving(answer) as server:
        server.files, server.card, server.status = {}, None, 200
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        settings = {"ENDPOINT": server.address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.address)
        describe.cache_clear()
        yield server


def answers(key="data.train", path="hf://datasets/org/set", **source):
    return [sample.turns[-1].text for sample in samples(scan_sources([Source(path=path, **source)], key=key))]


def named(*names):
    rows = {name: [{"question": "Q", "answer": name}] for name in names}
    return {name: parquet(rows[name]) if name.endswith("parquet") else jsonl(rows[name]) for name in names}


def test_the_card_names_subsets_and_splits(hub):
    hub.files = named("en/a.parquet", "en/b.parquet", "fr/a.parquet")
    english = [{"split": "train", "path": "en/a*"}, {"split": "dev", "path": ["en/b.parquet"]}]
    hub.card = {"configs": [{"config_name": "en", "data_files": english}, {"config_name": "fr", "data_files": "fr/*"}]}
    assert answers(subset="en") + answers(subset="en", split="dev") + answers(subset="fr") == list(hub.files)
    with pytest.raises(InputError, match=r"data\.train\.0\.subset: .* Choose from: en, fr"):
        answers()
    with pytest.raises(InputError, match=r"data\.eval\.0\.split: .* no split 'test'\. Choose from: dev, train"):
        answers("data.eval", subset="en")


def test_without_a_card_the_names_of_files_decide(hub):
    hub.files = named("train/contest.jsonl", "x_test.jsonl", "val.jsonl", "data/hard-00000-of-00001.parquet")
    assert answers() + answers("data.eval") + answers(split="validation") + answers(split="hard") == list(hub.files)


def test_only_what_is_read_is_downloaded(hub):
    row = {"image": "../pictures/a.png", "question": "Q", "answer": "A"}
    hub.files = {"d/a.jsonl": jsonl([row]), "d/b.jsonl": jsonl([row]), "pictures/a.png": png(0), "pictures/b.png": b""}
    assert answers(limit=1) == answers(limit=1) == ["A"]
    fetched = [path.split(f"{COMMIT}/")[1] for method, path in hub.requests if method == "GET" and "resolve" in path]
    assert fetched == ["d/a.jsonl", "pictures/a.png"]


def test_a_wrong_name_is_final_and_an_outage_is_not(hub):
    with pytest.raises(InputError, match="org/other is neither a folder"):
        answers(path="hf://datasets/org/other")
    hub.status = 500
    with pytest.raises(InterruptionError, match="Run again"):
        answers()


def test_a_run_by_name_records_the_commit(hub, project):
    hub.files = {"train.parquet": parquet(plain_rows(4)), "test.parquet": parquet(plain_rows(2, first=50))}
    settings = ["data={train: org/set, eval: 'hf://org/set'}", "objective.kind=sft", "train.epochs=1"]
    project("run", *settings)
    assert project.report()["rows"] == 2
    assert f"revision: {COMMIT}" in (project.run_folder() / "recipe.yaml").read_text()
    assert "training files" not in project("status", *settings)
    assert with_todays_files(project.open(*settings).recipe)[0].data.train[0].revision == COMMIT
