"""Every objective gives the same run however it is spread and however it is stopped. A new one joins OBJECTIVES."""

import signal
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor

from tests.support.ranks import Hook, Ranks, send, send_once_there
from tests.support.robots import ACTION, SOURCES, add_robots
from tests.support.rows import MIXED, as_json, clip, inline, pair_rows, plain_rows

OBJECTIVES = {"sft": ["objective.kind=sft"], "distill": ["objective.kind=distill"]}
OBJECTIVES["on_policy"] = [
    "objective={kind: on_policy, max_new_tokens: 6, samples_per_prompt: 2, ce_weight: 0.1, ema_decay: 0.5}"
]
OBJECTIVES["contrastive"] = [
    "objective={kind: contrastive, temperature: 0.5, symmetric: true, hardness: 1, target_chunk: 2}",
    "data={train: [pairs.jsonl, repeats.jsonl]}",
]
OBJECTIVES["action"] = [*ACTION, "objective.decoder=diffusion", "objective.flow_weight=1"]
OBJECTIVES["action"] += ["objective.expert_attention=true", f"data.train=[{', '.join(SOURCES)}, one.jsonl]"]
TUNINGS = {"lora": [], "whole": ["model.lora=false", "model.freeze=[]"]}
# Nine rows from two sources, so that an epoch's last step leaves all ranks but one empty. Small packs give
# ranks unequal numbers of passes. Adam's usual epsilon would blow up gradients that are only rounding.
COMMON = [
    "data.train=[mixed.jsonl, train.jsonl]",
    "train={epochs: 2, batch_size: 4, lr: 0.003, eps: 1.0e-4, weight_decay: 0.1, micro_batch_tokens: 60}",
]
STEP = "stillhouse.engine.optimizer.Optimizer.step"


def keep_gradients(file, optimizer, _, idle):
    """As they are before clipping and before Adam, which would hide a wrong scale."""
    kept = torch.load(file) if file.exists() and not _rank() else []
    gradients = {name: weight.grad for name, weight in optimizer._model.trainable.items()}
    whole = {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in gradients.items() if g is not None}
    if not _rank():
        torch.save([*kept, {name: g.clone() for name, g in whole.items() if g.any()}], file)


def _rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


@pytest.fixture(params=OBJECTIVES)
def settings(request, project):
    project.write("mixed.jsonl", as_json(MIXED))
    project.write("train.jsonl", [row | {"image": None} for row in plain_rows(5)])
    project.write("pairs.jsonl", pair_rows(5))
    project.write("repeats.jsonl", [{"query": f"is {n // 2} red?", "target": ["yes", "no"][n % 2]} for n in range(4)])
    project.write("one.jsonl", plain_rows(2))
    add_robots(project)
    project("collect", *COMMON, *OBJECTIVES[request.param])
    return [*COMMON, *OBJECTIVES[request.param]]


def train(project, name, count, *settings, **options):
    hook = Hook(STEP, partial(keep_gradients, project.folder / f"{name}.gradients"))
    output = project.ranks(count, "train", *settings, f"name={name}", hooks=[hook], **options)
    return torch.load(project.folder / f"{name}.gradients"), output


def assert_same_run(project, name, expected):
    torch.testing.assert_close(project.weights(name), project.weights(expected), rtol=0, atol=2e-5)
    for ours, theirs in zip(*(project.lines("metrics.jsonl", each) for each in (name, expected)), strict=True):
        for key in (
            "step",
            "loss",
            "nce" if "nce" in theirs else "ce",
            "source_loss",
            "grad_norm",
            "param_norm",
            "lr",
            "tokens",
        ):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4), (name, ours["step"], key)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_gradients_and_weights_do_not_depend_on_the_spread(project, settings, tuning):
    settings += TUNINGS[tuning]
    expected, _ = train(project, "alone", 1, *settings)
    assert len(expected) == 6
    for count, kind in [(2, "replicated"), (3, "replicated"), (2, "sharded"), (3, "sharded")]:
        gradients, output = train(project, f"{kind}{count}", count, *settings, f"train.parallelism={kind}")
        assert f"{count} ranks (cpu), {kind}" in output
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=2e-5)
        assert_same_run(project, f"{kind}{count}", "alone")


def test_a_run_that_is_killed_and_spread_anew_each_time_ends_the_same(project, settings):
    settings += [*TUNINGS["whole"], "train.checkpoint_steps=1"]
    project("train", *settings, "name=alone")

    def attempt(count, kind, stop, **options):
        arguments = project.arguments("train", *settings, f"train.parallelism={kind}")
        return Ranks(arguments, count, hooks=[stop], **options).wait()

    kill = partial(send_once_there, signal.SIGKILL, project.run_folder(), "checkpoints/*/commit.json")
    codes, output = attempt(3, "sharded", Hook(STEP, kill, call=3, rank=1))
    assert codes == [128, -9, 128], output
    codes, output = attempt(4, "hybrid", Hook(STEP, partial(send, signal.SIGTERM), call=1, rank=3), nodes=2)
    assert codes == [143] * 4, output
    assert "Continuing after step" in output
    assert "4 ranks (cpu), hybrid" in output
    codes, output = attempt(2, "replicated", Hook(STEP, partial(send, signal.SIGTERM), call=1, rank=0))
    assert codes == [143] * 2, output
    assert "Continuing after step" in project.ranks(2, "train", *settings, "train.parallelism=sharded")
    assert_same_run(project, "test", "alone")


def test_a_mix_with_video_does_not_depend_on_the_ranks_or_on_a_stop(project):
    project.write("video.jsonl", [{"video": inline(clip(n)), "question": "how long?", "answer": n} for n in (3, 5)])
    sources = "[{path: train.jsonl, samples: 7}, {path: video.jsonl, samples: 5, frames: 2}]"
    settings = [*COMMON, *OBJECTIVES["sft"], f"data.train={sources}"]
    project("train", *settings, "name=alone")
    project.ranks(2, "train", *settings, hooks=[Hook(STEP, partial(send, signal.SIGTERM), call=2)], expect=143)
    assert len(project.lines("metrics.jsonl")) < 6
    project("train", *settings)
    assert_same_run(project, "test", "alone")
