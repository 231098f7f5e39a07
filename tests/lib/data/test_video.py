import pickle

import numpy as np
import pytest

from stillhouse.data import video
from stillhouse.data.images import Picture
from stillhouse.data.video import Video
from stillhouse.errors import RowError
from tests.support.data import jsonl, reasons, samples, scan
from tests.support.rows import clip


def numbers(frames):
    """`clip` paints frame n in the grey 4n."""
    return [round(np.asarray(frame.decode())[-4:, -4:].mean() / 4) for frame in frames]


@pytest.mark.parametrize(
    ("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4"), ("matroska", "libx264")]
)
def test_frames_are_evenly_spaced_from_the_first_to_the_last(kind, codec):
    data = clip(60, kind, codec)
    assert numbers(Video(data, 5).frames()) == [0, 14, 29, 44, 59]
    assert numbers(Video(data, 60).frames()) == list(range(60))
    assert numbers(Video(data, 1).frames()) == [30]
    assert numbers(Video(clip(2, kind, codec), 3).frames()) == [0, 0, 1]


def test_a_phones_video_is_turned_upright():
    [frame] = Video(clip(2, rotation=-90), 1).frames()
    assert frame.size == frame.decode().size == Picture(frame.data).size == (32, 48)
    assert np.asarray(frame.decode())[:4, -4:].min() > 200  # The mark was at the top left.


def test_a_video_is_known_by_its_content_and_travels_between_ranks(store):
    (store / "v.mp4").write(clip(9))
    (store / "rows.jsonl").write(jsonl([{"video": "v.mp4", "question": "Q", "answer": "A"}]))
    data = scan(store / "rows.jsonl", frames=3)
    sample = pickle.loads(pickle.dumps(samples(data)[0]))
    assert numbers(sample.pictures) == [0, 4, 8]
    assert len({picture.digest for picture in sample.pictures}) == 3
    (store / "v.mp4").write(clip(10))
    assert scan(store / "rows.jsonl", frames=3).digest != data.digest


@pytest.mark.parametrize(
    ("limit", "value", "message"), [("MAX_SECONDS", 2, "lasts more than 2 "), ("MAX_FRAME_PIXELS", 9000, "too many")]
)
def test_limits_are_checked_before_decoding(monkeypatch, limit, value, message):
    monkeypatch.setattr(video, limit, value)
    monkeypatch.delattr(video, "_frames_at")
    with pytest.raises(RowError, match=message):
        Video(clip(30), 8).frames()[0].verify()


def test_what_is_no_whole_video_fails_its_row(tmp_path):
    (tmp_path / "v.mp4").write_bytes(whole := clip(60, options={"movflags": "frag_keyframe"}))
    files = {"text.mp4": b"hello", "empty.mp4": b"", "list.mp4": b"ffconcat version 1.0\nfile v.mp4\n"}
    files |= {"cut.mp4": clip(60)[: len(whole) // 2], "cut.mkv": (mkv := clip(60, "matroska"))[: len(mkv) * 3 // 4]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "rows.jsonl").write_bytes(
        jsonl({"video": v, "question": "Q", "answer": "A"} for v in [*files, "v.mp4"])
    )
    data = scan(tmp_path / "rows.jsonl")
    assert len(data) == 1
    assert all(f"{name} is unreadable" in reason for name, reason in zip(files, reasons(data), strict=True))
