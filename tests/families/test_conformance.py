"""What every family must meet, and proof that these checks notice a wrong position, window or mask."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from stillhouse.data.audio import Clip
from stillhouse.data.statistics import Statistics
from stillhouse.models import attention
from stillhouse.models.decoding import KeyValueCache
from stillhouse.models.embedding import render_item
from stillhouse.models.estimates import cached_values
from stillhouse.models.families import bagel, gemma3, gemma4, idefics, qwen_vl
from stillhouse.models.family import Family
from stillhouse.telemetry import printable
from tests.families.checks import assert_same_answers, assert_same_logits, logits_of
from tests.support.families import PADDED, TEXT_ONLY
from tests.support.rows import as_json, inline, png
from tests.support.training import assert_same_gradients, load, one_step, samples_of


def test_tokens_equal_the_processors_and_each_answer_and_its_end_are_the_targets(case):
    run, reference = case.open(), case.reference()
    renderer = run.student.renderer
    for row, sequence in zip(case.rows, case.sequences(run), strict=True):
        assert sequence.ids.tolist() == reference.ids(row)
        assert sequence.ids[: sequence.prompt_length].tolist() == reference.ids(row, -1)
        turns = np.split(sequence.targets, np.flatnonzero(sequence.targets == renderer.family.end_token) + 1)
        answers = [message["content"][0]["text"] for message in row["messages"] if message["role"] == "assistant"]
        assert [renderer.decode(turn).strip() for turn in turns[:-1]] == [answer.strip() for answer in answers]
        assert turns[-1].tolist() == [reference.tokenizer.eos_token_id] * (case.family == "idefics")


def test_logits_and_gradients_equal_the_stock_models(case):
    assert_same_logits(case)
    run, reference = case.open("model.freeze=[]", "train.activation_checkpointing=2"), case.reference()
    losses, gradients = one_step(run)
    pairs = [
        (reference.logits(row)[s.scored], torch.tensor(s.targets))
        for row, s in zip(case.rows, case.sequences(run), strict=True)
    ]
    (loss := cross_entropy(*map(torch.cat, zip(*pairs, strict=True)))).backward()
    assert losses["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: weight.grad for name, weight in reference.weights.items() if "vit_pos_embed" not in name}
    assert_same_gradients(*({name: g for name, g in side.items() if g is not None} for side in (gradients, expected)))


def test_changing_one_sample_leaves_its_neighbours_unchanged(case):
    run = case.open()
    model, sequences = run.student.load("float32", run.cache), case.sequences(run)
    assert len(model.split(sequences)) == 1
    ids = sequences[1].ids.copy()
    ids[5:-5] = ids[5:-5][::-1]
    before, after = (
        logits_of(model, [sequences[0], each, *sequences[2:]])
        for each in (sequences[1], replace(sequences[1], ids=ids))
    )
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True, True]


@pytest.mark.parametrize("frozen", ["[vision, audio]", "[vision, audio, projector]"])
def test_cached_equals_uncached(case, frozen, tmp_path):
    settings = [f"model.freeze={frozen}", "model.lora={rank: 2}"]
    _, expected = one_step(case.open(*settings, "cache.gigabytes=0"))
    one_step(run := case.open(*settings))
    _, gradients = one_step(run, model := load(run))
    torch.testing.assert_close(gradients, expected)
    assert model.sight.tiles_encoded == model.hearing.tiles_encoded == 0
    stored = sum(load_file(file)["features"].numel() for file in tmp_path.glob("cache/**/*.safetensors"))
    estimate = cached_values(model.renderer.family, model.network, Statistics(run.train_data))
    # LLaVA-NeXT cuts the padding from its tiles only after the cache.
    assert estimate == pytest.approx(stored, rel=0.3 if case.family == "llava_next" else 0)
    assert bool(model.sight.frozen) == (case.family not in (*PADDED, *TEXT_ONLY))
    assert all(gradient.any() for name, gradient in gradients.items() if "k_proj.bias" not in name)


def test_greedy_output_equals_generate(case):
    assert_same_answers(case)


def test_an_on_policy_step_with_a_hint_moves_the_student(case):
    hint = {"teacher_text": "it is red"} | ({} if case.family in TEXT_ONLY else {"teacher_images": [png(9)]})
    case.project.write("train.jsonl", as_json([row | hint for row in case.rows]))
    objective = "objective={kind: on_policy, max_new_tokens: 4, samples_per_prompt: 2}"
    case.project("train", *case.settings, objective, "train={steps: 1, batch_size: 4}")
    [line] = case.project.lines("metrics.jsonl")
    assert line["kd"] > 1e-5 and line["grad_norm"] > 0 and 1 <= line["completion_tokens"] <= 4


def test_the_export_reloads_and_predict_answers_with_it(case):
    project, settings = case.project, [*case.settings, "model.freeze=[]", "model.lora={rank: 2}"]
    assert "tensors match the model" in project("check", *settings)
    output = project("run", *settings, "train={steps: 2, batch_size: 4, lr: 0.003}")
    assert ("in padded batches" if case.family in PADDED else "adapter, packed") in output
    assert all(line["mfu"] > 0 for line in project.lines("metrics.jsonl"))
    scores, exported = project.report()["metrics"], case.reference(project.run_folder() / "model")
    assert scores["trained"]["loss"] < scores["base"]["loss"]
    pairs = [
        (exported.logits(row)[s.scored], torch.tensor(s.targets))
        for row, s in zip(case.rows, case.sequences(case.open()), strict=True)
    ]
    assert scores["trained"]["loss"] == pytest.approx(
        cross_entropy(*map(torch.cat, zip(*pairs, strict=True))).item(), rel=1e-4
    )

    (picture := project.folder / "picture.png").write_bytes(png(1))
    shown = [] if case.family in TEXT_ONLY else ["-i", str(picture)]
    project.command(["predict", str(project.run_folder()), "-q", "what colour?", "--max-new-tokens", "6", *shown])
    assert project.answer.strip() == printable(project.lines("predictions.jsonl")[0]["trained"]["output"]).expandtabs()


@pytest.mark.ranks
def test_sharding_with_ranks_that_have_no_picture_or_no_row_changes_nothing(case):
    project, settings = case.project, [*case.settings, "model.freeze=[]"]
    settings += ["train={steps: 2, batch_size: 3, lr: 0.003, eps: 1.0e-4, micro_batch_tokens: 60, validation_steps: 2}"]
    project("train", *settings, "name=alone")
    project.ranks(2, "train", *settings, "train.parallelism=sharded")
    [file] = [file.name for file in (project.run_folder() / "model").glob("[me]*.safetensors")]
    ours, theirs = (load_file(project.run_folder(name) / "model" / file) for name in ("test", "alone"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
    ours, theirs = (project.lines("metrics.jsonl", name) for name in ("test", "alone"))
    assert [line["grad_norm"] for line in ours] == pytest.approx([line["grad_norm"] for line in theirs], rel=1e-4)


def test_bfloat16_stays_near_float32(case):
    settings = ["model.freeze=[vision]", "model.lora={rank: 2}"]
    (ours, _), (exact, _) = (
        one_step(case.open(*settings, f"model.dtype={dtype}")) for dtype in ("bfloat16", "float32")
    )
    assert ours["loss"] == pytest.approx(exact["loss"], rel=0.02)


def without_window(original):
    return lambda query, key, value, scale, _, causal: original(query, key, value, scale, None, causal)


def as_one_picture(original):
    return lambda q, k, v, scale, bounds, _: original(q, k, v, scale, bounds[[0, -1]], q.shape[2])


def without_deepstack(original):
    return lambda *arguments: {k: v for k, v in original(*arguments).items() if "visual" not in k}


def decoding_without_window(original):
    return lambda cache: (lambda attend: lambda *arguments: attend(*arguments[:-1], None))(original(cache))


FAULTS = {
    "1-D positions in Qwen2-VL": ("qwen2_vl", qwen_vl.QwenVL, "positions", lambda _: Family.positions),
    "1-D positions in Qwen3-VL": ("qwen3_vl", qwen_vl.QwenVL, "positions", lambda _: Family.positions),
    "no encoder windows": ("qwen2_5_vl", attention, "_within_bounds", as_one_picture),
    "no deepstack": ("qwen3_vl", qwen_vl.QwenVL, "inputs", without_deepstack),
    "causal blocks in Gemma": ("gemma3", gemma3.Gemma3, "blocks", lambda _: Family.blocks),
    "no window in Gemma": ("gemma3", attention, "_windowed", without_window),
    "no window in Mistral": ("llava_next", attention, "_windowed", without_window),
    "no window in decoding": ("llava_next", KeyValueCache, "extend", decoding_without_window),
    "blocks in all of Gemma 4's layers": ("gemma4", gemma4.Gemma4, "blocks_need_window", lambda _: False),
    "no soft cap": ("gemma4", gemma4.Gemma4, "head", lambda _: Family.head),
    "a reversed clip": ("qwen2_5_omni", Clip, "decode", lambda f: lambda *a: f(*a)[:, ::-1]),
    "blocks without delimiters": ("bagel", bagel.Bagel, "blocks", lambda _: gemma3.Gemma3.blocks),
    "counting positions in BAGEL": ("bagel", bagel.Bagel, "positions", lambda _: Family.positions),
    "only the first picture": ("idefics", idefics.Idefics, "image_mask", lambda f: lambda *a: f(*a).clip(max=0)),
    "a neighbour's picture": (
        "idefics",
        idefics.Idefics,
        "image_mask",
        lambda f: lambda *a: np.maximum.accumulate(f(*a)),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_notices(case_of, monkeypatch, fault):
    family, owner, name, broken = FAULTS[fault]
    case, check = case_of(family), assert_same_answers if "decoding" in fault else assert_same_logits
    check(case)
    monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    case.settings.append("cache.gigabytes=0")
    with pytest.raises(AssertionError):
        check(case)


def test_a_vector_is_the_state_before_the_stock_models_head_and_grad_cache_keeps_its_gradient(case):
    """Prompts' logits equal the stock model's, so states that give those logits are the right ones."""
    rows = [row for row in case.rows if len(row["messages"]) == 2]
    pairs = [
        {"query": row["messages"][0]["content"][-1]["text"], "query_image": list(map(inline, row.get("images", ())))}
        | {"query_audio": list(map(inline, row.get("audios", ()))), "target": f"red {number}"}
        for number, row in enumerate(rows)
    ]
    case.project.write("pairs.jsonl", pairs)
    settings = ["objective={kind: contrastive, temperature: 0.5}", "data={train: pairs.jsonl}", "model.freeze=[]"]
    run, reference = case.open(*settings), case.reference()
    sequences = [render_item(run.student.renderer, run.embedding, row.turns[0]) for row in samples_of(run)]
    for row, sequence, logits in zip(rows, sequences, logits_of(run.load(run.student), sequences), strict=True):
        assert sequence.ids[:-1].tolist() == reference.ids(row, -1)
        torch.testing.assert_close(logits, reference.logits(row)[sequence.scored], rtol=1e-4, atol=1e-4)
    steps = [one_step(run)[1], one_step(case.open(*settings, "objective.query_chunk=1"))[1]]
    assert_same_gradients(*({name: g for name, g in side.items() if g is not None} for side in steps))
