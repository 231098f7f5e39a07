"""What holds for one family alone: BAGEL's layout, Idefics's decay, and the published chat templates."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from stillhouse.data.images import Picture
from stillhouse.data.sample import Image, Sample, Text, Turn
from tests.families.checks import assert_same_logits
from tests.support.rows import png

STEPS = "train={steps: 2, batch_size: 4, lr: 0.003}"


@pytest.fixture
def own_copy(built, case_in, tmp_path):
    return lambda family: case_in(family, shutil.copytree(built(family), tmp_path / "model"))


def change(file, **tensors):
    kept = {name: tensor.clone() for name, tensor in (load_file(file) | tensors).items() if tensor is not None}
    save_file(kept, file, {"format": "pt"})


def test_bagels_export_keeps_the_layout_and_the_generation_weights(own_copy):
    case = own_copy("bagel")
    (case.folder / "model.safetensors").write_bytes((case.folder / "ae.safetensors").read_bytes())  # The other set.
    case.project("train", *case.settings, STEPS, "model.freeze=[]", "model.dtype=bfloat16")
    exported = case.project.run_folder() / "model"
    before, after = (load_file(folder / "ema.safetensors") for folder in (case.folder, exported))
    assert {name: tensor.shape for name, tensor in after.items()} == {name: t.shape for name, t in before.items()}
    untouched = {name for name in before if after[name].dtype == torch.float32 and after[name].equal(before[name])}
    assert untouched == {name for name in before if any(w in name for w in ("_gen", "vae", "time_", "pos_embed"))}
    assert sorted(file.name for file in exported.glob("*.safetensors")) == ["ae.safetensors", "ema.safetensors"]
    assert (exported / "ae.safetensors").read_bytes() == (case.folder / "ae.safetensors").read_bytes()


def test_bagel_reads_shards_and_grows_its_tables_for_delimiters_that_do_not_fit(own_copy):
    case = own_copy("bagel")
    tensors, tokens = (
        load_file(case.folder / "ema.safetensors"),
        json.loads((case.folder / "tokenizer.json").read_text()),
    )
    size = len(tokens["model"]["vocab"])
    for name in ("language_model.model.embed_tokens.weight", "language_model.lm_head.weight"):
        tensors[name] = tensors[name][:size].clone()
    for number in (1, 2):
        shard = {name: tensors[name].clone() for name in sorted(tensors)[number - 1 :: 2]}
        save_file(shard, case.folder / f"model-0000{number}-of-00002.safetensors")
    (case.folder / "ema.safetensors").unlink()
    for file, old, new in [("tokenizer.json", "<|vision_", "<|unused_"), ("llm_config.json", "400", str(size))]:
        (case.folder / file).write_text((case.folder / file).read_text().replace(old, new))
    case.project("run", *case.settings, STEPS)
    assert json.loads((case.project.run_folder() / "model/llm_config.json").read_text())["vocab_size"] == size + 2
    assert case.project.report()["metrics"]["trained"]["loss"] < case.project.report()["metrics"]["base"]["loss"]


@pytest.mark.parametrize(
    ("family", "name", "tensor"),
    [
        ("bagel", "connector.fc2.bias", None),
        ("bagel", "connector.fc2.bias", torch.zeros(3)),
        ("bagel", "language_model.model.layers.0.self_attn.o_proj.bias", torch.zeros(32)),
        ("qwen2_5_vl", "visual.merger.mlp.0.bias", None),
        ("qwen2_5_vl", "visual.merger.mlp.0.bias", torch.zeros(3)),
    ],
)
def test_check_and_train_name_a_wrong_tensor(own_copy, family, name, tensor):
    case = own_copy(family)
    change(next(case.folder.glob("[me]*.safetensors")), **{name: tensor})
    for command in ("check", "train"):
        assert name in case.project(command, *case.settings, expect=2)


def test_check_notices_a_file_that_was_cut_short(own_copy):
    file = (case := own_copy("gemma3")).folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "not as long as its header says" in case.project("check", *case.settings, expect=2)


@pytest.mark.parametrize("family", ["bagel", "qwen2_5_vl", "idefics3"])
def test_a_visual_thought_inside_the_answer_changes_no_target(case_of, family):
    reply = Turn("assistant", (Text("look,"), Image(Picture(png(2)), privileged=True), Text(" it is red")))
    sample = Sample((Turn("user", (Image(Picture(png(1))), Text("what?"))), reply))
    teacher, student = map(case_of(family).open().student.renderer.render, (sample, sample.student_view()))
    assert (len(teacher.slots), teacher.targets.tolist()) == (2, student.targets.tolist())


def test_idefics_trains_its_bridge_alone_and_decays_only_the_gated_layers_matrices(case_of):
    case = case_of("idefics")
    for name, decay in [("plain", 0), ("decayed", 0.5)]:
        train = f"train={{steps: 1, batch_size: 4, lr: 0.01, weight_decay: {decay}}}"
        case.project("train", *case.settings, "model.freeze=[vision, language]", train, f"name={name}")
    start, plain, decayed = (
        load_file(case.folder / "model.safetensors"),
        *map(case.project.weights, ("plain", "decayed")),
    )
    bridge = {name for name in start if "gated_cross_attn" in name or "perceiver" in name}
    assert {name for name in start if not plain[name].equal(start[name])} == bridge
    matrices = {name for name in bridge if "gated" in name and name.endswith("proj.weight")}
    assert {name for name in start if not plain[name].equal(decayed[name])} == matrices


def test_qwens_pixel_limit_takes_effect_and_goes_into_the_export(case_of):
    case = case_of("qwen2_5_vl")
    case.project("train", *case.settings, STEPS, "model.processor={max_pixels: 600}")
    ours, exported = (
        case.sequences(case.open("model.processor={max_pixels: 600}")),
        case.reference(case.project.run_folder() / "model"),
    )
    assert [sequence.ids.tolist() for sequence in ours] == [exported.ids(row) for row in case.rows]
    assert len(ours[0].slots[0].positions) == 6


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava_next", "qwen3"])
def test_the_published_chat_templates(own_copy, family):
    case = own_copy(family)
    shutil.copy(
        Path(find_spec("trl").origin).with_name("chat_templates") / f"{family}.jinja",
        case.folder / "chat_template.jinja",
    )
    run, reference = case.open(), case.reference()
    for row, sequence in zip(case.rows, case.sequences(run), strict=True):
        assert sequence.ids.tolist() == reference.ids(row)
        assert sequence.targets[-1] == run.student.family.end_token
    assert_same_logits(case)
