"""Sound as users save it, in every reader."""

import base64
import io
import json
import time
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data.audio import Clip
from stillhouse.data.formats import parse_row
from stillhouse.data.sample import Audio, Text
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source
from stillhouse.store import LocalPath
from tests.support.rows import chat, inline, png, sound, text, tone

MONO, STEREO = sound(tone(0)), sound(np.stack([tone(1), tone(2)], 1))
BASE64 = base64.b64encode(STEREO).decode()


def sine(rate, hertz, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(
    ("kind", "subtype", "error"),
    [
        *(("WAV", subtype, 1e-3) for subtype in ("PCM_16", "PCM_24", "FLOAT")),
        ("WAV", "PCM_U8", 0.02),
        ("FLAC", None, 1e-3),
        ("MP3", None, 0.1),
        ("OGG", None, 0.05),
    ],
)
def test_every_format_and_rate_gives_the_same_wave_with_its_channels_apart(kind, subtype, error, rate):
    data = sound(np.stack([sine(rate, 440), sine(rate, 1000)], 1), rate, kind, subtype)
    expected = np.stack([sine(16000, 440), sine(16000, 1000)])
    assert np.abs(Clip(data).decode(16000) - expected)[:, 800:-800].max() < error
    assert np.abs(Clip(data, is_mono=True).decode(16000) - expected.mean(0))[:, 800:-800].max() < error


@given(st.integers(1, 9000), st.sampled_from([8000, 11025, 16000, 22050, 48000]), st.floats(0.001, 2) | st.none())
def test_the_length_is_known_before_resampling_and_a_short_clip_is_padded(frames, rate, window):
    clip = Clip(sound(np.full(frames, 0.25), rate), window)
    assert clip.decode(16000).shape == (1, clip.length(16000))
    assert clip.length(16000) / 16000 == pytest.approx(max(0.1, min(frames / rate, window or 9)), abs=2e-4)


def test_a_wav_that_was_written_to_a_pipe_is_read_whole():
    start = MONO.index(b"data") + 4
    piped = MONO[:4] + b"\xff" * 4 + MONO[8:start] + b"\xff" * 4 + MONO[start + 4 :]
    assert np.array_equal(Clip(piped).decode(16000), Clip(MONO).decode(16000))


@pytest.mark.parametrize("kind", ["MP3", "OGG"])
def test_files_that_were_joined_are_heard_to_the_end(kind):
    joined = b"".join(sound(tone(seed, 1), kind=kind) for seed in range(3))
    assert Clip(joined).length(100) == pytest.approx(300, abs=25) and Clip(joined, 1.5).length(100) == 150


def at_one_hertz(frames):
    with wave.open(output := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 1, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))
    return output.getvalue()


BAD = {
    "unreadable": png(0),
    "cut off": MONO[:5000],
    "no samples": sound(np.zeros(0)),
    "not finite": sound(np.array([0, np.nan]), subtype="FLOAT"),
    "6 channels": sound(np.zeros((100, 6))),
    "3,600 seconds": at_one_hertz(3601),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_audio_is_refused_with_its_cause(cause):
    with pytest.raises(RowError, match=cause):
        Clip(BAD[cause]).verify()


def read(row, tmp_path, channels=2, **source):
    (tmp_path / "a.wav").write_bytes(STEREO)
    return parse_row(row, Source(path="x", **source), LocalPath(tmp_path), True, channels=channels)


def asked(part):
    return {"messages": chat(("user", [part, text("Q")]), ("assistant", "A"))}


QA = {"question": "Q", "answer": "A"}
ROWS = [
    *(QA | {"audio": cell} for cell in ("a.wav", STEREO, {"bytes": STEREO, "path": "b.wav"}, BASE64)),
    QA | {"audios": "['a.wav']", "question": "<audio>Q"},
    QA | {"audio": STEREO, "file": "/where/it/came/from.wav"},
    {"messages": chat(("user", "<audio>Q"), ("assistant", "A")), "audios": ["a.wav"]},
    {"messages": chat(("user", "Q"), ("assistant", "A")), "audio": "a.wav"},
    asked({"type": "audio"}) | {"audios": ["a.wav"]},
    asked({"type": "audio", "audio": "a.wav"}),
    asked({"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{BASE64}"}}),
    asked({"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}}),
    {"conversations": [{"from": "human", "value": "<audio>\nQ"}, {"from": "gpt", "value": "A"}], "audio": "a.wav"},
    {"conversations": [{"from": "human", "value": "<audio>a.wav</audio>Q"}, {"from": "gpt", "value": "A"}]},
    {"query": "<audio>Q", "response": "A", "audios": ["a.wav"]},
    {"instruction": "Q", "answer": "A", "audio": "a.wav"},
]


@pytest.mark.parametrize("row", ROWS, ids=range(len(ROWS)))
def test_every_format_gives_the_same_sample_on_each_track(row, tmp_path):
    sample = read(row, tmp_path)
    assert [type(part) for part in sample.parts] == [Audio, Text, Text] and sample.turns[0].text == "Q"
    assert sample.clips[0].data == STEREO and sample.track == "vision_stereo"
    assert read(row, tmp_path, channels=1).track == read(row, tmp_path, track="vision_mono").track == "vision_mono"
    assert read(row, tmp_path, track="vision_only").digest() == read(QA, tmp_path).digest()


def test_thinkmorph_and_retrieval_rows_take_audio_too(tmp_path):
    assert read(QA | {"full_text_only_thought": "T", "audio": "a.wav"}, tmp_path).track == "vision_stereo"
    pair = read({"query": "Q", "target": {"bytes": MONO}, "negatives": ["a.wav", "N"]}, tmp_path, format="pairs")
    assert [[type(part) for part in turn.parts] for turn in pair.turns] == [[Text], [Audio], [Audio], [Text]]


def test_an_array_is_named_by_its_samples_and_not_by_the_time(tmp_path):
    row = QA | {"audio": {"array": tone(0).tolist(), "sampling_rate": "16000.0", "path": None}}
    for cell, cause in [
        ({"array": [0, 9000], "sampling_rate": 8000}, "32,768"),
        ({"path": "a.wav", "end": 2}, "whole"),
    ]:
        with pytest.raises(RowError, match=cause):
            read(QA | {"audio": cell}, tmp_path)
    [clip] = read(row, tmp_path).clips
    assert np.array_equal(clip.decode(16000)[0], tone(0).astype(np.float32))
    assert not any((int(time.time()) - ago).to_bytes(4, "little") in clip.data[:100] for ago in range(5))


@pytest.mark.parametrize("cell", ["a.wav", ["a.mp3"], MONO, {"bytes": MONO, "path": None}, BASE64], ids=range(5))
def test_audio_under_another_name_is_never_ignored_silently(cell, tmp_path):
    with pytest.raises(RowError, match=r"'speech' holds audio .* \{audio: speech\}"):
        read(QA | {"speech": cell}, tmp_path)
    assert not read(QA | {"speech": cell}, tmp_path, columns={"speech": None}).clips


def test_a_clip_for_the_teacher_alone_does_not_reach_the_student(tmp_path):
    sample = read(QA | {"audio": MONO}, tmp_path, columns={"teacher_audio": "audio"})
    assert len(sample.clips) == 1 and not sample.student_view().clips and sample.track == "vision_only"


EPISODE = {
    "id": "room:2",
    "recovery_prefix_steps": 3,
    "instruction": "Find the bell.",
    "pose": [350, -10],
    "history_actions": ["rotate(-20,0)", "<answer>rotate(10, -10)</answer>"],
    "observations": [inline(png(0)), {"bytes": png(1)}, {"image": inline(png(2))}],
    "answers": ["submit(350,-10)", "rotate(1,1)"],
    "audio_path": "a.wav",
}


def test_an_episode_alternates_views_and_actions_and_only_the_next_action_is_a_target(tmp_path):
    sample = read(EPISODE, tmp_path)
    assert [turn.role for turn in sample.turns] == ["system", *["user", "assistant"] * 3]
    assert [(turn.text, turn.is_context) for turn in sample.turns[2::2]] == [
        *((action, True) for action in EPISODE["history_actions"]),
        ("submit(350,-10)", False),
    ]
    assert [picture.data for picture in sample.pictures] == [png(0), png(1), png(2)]
    assert sample.turns[-2].text == "Pose: (350,-10). Decision 6."
    assert [read(EPISODE, tmp_path, channels).track for channels in range(3)] == [
        f"vision_{name}" for name in ("only", "mono", "stereo")
    ]
    as_in_csv = {key: json.dumps(EPISODE[key]) for key in ("pose", "history_actions", "answers")}
    assert read(EPISODE | as_in_csv | {"recovery_prefix_steps": "3.0"}, tmp_path).digest() == sample.digest()
    for pose in (["350.0", "-10.0"], "[350. -10.]", "(350, -10)"):
        assert read(EPISODE | {"pose": pose}, tmp_path).digest() == sample.digest()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"history_actions": ["rotate(1,1)"]}, "3 observations for 1 earlier"),
        ({"history_actions": ["rotate(1,1)", "submit(1,1)"]}, "ends an episode"),
        ({"history_actions": ["rotate(1,1)", "turn(1,1)"]}, "history_actions has 'turn"),
        *(({"answers": [bad]}, "An action is") for bad in ("rotate(1.5,0)", "submit(0,91)", "rotate(1,1) rotate(2,2)")),
        ({"answers": []}, "no answers"),
        ({"pose": [0, 350]}, "pitch of 350"),
        ({"yaw": [0, 9], "pitch": [9, 0]}, "low, high"),
        ({"pose": [0]}, "two numbers"),
        ({"recovery_prefix_steps": -1}, "whole number"),
    ],
)
def test_a_bad_episode_is_refused(change, cause, tmp_path):
    with pytest.raises(RowError, match=cause):
        read(EPISODE | change, tmp_path)
