"""Attached ears, on every family that has none."""

import io
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from torch.nn.functional import gelu, linear
from transformers import WhisperFeatureExtractor, WhisperModel

from stillhouse.data.audio import Clip
from stillhouse.data.sample import Audio, Sample, Text, Turn
from stillhouse.errors import RowError
from stillhouse.models.ears import interaural
from stillhouse.models.generation import generate
from tests.families.checks import Case, logits_of
from tests.support.families import BUILDERS, HEARING
from tests.support.rows import HEARD, sound, tone
from tests.support.training import one_step


@pytest.fixture
def hearing(built, project, whisper):
    def case_of(family, channels="stereo"):
        case = Case(family, built(family), project, rows=HEARD)
        case.settings += [f"model.audio={{encoder: {whisper}, channels: {channels}}}"]
        return case

    return case_of


def spoken(data):
    return Sample((Turn("user", (Audio(Clip(data)), Text("what?"))), Turn("assistant", (Text("red"),))))


@pytest.mark.parametrize("family", [family for family in BUILDERS if family not in HEARING])
def test_a_clip_that_is_projected_onto_some_tokens_embeddings_acts_as_those_tokens(hearing, family, monkeypatch):
    run = (case := hearing(family)).open()
    model, sequences = run.load(run.student), case.sequences(run)
    assert [[len(slots.positions) for slots in each.heard] for each in sequences] == [[], [6], [1, 8], []]

    def tokens(count):
        return 20 + count + np.arange(count)

    def embed(media, _):
        return model.network.get_input_embeddings()(torch.tensor(np.concatenate([tokens(m.grid[0]) for m in media])))

    monkeypatch.setattr(model.hearing, "embed", embed)
    written = [replace(each, ids=each.ids.copy(), heard=()) for each in sequences]
    for sequence, other in zip(sequences, written, strict=True):
        for slots in sequence.heard:
            other.ids[slots.positions] = tokens(len(slots.positions))
    torch.testing.assert_close(logits_of(model, sequences), logits_of(model, written))
    ours, theirs = (generate(model, [each.prompt() for each in side], 3) for side in (sequences, written))
    assert ours == theirs


def test_a_long_clip_is_kept_whole_and_its_embeddings_equal_stock_whispers_projected(hearing, whisper):
    run = hearing("idefics3", "mono").open()
    model, clips = run.load(run.student), [Clip(sound(tone(0, seconds))) for seconds in (2.31, 0.4)]
    encoder, extractor = WhisperModel.from_pretrained(whisper).encoder, WhisperFeatureExtractor.from_pretrained(whisper)
    weights, expected = model.network.ears.projector.state_dict(), []
    for clip, tokens in zip(clips, (24, 4), strict=True):
        wave = soundfile.read(io.BytesIO(clip.data))[0]
        windows = [wave[start : start + 16000] for start in range(0, len(wave), 16000)]
        frames = encoder(**extractor(windows, sampling_rate=16000, return_tensors="pt")).last_hidden_state
        inner = gelu(linear(frames.reshape(-1, 5 * 16)[:tokens], weights["fc1.weight"], weights["fc1.bias"]))
        expected.append(linear(inner, weights["fc2.weight"], weights["fc2.bias"]))
    torch.testing.assert_close(model.hearing.embed(model.hearing.load(clips)), torch.cat(expected))


@pytest.mark.parametrize(("family", "seconds"), [("gemma4", 31), ("qwen2_5_omni", 2.5)])
def test_a_clip_that_the_models_own_processor_would_cut_is_refused(case_of, family, seconds):
    with pytest.raises(RowError, match=r"hears at most .* data\.audio_seconds"):
        case_of(family).open().student.renderer.render(spoken(sound(tone(0, seconds))))


def test_the_differences_between_the_ears_are_those_of_level_and_delay():
    time, hertz, band = torch.arange(3200) / 16000, 720, 3
    left, right = torch.sin(2 * torch.pi * hertz * time), 0.5 * torch.sin(2 * torch.pi * hertz * (time - 3e-4))
    level, sine, cosine = interaural.differences(torch.stack([left, right]), 160, 5, 4)[1].view(3, -1)[:, band] / 4
    angle = 2 * np.pi * hertz * 3e-4
    assert [level, sine, cosine] == pytest.approx([0.6, 0.8 * np.sin(angle), 0.8 * np.cos(angle) - 1], abs=1e-3)
    assert interaural.differences(left[None], 160, 5, 4).abs().max() < 1e-5


@pytest.mark.parametrize(("channels", "differs"), [("stereo", True), ("mono", False)])
def test_only_stereo_ears_tell_left_from_right(hearing, channels, differs):
    run, wave = hearing("idefics3", channels).open(), np.stack([tone(0), 0.3 * np.roll(tone(0), 5)], 1)
    sequences = [run.student.renderer.render(spoken(sound(each))) for each in (wave, wave[:, ::-1])]
    assert torch.allclose(*logits_of(run.load(run.student), sequences), atol=1e-5) != differs


@pytest.mark.parametrize("family", ["idefics3", "gpt2"])
@pytest.mark.parametrize("setting", ["model.lora={rank: 2}", "model.freeze=[vision, audio, projector, language]"])
def test_the_new_projector_always_trains_and_the_encoder_is_cached(hearing, family, setting):
    case = hearing(family)
    (_, cold), (_, warm) = one_step(case.open(setting)), one_step(case.open(setting))
    torch.testing.assert_close(cold, warm)
    ears = [name for name in cold if name.startswith("ears.")]
    assert len(ears) == 4 and all("projector" in name and cold[name].any() for name in ears)


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["idefics3", "internvl"])
def test_sharding_with_a_rank_that_has_no_clip_changes_nothing(hearing, family, project):
    settings = [*hearing(family).settings, "model.freeze=[]"]
    settings += ["train={steps: 3, batch_size: 2, lr: 0.003, eps: 1.0e-4, micro_batch_tokens: 60}"]
    project("train", *settings, "name=alone")
    project.ranks(2, "train", *settings, "train.parallelism=sharded")
    torch.testing.assert_close(project.weights(file="ears"), project.weights("alone", "ears"), rtol=0, atol=2e-5)
