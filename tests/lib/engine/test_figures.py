"""What metrics.jsonl says of each step, validation included."""

import signal
from functools import partial

import pytest
import torch

from stillhouse.models.flops import StageFlops, TextFlops
from tests.support.ranks import Hook, pause, send
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json, plain_rows
from tests.support.training import load, samples_of

SFT = "objective.kind=sft"


@pytest.mark.ranks
def test_figures_cover_all_ranks_even_when_each_has_another_source(project):
    project.write("a.jsonl", as_json(MIXED[:1]))
    project.write("b.jsonl", as_json(MIXED[1:3]))
    settings = [SFT, "model.lora=null", "model.freeze=[]", "data.train=[a.jsonl, b.jsonl]", "train={steps: 1}"]
    slow = Hook("stillhouse.objectives.sft.SftObjective.prepare", partial(pause, 0.3), rank=2)
    project.ranks(3, "train", *settings, "train.parallelism=sharded", "cluster.peak_tflops=0.001", hooks=[slow])
    [line], reference = project.lines("metrics.jsonl"), Reference(project.model)
    assert line["loss"] == pytest.approx(reference.loss(MIXED[:3]).item(), rel=1e-5)
    expected = {"a": reference.loss(MIXED[:1]).item(), "b": reference.loss(MIXED[1:3]).item()}
    assert line["source_loss"] == pytest.approx(expected, rel=1e-5)
    for group, parts in {"vision": ["vision"], "projector": ["connector"], "language": ["text", "head"]}.items():
        weights = [w.flatten() for name, w in project.weights().items() if any(part in name for part in parts)]
        assert line["param_norm"][group] == pytest.approx(torch.cat(weights).norm().item(), rel=1e-5)

    run = project.open(*settings)
    model = load(run)
    sequences = [model.renderer.render(sample.student_view()) for sample in samples_of(run)]
    assert line["tokens"] == sum(map(len, sequences))
    assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"], rel=0.01)
    flops = TextFlops(model.renderer.family, model.decoder, model.head).of(sequences)
    flops += sum(StageFlops(stage, backward=True).of(4) for stage in model.sight.live)
    assert line["mfu"] == pytest.approx(flops / line["seconds"] / 3e9, rel=0.01)
    assert 0.2 < line["data_wait_seconds"] <= line["seconds"]


@pytest.mark.parametrize(("count", "kind"), [(1, "auto"), (2, "replicated"), (3, "sharded")])
@pytest.mark.ranks
def test_validation_answers_as_evaluate_does_and_leaves_training_as_it_was(project, count, kind):
    project.write("other.jsonl", plain_rows(3, first=200))
    settings = [SFT, f"train.parallelism={kind}", "model.freeze=[]", "model.lora.dropout=0.2"]
    settings += ["data.eval=[eval.jsonl, other.jsonl]"]
    project.ranks(count, "run", *settings, "name=plain")
    # Two rows leave the third rank without any.
    project.ranks(count, "train", *settings, "train.validation_steps=2", "train.validation_rows=2")
    torch.testing.assert_close(project.weights(), project.weights("plain"), rtol=0, atol=0)

    lines = project.lines("metrics.jsonl")
    assert [line["step"] for line in lines if "validation" in line] == [2, 4, 6]
    ours = project.lines("validation/step-000000006.jsonl")
    theirs = [line for line in project.lines("predictions.jsonl", "plain") if line["id"] in ("r100", "r200")]
    for one, other in zip(ours, theirs, strict=True):
        assert one["trained"] == other["trained"] | {"loss": pytest.approx(other["trained"]["loss"], rel=1e-4)}
    assert lines[-1]["validation"]["rows"] == 2


@pytest.mark.ranks
def test_a_validation_that_a_stop_cuts_short_is_made_up_for(project):
    settings = [SFT, "train.parallelism=sharded", "train.validation_steps=4"]
    stop = Hook("stillhouse.evaluation.examine._score", partial(send, signal.SIGTERM), call=1, rank=1)
    assert "saved at step 4" in project.ranks(2, "train", *settings, hooks=[stop], expect=143)
    assert not any("validation" in line for line in project.lines("metrics.jsonl"))
    project("train", *settings)
    assert ["validation" in line for line in project.lines("metrics.jsonl")] == [False] * 3 + [True] + [False] * 2
