import pytest
import torch

from benchmarks.random_model import save_random_model
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json
from tests.support.training import assert_same_gradients, load, one_step, samples_of

DISTINCT_PICTURES = 3


@pytest.fixture(autouse=True)
def mixed(project):
    project.write("train.jsonl", as_json(MIXED))


def step(project, *settings):
    """Losses, gradients, and how many tiles the encoder saw."""
    run = project.open("objective.kind=sft", *settings)
    model, seen = load(run), []
    model.network.model.vision_model.register_forward_hook(lambda _, inputs, output: seen.append(len(inputs[0])))
    return *one_step(run, model), sum(seen)


@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
@pytest.mark.parametrize("freeze", ["[vision, projector]", "[vision]", "[projector]", "[vision, language]"])
def test_the_cache_changes_nothing_and_every_trainable_group_learns_on_a_warm_one(project, lora, freeze):
    settings = (f"model.lora={lora}", f"model.freeze={freeze}", "train.micro_batch_tokens=1")
    step(project)  # Leaves projected features, which must not serve a trainable projector.
    losses, gradients, _ = step(project, *settings, "cache.gigabytes=0")
    step(project, *settings)
    warm_losses, warm_gradients, encoded = step(project, *settings)
    assert warm_losses == pytest.approx(losses, rel=1e-6)
    assert_same_gradients(warm_gradients, gradients)
    assert (encoded == 0) == ("vision" in freeze)
    for group, module in {"vision": "vision_model", "projector": "connector", "language": "text_model"}.items():
        learning = [name for name, gradient in warm_gradients.items() if module in name and gradient.any()]
        assert bool(learning) == (group not in freeze)


def test_each_distinct_picture_is_encoded_once_even_across_packs(project):
    assert step(project, "train.micro_batch_tokens=1")[2] == DISTINCT_PICTURES
    assert step(project)[2] == 0


def test_other_weights_preprocessing_or_precision_get_no_hits(project, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)  # There, an odd tile is doubled.
    step(project)
    other = save_random_model(tmp_path / "other", seed=5)
    for setting in (f"model.path={other}", "model.processor.image_mean=[0, 0, 0]", "model.dtype=bfloat16"):
        assert step(project, setting)[2] == DISTINCT_PICTURES


def test_a_full_cache_keeps_what_it_has(project, tmp_path):
    budget = "cache.gigabytes=0.0000007"  # Room for one entry.
    assert [step(project, budget)[2] for _ in range(3)] == [3, 2, 2]
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.safetensors")) <= 700


def test_a_damaged_entry_is_encoded_again(project, tmp_path):
    _, gradients, _ = step(project)
    entry = next((tmp_path / "cache").rglob("*.safetensors"))
    entry.write_bytes(entry.read_bytes()[:100])
    _, again, encoded = step(project)
    assert encoded == 1
    torch.testing.assert_close(again, gradients)


def test_one_cache_serves_every_job_and_the_trained_model(project, tmp_path):
    project("run")
    training, held_out = DISTINCT_PICTURES + 3, 3 + 5  # The student's pictures and the teacher's crops.
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == training + held_out


def test_a_frozen_bfloat16_encoder_gives_what_the_stock_modules_give(project):
    run = project.open("objective.kind=sft", "model.dtype=bfloat16")
    model = load(run)
    media = model.sight.load(samples_of(run)[2].pictures)
    stock = Reference(project.model).model.get_image_features(torch.stack([item.tensor for item in media]))
    expected = torch.cat(stock.pooler_output)
    assert (model.sight.embed(media) - expected).norm() < 0.02 * expected.norm()


def test_tiles_in_pairs_get_the_same_bits_whatever_their_partner(project, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    embeddings, seen = [], set()
    for at_once in (1, 3):
        run = project.open("objective.kind=sft", "model.dtype=bfloat16", f"cache.path={tmp_path}/{at_once}")
        model = load(run)
        model.network.model.vision_model.register_forward_hook(lambda _, inputs, output: seen.add(len(inputs[0])))
        pictures = {picture.digest: picture for sample in samples_of(run) for picture in sample.pictures}
        media = model.sight.load(list(pictures.values()))
        embeddings.append(torch.cat([model.sight.embed(media[n : n + at_once]) for n in range(0, 3, at_once)]))
    assert torch.equal(*embeddings)
    assert seen == {2}
