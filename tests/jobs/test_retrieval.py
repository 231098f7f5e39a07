"""The three jobs, `check` and `embed` for the contrastive objective."""

import json
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from stillhouse.models import embedding
from stillhouse.models.model import Model
from stillhouse.runs import vectors
from tests.support.ranks import Hook, send
from tests.support.rows import inline, pair_rows, png
from tests.support.vectors import stock_sides, stock_vector

MINING = "objective.mine={negatives: 3, margin: 0.01}"


@pytest.fixture
def pairs(project):
    project.write("train.jsonl", pair_rows(10))
    project.write("eval.jsonl", pair_rows(12, first=100))
    project.recipe.write_text(project.recipe.read_text().replace("distill", "contrastive"))
    return project


def stock(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return model, AutoProcessor.from_pretrained(folder)


def embedded(project, *options, data="eval.jsonl", expect=0):
    arguments = [project.recipe, project.folder / data, output := project.folder / "vectors.parquet"]
    said = project.command(["embed", *map(str, arguments), *options], expect)
    return said if expect else pq.read_table(output).to_pydict()


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_the_report_embed_and_the_manuals_snippet_agree_with_the_stock_model(pairs, pooling, monkeypatch):
    settings = [f"objective={{kind: contrastive, pooling: {pooling}, query_prompt: 'is ', target_prompt: 'red '}}"]
    assert "⟦" in pairs("check", *settings)
    assert "Precision@1" in pairs("run", *settings, "train.validation_steps=6")
    rows, lines = pair_rows(12, first=100), pairs.lines("predictions.jsonl")
    for role, folder in {"base": pairs.model, "trained": pairs.run_folder() / "model"}.items():
        queries = stock_sides(*stock(folder), rows, prompt="is ", pooling=pooling)[0]
        targets = stock_sides(*stock(folder), rows, prompt="red ", pooling=pooling)[1]
        scores = queries @ targets.T
        ranks = (scores >= scores.diagonal()[:, None]).sum(1)
        assert [line[role]["rank"] for line in lines] == ranks.tolist()
        assert pairs.report()["metrics"][role]["mrr"] == pytest.approx((1 / ranks).mean())
    assert pairs.lines("metrics.jsonl")[-1]["validation"] == pairs.report()["metrics"]["trained"]
    assert (pairs.run_folder() / "report.html").read_text().count("data:image/jpeg") > 24

    table = embedded(pairs)
    assert table["id"] == [row["id"] for row in rows]
    ours = torch.tensor([table["query"], table["target"]])
    torch.testing.assert_close(ours, torch.stack([queries, targets[:12]]), atol=1e-5, rtol=0)

    [snippet] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/retrieval.md").read_text(), re.S)
    monkeypatch.chdir(pairs.folder)
    Path("cat.png").write_bytes(png(1))
    exec(snippet.replace("runs/emoji", "runs/test"), names := {})
    assert isinstance(names["picture"], Image.Image)
    pairs.write("one.jsonl", [{"query": "a grinning cat", "target": "cat.png"}])
    Path("vectors.parquet").unlink()
    table = embedded(pairs, data="one.jsonl")
    for side in ("query", "target"):
        torch.testing.assert_close(names[side], torch.tensor(table[side][0]), atol=1e-5, rtol=0)


def test_it_learns_and_the_gate_and_promotion_work(pairs):
    colours = ["red", "green", "blue", "black"]
    pairs.write("train.jsonl", [{"query": c, "target": inline(png(n))} for n, c in enumerate(colours)])
    settings = ["data.eval=train.jsonl", "evaluate={gate: {min: 1}, promote_to: best}"]
    pairs("run", *settings, "train={steps: 40, batch_size: 4, lr: 0.01}", "objective.temperature=0.1")
    assert pairs.report()["metrics"]["base"]["precision_at_1"] < 1
    assert "Nothing to evaluate" in pairs(
        "evaluate", *settings, "train={steps: 40, batch_size: 4, lr: 0.01}", "objective.temperature=0.1"
    )

    weak = ["name=weak", "train={steps: 1, lr: 1.0e-9}", "objective.pooling=mean"]
    assert "The gate failed: precision_at_1" in pairs("run", *settings, *weak, expect=3)
    report = pairs.report("weak")
    assert report["metrics"]["promoted"] == pairs.report()["metrics"]["trained"]
    assert report["comparison"]["differences"]["precision_at_1"]["difference"] < 0
    assert "stillhouse embed" in pairs.command(["predict", str(pairs.run_folder()), "-q", "a"], expect=2)


def test_a_step_that_runs_out_of_memory_goes_on_with_grad_cache(pairs, monkeypatch):
    pairs("train", "name=roomy", "train.epochs=1")
    hidden = Model.hidden

    def cramped(model, pack):
        if len(pack.sequences) > 6:
            raise torch.OutOfMemoryError
        return hidden(model, pack)

    monkeypatch.setattr(Model, "hidden", cramped)
    assert "Out of memory. Going on" in pairs("train", "train.epochs=1")
    ours, theirs = ([line["grad_norm"] for line in pairs.lines("metrics.jsonl", name)] for name in ("test", "roomy"))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_candidates_that_rows_share_are_embedded_once(pairs, monkeypatch):
    for n in range(3):
        (pairs.folder / f"{n}.png").write_bytes(png(n))
    lists = [
        {"tgt_text": ["<|image_1|>"] * 3, "tgt_img_path": [f"{(n + k) % 3}.png" for k in range(3)]} for n in range(70)
    ]
    pairs.write("eval.jsonl", [{"qry_text": f"is {n}", "qry_img_path": ""} | row for n, row in enumerate(lists)])
    counts = []

    def counted(*arguments):
        counts.append(len(found := embedding.embed(*arguments)))
        return found

    monkeypatch.setattr(vectors, "embed", counted)
    pairs(f"evaluate --model {pairs.model}")
    assert counts == [64 + 3, 6]
    [file] = pairs.run_folder().glob("scored/*/predictions.jsonl")
    assert {json.loads(line)["candidates"] for line in file.read_text().splitlines()} == {3}


def mined(project, *settings):
    run = project.open(*settings)
    return [
        [item.key for item in run.negatives.added_to(row).turns[len(row.turns) :]] for row in run.train_data.samples()
    ]


def test_mining_takes_the_nearest_targets_that_are_clearly_below_the_right_one(pairs):
    assert "asks for no hard negatives" in pairs("collect")
    assert not (pairs.store / "traces").exists()
    rows = [row | {"negatives": []} for row in pair_rows(12)]
    rows[1]["query"] = rows[0]["query"]
    pairs.write("train.jsonl", rows)
    assert "stillhouse collect" in pairs("train", MINING, expect=2)
    pairs("collect", MINING)
    queries, targets = stock_sides(*stock(pairs.model), rows)
    keys = [sample.turns[1].key for sample in pairs.open().train_data.samples()]
    expected = []
    for row, scores in enumerate(queries @ targets.T):
        wrong = [n for n in scores.argsort(descending=True).tolist() if rows[n]["query"] != rows[row]["query"]]
        expected.append({keys[n] for n in [n for n in wrong if scores[n] < scores[row] - 0.01][:3]})
    assert list(map(set, mined(pairs, MINING))) == expected
    assert {len(each) for each in expected} > {3}

    pairs("train", MINING)
    pairs("train", "name=plain")
    assert pairs.lines("metrics.jsonl")[0]["tokens"] > pairs.lines("metrics.jsonl", "plain")[0]["tokens"]
    assert "collect:  done" in pairs("status", MINING)


def test_a_damaged_shard_is_made_again_and_new_data_reuses_the_old_vectors(pairs):
    pairs("collect", MINING)
    expected, shard = mined(pairs, MINING), next(Path(str(pairs.open(MINING).negatives.place)).iterdir())
    [old] = set(pairs.shards()) - {shard}
    shard.write_bytes(shard.read_bytes()[:-20])
    assert "damaged" in pairs("train", MINING, expect=2)
    pairs("collect", MINING)
    assert mined(pairs, MINING) == expected
    before = old.stat().st_mtime_ns
    pairs("collect", MINING, "data.train=[train.jsonl, eval.jsonl]")
    assert (old.stat().st_mtime_ns, len(list(old.parent.iterdir()))) == (before, 2)


@pytest.mark.ranks
def test_mining_and_scores_do_not_depend_on_the_ranks_or_on_a_stop(pairs):
    rows = [{"query": f"is {n}", "target": f"red {n % 50}"} for n in range(140)]
    for name in ("train.jsonl", "eval.jsonl"):
        pairs.write(name, rows)
    settings = [MINING, "train={steps: 2, batch_size: 8, validation_steps: 2, lr: 0.01, eps: 1.0e-4}"]
    pairs("run", *settings, "store=alone")
    stop = Hook("stillhouse.traces.vectors.Vectors.write", partial(send, signal.SIGTERM), call=1, rank=0)
    pairs.ranks(2, "collect", *settings, hooks=[stop], expect=143)
    assert 1 <= len(pairs.shards()) < 3
    pairs.ranks(4, "run", *settings, "train.parallelism=sharded")
    assert mined(pairs, *settings) == mined(pairs, *settings, "store=alone")
    alone = json.loads((pairs.folder / "alone/runs/test/report.json").read_text())["metrics"]
    assert pairs.report()["metrics"]["base"] == alone["base"]
    assert pairs.report()["metrics"]["trained"]["mrr"] == pytest.approx(alone["trained"]["mrr"], abs=1e-3)


def test_embed_takes_one_side_and_refuses_what_would_lose_data(pairs):
    pairs("train")
    pairs.write("corpus.jsonl", [{"photo": inline(png(1)), "caption": "a"}])
    assert "--column query=" in embedded(pairs, data="corpus.jsonl", expect=2)
    table = embedded(pairs, "-c", "target=photo", data="corpus.jsonl")
    expected = stock_vector(*stock(pairs.run_folder() / "model"), inline(png(1)))
    assert table["query"] == [None]
    np.testing.assert_allclose(table["target"][0], expected, atol=1e-5)
    assert "exists already" in embedded(pairs, expect=2)
    (pairs.folder / "vectors.parquet").unlink()
    pairs.write("corpus.jsonl", [{"target": "a"}, {"target": "gone.png"}])
    assert "row 2: The image" in embedded(pairs, data="corpus.jsonl", expect=2)
    assert not (pairs.folder / "vectors.parquet").exists()


def test_a_second_run_keeps_the_first_ones_pooling_and_prompts_and_embed_asks_for_the_instruction(pairs):
    first = "objective={kind: contrastive, pooling: mean, query_prompt: 'is ', target_prompt: 'red '}"
    pairs("train", "name=first", "train.epochs=1", first)
    start = f"model.path={pairs.run_folder('first') / 'model'}"
    pairs("train", start, "train.epochs=1", "objective.target_prompt=''", "data.train.0.prompt=what")
    saved = json.loads((pairs.run_folder() / "model/embedding.json").read_text())
    assert [saved[key] for key in ("pooling", "query_prompt", "target_prompt")] == ["mean", "is ", ""]
    pairs.write("eval.jsonl", [{"query": "blue"}])
    assert "trained with a prompt: 'what'" in embedded(pairs, expect=2)
    expected = stock_vector(*stock(pairs.run_folder() / "model"), "is what\nblue", pooling="mean")
    np.testing.assert_allclose(embedded(pairs, "--prompt", "what")["query"][0], expected, atol=1e-5)


@pytest.mark.parametrize("file", ["train.jsonl", "eval.jsonl"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"query": query, "target": "a", "negative": "a"} for query in "bc"], "no target is ever wrong"),
        ([{"query": "a", "target": target} for target in "bc"], "no target is ever wrong"),
        ([{"query": "a", "target": "b", "candidates": ["b"]}], "no candidate but its own target"),
    ],
)
def test_rows_that_could_only_score_full_marks_are_refused_before_training(pairs, file, rows, message):
    pairs.write(file, rows)
    assert message in pairs("run", expect=2)
    assert not (pairs.run_folder() / "checkpoints").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("evaluate.gate={metric: accuracy, min: 0.5}", "Use one of precision_at_1"),
        ("data.train.0.system=hello", "data.train.0.system does not suit"),
        ("data.max_length=12", "data.max_length is 12"),
    ],
)
def test_mistakes_are_named_before_any_training(pairs, setting, message):
    assert message in pairs("train", setting, expect=2)
