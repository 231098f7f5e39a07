"""On-policy losses and gradients against dense float32 formulas over plain transformers."""

import json
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from stillhouse.data.images import Noise
from stillhouse.engine.gradients import accumulate
from stillhouse.models import model as model_module
from stillhouse.objectives.on_policy.objective import OnPolicyObjective, teacher_prompt
from tests.lib.models.test_generation import favour
from tests.support.ranks import Hook, send
from tests.support.reference import Reference, with_hints
from tests.support.rows import MIXED, as_json, plain_rows
from tests.support.training import assert_same_gradients, gradients_of, load, samples_of

WHOLE = ("model.lora=null", "model.freeze=[]")


def objective(**settings):
    return f"objective={json.dumps({'kind': 'on_policy', 'max_new_tokens': 8, **settings})}"


def logits_after_prompt(reference, row, tokens):
    inputs = reference.inputs(row, -1)
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens])], dim=1)
    output = reference.model(**{**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)})
    return output.logits[0, -len(tokens) - 1 : -1, : len(reference.tokenizer)]


def dense(student, teacher, tokens, /, loss="jsd", beta=0.5, temperature=1, top_k=256, clip=0.05, **_):
    """For each position: the value that is reported, and the one that is differentiated."""
    if loss == "reverse_kl":
        q, p = ((logits / temperature).softmax(-1)[range(len(tokens)), tokens] for logits in (student, teacher))
        return (q / p).log(), -(p / q).log().detach() * q.log()
    kept = teacher.argsort(descending=True)[:, : top_k or None]
    q, p = ((logits.gather(1, kept) / temperature).softmax(-1) for logits in (student, teacher))
    m = beta * p + (1 - beta) * q
    entries = {0: p * (p / q).log(), 1: q * (q / p).log()}.get(
        beta, beta * p * (p / m).log() + (1 - beta) * q * (q / m).log()
    )
    value = temperature**2 * torch.where((entries > clip) & (clip > 0), clip, entries).sum(-1)
    return value, value


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0, "top_k": 20, "clip": 0.01},
        {"beta": 1, "top_k": 0, "clip": 0, "teacher": "fixed"},
        {"beta": 0.2, "temperature": 2, "top_k": 30, "clip": 0.001, "teacher": "self", "samples_per_prompt": 2},
        {"loss": "reverse_kl", "temperature": 1.5},
        {"ce_weight": 0.3, "kd_weight": 2, "teacher": "other", "top_k": 0},
    ],
    ids=str,
)
def test_loss_and_gradients(project, larger, monkeypatch, settings):
    monkeypatch.setattr(
        model_module.Model, "chunks", lambda _, rows: [slice(n, min(n + 5, rows)) for n in range(0, rows, 5)]
    )
    project.write("train.jsonl", as_json(MIXED))
    is_other = settings.get("teacher") == "other"
    run = project.open(
        *WHOLE, "train.micro_batch_tokens=90", objective(**settings | ({"teacher": str(larger)} if is_other else {}))
    )
    model, student, teacher = load(run), Reference(project.model), Reference(larger if is_other else project.model)
    method = OnPolicyObjective(model, run.recipe, run.teacher.load("float32", run.cache) if is_other else None)
    # The student has moved since the teacher's copy was made.
    for network in (model.network, student.model, *[teacher.model] * (settings.get("teacher") == "self")):
        for weight in network.parameters():
            weight.data.mul_(1.05)
        network.lm_head.weight.data[model.renderer.family.end_token] *= 3

    step = method.prepare(samples_of(run)).roll_out([(1, place) for place in range(4)])
    counts = {name: sum(term.counts) for name, term in step.terms.items()}
    ours = {name: sums.sum() / counts[name] for name, sums in accumulate(step, counts, torch.Tensor.backward).items()}

    copies, pairs = settings.get("samples_per_prompt", 1), []
    for row, sequence in zip([row for row in MIXED for _ in range(copies)], step.sequences, strict=False):
        tokens = sequence.targets.tolist()
        hinted = logits_after_prompt(teacher, with_hints(row), tokens).detach()
        pairs.append(dense(logits_after_prompt(student, row, tokens), hinted, tokens, **settings))
    value, surrogate = (torch.cat(side).mean() for side in zip(*pairs, strict=True))
    ce = student.loss(MIXED)
    (settings.get("kd_weight", 1) * surrogate + settings.get("ce_weight", 0) * ce).backward()
    assert ours == pytest.approx(
        {"kd": value.item()} | ({"ce": ce.item()} if "ce_weight" in settings else {}), rel=1e-4
    )
    assert_same_gradients(gradients_of(model.network), gradients_of(student.model))


def test_the_end_token_is_a_target_unless_the_completion_was_cut_off(project):
    run = project.open(objective(max_new_tokens=5, min_new_tokens=2, samples_per_prompt=3))
    model = load(run)
    favour(model.head, end := model.renderer.family.end_token, 5)
    step = OnPolicyObjective(model, run.recipe, None).prepare(samples_of(run)).roll_out([(1, n) for n in range(10)])
    targets = [sequence.targets.tolist() for sequence in step.sequences]
    cut_off = [tokens for tokens in targets if tokens[-1] != end]
    assert {len(tokens) for tokens in cut_off} == {5}
    assert {len(tokens) for tokens in targets if tokens[-1] == end} == {3, 4, 5}
    assert step.means["cut_off_rate"] == (len(cut_off), 30)


def test_the_ema_copies_only_what_trains_follows_it_and_is_checkpointed(project):
    settings = [objective(ema_decay=0.75), "train={steps: 2, batch_size: 4, lr: 0.01, checkpoint_steps: 1}"]
    project("train", *settings)
    first, second = (load_file(file) for file in sorted(project.run_folder().glob("checkpoints/*/*/state.safetensors")))
    names = {name.removeprefix("ema/") for name in second if name.startswith("ema/")}
    assert names == {name.removeprefix("weights/") for name in second if name.startswith("weights/")}
    assert all("lora_" in name for name in names)
    for name in names:
        torch.testing.assert_close(
            second[f"ema/{name}"], 0.75 * first[f"ema/{name}"] + 0.25 * second[f"weights/{name}"]
        )


@pytest.mark.parametrize("method", ["writing.Writer.write", "model.Model.hidden"])
@pytest.mark.parametrize(("count", "kind", "teacher"), [(1, "auto", "fixed"), (2, "sharded", "ema")])
@pytest.mark.ranks
def test_a_stop_while_sampling_or_scoring_changes_nothing(project, method, count, kind, teacher):
    settings = [objective(teacher=teacher, ema_decay=0.5), f"train.parallelism={kind}", "model.lora.dropout=0.1"]
    stop = Hook(
        f"stillhouse.models.{method}",
        partial(send, signal.SIGTERM),
        call=8 if "hidden" in method else 20,
        rank=count - 1,
    )
    assert "saved at step 2" in project.ranks(count, "train", *settings, hooks=[stop], expect=143)
    project.ranks(count, "train", *settings)
    project.ranks(count, "train", *settings, "name=undisturbed")
    torch.testing.assert_close(project.weights(), project.weights("undisturbed"), rtol=0, atol=0)


def test_noise_takes_the_place_of_the_hints_alone(project):
    run = project.open(objective(noise=True))
    model, [row, *_] = load(run), samples_of(run)
    noisy, real = (
        teacher_prompt(model.renderer, each, row)
        for each in (run.taught, run.taught.model_copy(update={"noise": False}))
    )
    assert noisy.ids.tolist() == real.ids.tolist()
    assert [isinstance(slots.item, Noise) for slots in noisy.slots] == [False, True]
    [pixels] = model.pack([noisy]).pictures.media[1].tensor
    assert (float(pixels.mean()), float(pixels.std())) == pytest.approx((0, 1), abs=0.05)
    project.write("train.jsonl", [{"question": "what?", "teacher_text": "it is green"}])
    [row] = samples_of(project.open(objective(noise=True)))
    assert "green" not in model.renderer.decode(teacher_prompt(model.renderer, run.taught, row).ids)


@pytest.mark.parametrize(
    "row",
    [{"question": "what?"}, {"prompt": "what?"}, {"messages": [{"role": "user", "content": "what?"}]}],
    ids=["plain", "prompt", "chat"],
)
def test_rows_need_no_answer_unless_they_are_held_out(project, row):
    project.write("train.jsonl", [row | {"teacher_text": f"it is {number}"} for number in range(4)])
    project("train", objective(ce_weight=1), "train.epochs=1")
    [line] = project.lines("metrics.jsonl")
    assert (line["ce"], line["example"]["question"]) == (0, "what?")
    assert line["loss"] == line["kd"] > 0
    project("check", objective(), "name=other", "data.eval=train.jsonl", expect=2)
    project("check", "name=other", expect=2)


def test_the_metrics_and_the_report_show_the_completions(project):
    project.write("train.jsonl", [row | {"question": "<b>what?</b>"} for row in plain_rows(8)])
    project("run", objective())
    for line in project.lines("metrics.jsonl"):
        assert 1 <= line["completion_tokens"] <= 8 and 0 < line["entropy"] < 6 and 0 <= line["cut_off_rate"] <= 1
        phases = sum(line[f"{phase}_seconds"] for phase in ("sampling", "scoring", "training", "checkpoint_wait"))
        assert phases == pytest.approx(line["seconds"], abs=0.001)
    page = (project.run_folder() / "report.html").read_text()
    assert "What the student wrote" in page and "Completion length" in page and "<b>what" not in page
    assert project.report()["metrics"].keys() == {"base", "trained", "teacher"}


@pytest.mark.parametrize("loss", ["jsd", "reverse_kl"])
def test_the_student_learns_a_teachers_answers_from_questions_alone(project, loss):
    project.write("train.jsonl", [{"question": f"what is {n}?", "answer": "blue"} for n in range(8)])
    project("train", "objective.kind=sft", "name=teacher", "train={steps: 20, batch_size: 8, lr: 0.01}")
    project.write("eval.jsonl", [{"question": f"what is {n}?", "answer": "blue"} for n in range(10, 15)])
    project.write("train.jsonl", [{"question": f"what is {n}?"} for n in range(8)])
    teacher = str(project.run_folder("teacher") / "model")
    settings = objective(loss=loss, teacher=teacher, max_new_tokens=4, samples_per_prompt=8, clip=0)
    project("run", settings, "train={steps: 40, batch_size: 8, lr: 0.02}")
    metrics = project.report()["metrics"]
    assert [metrics[role]["accuracy"] for role in ("base", "teacher", "trained")] == [0, 1, 1]
