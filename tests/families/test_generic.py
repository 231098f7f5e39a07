"""The generic adapter on more kinds of model than it was written for, and what it refuses."""

import pytest
import transformers

from stillhouse.models import families
from stillhouse.models.families.generic import _PACKING
from tests.families.checks import assert_same_answers, assert_same_logits
from tests.support.families import text_only
from tests.support.rows import plain_rows

LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
UNPACKED = {
    "qwen3_5_text": {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.5},
    "mixtral": {"num_local_experts": 3},
    "llama": {"max_position_embeddings": 400, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
}


@pytest.mark.parametrize(
    ("kind", "settings", "packs"),
    [
        *((kind, {"head_dim": 8, "sliding_window": 9}, True) for kind in _PACKING),
        *((kind, settings, False) for kind, settings in UNPACKED.items()),
    ],
)
def test_text_models(case_in, tmp_path, kind, settings, packs):
    settings = {
        key: value for key, value in settings.items() if key != "sliding_window" or kind not in ("llama", "olmo2")
    }
    text_only(kind, bos_token_id=0, eos_token_id=0, **settings)(tmp_path / "model")
    case = case_in("qwen3", tmp_path / "model")
    assert case.open().student.family.packs == packs
    assert_same_logits(case)
    assert_same_answers(case)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava_next"])
def test_models_with_token_types_grids_and_masks_of_their_own(case_of, monkeypatch, family):
    monkeypatch.setattr(families, "FAMILIES", {})
    case = case_of(family)
    assert not case.open().student.family.packs
    assert_same_logits(case)
    assert_same_answers(case)


@pytest.mark.parametrize("kind", ["t5", "bert", "vit"])
def test_a_model_that_is_no_causal_decoder_is_refused(project, tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / "model")
    (tmp_path / "model/model.safetensors").touch()
    assert "is no causal decoder" in project("check", f"model.path={tmp_path / 'model'}", expect=2)


def test_a_text_model_refuses_pictures_and_a_recipe_that_would_train_nothing(case_of):
    case = case_of("qwen3")
    assert "leaves nothing of this model" in case.project("train", *case.settings, "model.freeze=[language]", expect=2)
    case.project.write("train.jsonl", plain_rows(3))
    assert "the model reads only text" in case.project("check", *case.settings, expect=2)
