"""Collecting, evaluating and reading on several ranks."""

import json
import signal
from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.ranks.team import Team
from stillhouse.store import locate
from tests.support.ranks import Hook, Ranks, pause, send
from tests.support.rows import plain_rows

TRACE = "stillhouse.objectives.distill.teacher.Trace"
SCORE = "stillhouse.evaluation.examine._score"


def note(file, place, *arguments):
    with file.open("a") as lines:
        print(getattr(arguments[place], "id", arguments[place]), file=lines)


def shards(folder):
    return {file.name: file.read_bytes() for file in folder.glob("traces/*/*.parquet")}


@given(st.lists(st.integers(1, 64), max_size=40), st.integers(1, 9))
def test_shares_cover_everything_once_and_differ_by_at_most_one_item(costs, size):
    shares = []
    for rank in range(size):
        team = Team()
        team.rank, team.size = rank, size
        shares.append(team.share(costs))
    assert sorted(number for share in shares for number in share) == list(range(len(costs)))
    loads = [sum(costs[number] for number in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_collect_scores_each_row_once_while_the_world_changes(project):
    project.write("train.parquet", plain_rows(400))
    project.ranks(1, "collect", "data.train=train.parquet", "store=alone", OMP_NUM_THREADS=1)
    noting = Hook(TRACE, partial(note, project.folder / "scored", 1))
    for count, nodes, victim in [(2, 1, 1), (3, 3, 0)]:
        hooks = [noting, Hook(TRACE, partial(send, signal.SIGTERM), call=10, rank=victim)]
        output = project.ranks(count, "collect", "data.train=train.parquet", nodes=nodes, hooks=hooks, expect=143)
        assert "every finished row stored" in output
    project.ranks(4, "collect", "data.train=train.parquet", nodes=2, hooks=[noting])
    times = Counter((project.folder / "scored").read_text().split())
    assert (len(times), max(times.values())) == (400, 1)
    assert shards(project.store) == shards(project.folder / "alone")
    assert "done, 400 of 400" in project("status", "data.train=train.parquet")


def test_two_nodes_give_the_same_run_as_one_process(project):
    project.write("train.jsonl", plain_rows(70))
    project.write("eval.jsonl", plain_rows(64, first=100) * 2 + plain_rows(70, first=200))
    settings = ["train.batch_size=24", "train.eps=1e-4"]
    project("run", *settings, "name=alone")
    project.ranks(2, "run", *settings, nodes=2, hooks=[Hook(SCORE, partial(note, project.folder / "scored", 2))])
    times = Counter((project.folder / "scored").read_text().split())
    assert (len(times), set(times.values())) == (134, {3})  # The teacher, the base model and the trained one.
    ours, theirs = (project.lines("predictions.jsonl", name) for name in ("test", "alone"))
    assert len(ours) == 198
    assert [(line["id"], line["trained"]["output"]) for line in ours] == [
        (line["id"], line["trained"]["output"]) for line in theirs
    ]
    ours, theirs = (project.report(name)["metrics"]["trained"] for name in ("test", "alone"))
    assert (ours["loss"], ours["kl"]) == pytest.approx((theirs["loss"], theirs["kl"]), rel=1e-4)


def test_more_ranks_than_rows(project):
    project.write("train.jsonl", plain_rows(2))
    project.write("eval.jsonl", plain_rows(1))
    output = project.ranks(3, "run", "train.parallelism=sharded", "evaluate.gate.min=1", expect=3)
    assert output.count("The gate failed") == output.count("Training: 2 of 2") == 1
    assert (project.report()["rows"], len(project.shards())) == (1, 1)


def test_evaluate_goes_on_with_another_number_of_ranks(project):
    project.write("eval.jsonl", plain_rows(200, first=100))
    project("train", "objective.kind=sft")
    kill = Hook("stillhouse.evaluation.results.Results.write", partial(send, signal.SIGKILL), call=2, rank=1)
    assert Ranks(project.arguments("evaluate", "objective.kind=sft"), 2, hooks=[kill]).wait()[0][1] == -9
    stored = sum(len(json.loads(file.read_text())["results"]) for file in project.store.glob("runs/*/results/*/*.json"))
    noting = Hook(SCORE, partial(note, project.folder / "scored", 2))
    project.ranks(3, "evaluate", "objective.kind=sft", hooks=[noting])
    assert stored >= 64
    assert stored + len((project.folder / "scored").read_text().split()) == 2 * 200
    assert [line["id"] for line in project.lines("predictions.jsonl")] == [f"r{n}" for n in range(100, 300)]


@pytest.mark.parametrize(
    ("job", "slow"), [("collect", Hook(TRACE, None, 1, 1)), ("train", Hook("stillhouse_jobs.train.export", None, 1, 0))]
)
def test_a_slow_collector_or_export_outlasts_every_timeout_and_rank_0_exits_last(project, job, slow):
    project.write("train.jsonl", plain_rows(70))
    if job == "train":
        project("collect")
    slow.action = partial(pause, 3)
    settings = ["cluster.peer_timeout_seconds=2", "train.batch_size=35"]
    ranks = Ranks(project.arguments(job, *settings), 2, nodes=2, hooks=[slow])
    ranks.processes[0].join(60)
    assert ranks.processes[1].exitcode == 0
    assert len(project.shards()) == 2
    assert ranks.wait()[0] == [0, 0]


@pytest.mark.cluster
def test_training_fetches_each_byte_once_and_a_resumed_run_skips_finished_windows(project, proxy, bucket):
    file = project.write("train.jsonl", [row | {"image": None} for row in plain_rows(3 * 64 * 64)])
    locate(f"{bucket}/train.jsonl").upload(file)
    settings = ["objective.kind=sft", f"data.train={bucket}/train.jsonl", "train={batch_size: 1024}"]
    project("check", *settings)

    def fetched(**options):
        proxy.fetched.clear()
        hooks = [Hook("stillhouse.objectives.sft.SftObjective.prepare", keep_one), *options.pop("hooks", [])]
        project.ranks(3, "train", *settings, hooks=hooks, **options)
        return sum(size for path, size in proxy.fetched.items() if path.endswith(".jsonl")) / file.stat().st_size

    stop = Hook("stillhouse.engine.optimizer.Optimizer.step", partial(send, signal.SIGTERM), call=9, rank=0)
    assert fetched(hooks=[stop], expect=143) == pytest.approx(1, abs=0.01)
    assert fetched() == pytest.approx(1 / 3, abs=0.01)


def keep_one(_, samples):
    del samples[1:]
