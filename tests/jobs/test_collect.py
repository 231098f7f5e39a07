import json
import signal
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.random_model import save_random_model
from stillhouse.models.model import Model
from stillhouse.objectives.distill.teacher import Collector
from tests.support.ranks import Hook, send
from tests.support.rows import inline, plain_rows, png


@pytest.fixture
def scored(monkeypatch):
    """The ids of the rows that the teacher is given."""
    ids, original = [], Collector.collect

    def collect(self, rows, first=0):
        ids.extend(row.id for row in rows[first:])
        return original(self, rows, first)

    monkeypatch.setattr(Collector, "collect", collect)
    return ids


@pytest.mark.parametrize(
    ("stop", "expected", "kept"), [(signal.SIGKILL, -9, 64), (signal.SIGTERM, 143, 85), (signal.SIGINT, 130, 85)]
)
@pytest.mark.ranks
def test_a_stopped_job_continues_without_losing_or_repeating_a_row(project, scored, stop, expected, kept):
    project.write("train.jsonl", plain_rows(150))
    in_row_85 = Hook("stillhouse.objectives.distill.teacher.Collector._summarise", partial(send, stop), call=85)
    assert (project.stopped(in_row_85, "collect"), len(project.shards())) == (expected, 1)
    assert "unfinished" in project("status")
    assert "lacks the traces of 2 of 3 blocks" in project("train", expect=2)
    project("collect")
    assert scored == [f"r{number}" for number in range(kept, 150)]
    assert not list(project.store.rglob("*.part"))
    assert "Nothing to collect" in project("collect")

    project("collect", "store=undisturbed")
    undisturbed = sorted(project.folder.glob("undisturbed/traces/*/*.parquet"))
    assert [file.read_bytes() for file in project.shards()] == [file.read_bytes() for file in undisturbed]
    assert len({name for file in project.shards() for name in pq.read_table(file)["sample"].to_pylist()}) == 150


def test_a_new_file_costs_only_its_own_rows_and_other_runs_share_the_traces(project, scored):
    project.write("data/m.jsonl", plain_rows(5))
    project("run", "data.train=data")
    project.write("data/a.parquet", plain_rows(2, first=50))
    scored.clear()
    project("collect", "data.train=data")
    project("run", "data.train=data", "name=next", "train.lr=0.1", "objective.temperature=2", "objective.tail=drop")
    assert scored == ["r50", "r51"]


def test_whatever_changes_a_trace_changes_the_fingerprint(project, larger):
    settings = [
        "name=test",
        f"objective.teacher={larger}",
        "objective.top_k=8",
        "objective.temperature=3",
        "objective.intro=look",
        "objective.transition=go",
        "model.dtype=bfloat16",
        "model.processor.do_image_splitting=true",
    ]
    assert len({project.open(setting).archive.place for setting in settings}) == len(settings)


def test_a_teacher_with_other_tokens_is_refused_even_at_equal_size(project, tmp_path):
    file = save_random_model(tmp_path / "permuted") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["x"], tokens["y"] = tokens["y"], tokens["x"]
    file.write_text(json.dumps(tokenizer))
    assert "vocabulary is not the student's. 'x'" in project("collect", f"objective.teacher={file.parent}", expect=2)


def test_failed_rows_are_listed_left_out_and_budgeted(project):
    rows = plain_rows(10)
    rows[1]["teacher_images"] = [inline(png(0)[:60])]
    rows[4]["image"] = "absent.png"
    rows[7]["teacher_text"] = "9 " * 3000
    project.write("train.jsonl", rows)
    message = project("collect", expect=2)
    assert "3 of 10 rows" in message
    assert "data.failure_budget" in message
    assert project.shards() == []

    project("run", "data.failure_budget=0.3", "train.batch_size=1")
    listed = {line["id"]: line["reason"] for line in project.lines("skipped/train.jsonl")}
    assert listed.keys() == {"r1", "r4", "r7"}
    assert ["unreadable" in listed["r1"], "does not exist" in listed["r4"], "teacher" in listed["r7"]] == [True] * 3
    assert len(project.lines("metrics.jsonl")) == 2 * 7


def test_a_row_that_exhausts_memory_is_listed_and_its_neighbours_are_kept(project, monkeypatch):
    rows = plain_rows(10)
    rows[3]["teacher_text"] = "9" * 400
    project.write("train.jsonl", rows)
    original = Model.hidden

    def hidden(self, pack, attend=None):
        if max(map(len, pack.sequences)) > 400:
            raise torch.OutOfMemoryError
        return original(self, pack, attend)

    monkeypatch.setattr(Model, "hidden", hidden)
    assert "row 4: The teacher ran out of memory" in project("collect", expect=2)
    project("collect", "data.failure_budget=0.1")
    project("train", "data.failure_budget=0.1", "train.batch_size=1")
    assert [line["id"] for line in project.lines("skipped/train.jsonl")] == ["r3"]
    assert len(project.lines("metrics.jsonl")) == 2 * 9


def test_a_damaged_shard_stops_training_and_is_collected_again(project):
    project("collect")
    [shard] = project.shards()
    sound = shard.read_bytes()
    shard.write_bytes(sound[:500] + bytes(8) + sound[508:])
    assert "damaged" in project("train", expect=2)
    project("collect")
    assert shard.read_bytes() == sound


@pytest.mark.parametrize("column", ["targets", "sample", "position"])
def test_a_trace_of_other_tokens_or_content_is_an_error(project, column):
    project("collect")
    table = pq.read_table(project.shards()[0])
    rotated = table[column].take([*range(1, len(table)), 0])
    pq.write_table(table.set_column(table.column_names.index(column), column, rotated), project.shards()[0])
    assert "no trace that matches" in project("train", expect=2)


@pytest.mark.parametrize("interleaved", [False, True])
def test_thinkmorph_rows_run_end_to_end(project, interleaved):
    rows = [
        {
            "pid": "same",
            "question": f"what is {i}?",
            "answer": "red",
            "problem_image_0": {"bytes": png(i), "path": None},
            "reasoning_image_0": {"bytes": png(i + 9), "path": None},
            "resoning_thought_0": "first",
            "resoning_thought_1": "then",
            "full_text_only_thought": "in words",
        }
        for i in range(3)
    ]
    project.write("thoughts.parquet", rows)
    source = f"{{path: thoughts.parquet, interleaved: {interleaved}}}"
    project("run", f"data.train={source}", f"data.eval={source}")
    weights = torch.tensor(pq.read_table(project.shards()[0])["weights"][0].as_py())
    assert weights[-10:].min() > 1e-3
    assert (weights[:10].max() < 1e-5) == interleaved  # A picture cannot move the tokens before it.
    assert project.report()["metrics"]["base"]["answer_kl"] > 0
