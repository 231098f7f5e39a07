"""LeRobot data sets, normalisers and tokenisers."""

import json
import pickle
from dataclasses import replace

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct, idct

from benchmarks.recording import write_lerobot
from stillhouse.data.robots.fast import Fast
from stillhouse.data.robots.fleet import Normaliser
from stillhouse.data.robots.quantiser import Quantiser
from stillhouse.store import locate
from tests.support.robots import add_robots, arm

SEEDS = st.integers(0, 2**31)
ONE = "objective={kind: action, horizon: 5}"


def smooth(seed, horizon, width):
    return np.random.RandomState(seed).normal(0, 0.3, (horizon, width)).cumsum(0).clip(-1, 1).astype(np.float32)


@given(SEEDS, st.floats(1e-3, 1e3))
def test_a_normaliser_maps_the_percentiles_to_its_ends_and_undoes_what_it_did_not_clip(seed, scale):
    values = np.random.RandomState(seed).normal(scale, scale, (300, 4)).astype(np.float32)
    values[:, 2], values[::3, 1], values[:, 3] = 7, np.nan, np.nan
    normaliser, (low, high) = Normaliser.fit(values), np.nanpercentile(values[:, :3], [1, 99], axis=0)
    assert normaliser.apply(np.append(low, 0))[:3] == pytest.approx(-1, abs=1e-5)
    assert normaliser.apply(np.append(high, 0))[:2] == pytest.approx(1, abs=1e-5)
    back = normaliser.undo(normaliser.apply(values))
    np.testing.assert_allclose(back[:, :3], values[:, :3].clip(low, high), rtol=1e-6, atol=1e-6 * scale)


@given(SEEDS, st.integers(1, 40), st.integers(1, 7))
def test_fast_equals_a_rounded_cosine_transform_even_for_chunks_unlike_those_it_was_fitted_to(seed, horizon, width):
    fitted = Fast.fit([smooth(number, horizon, 2) for number in range(5)], horizon, 200)
    fast = Fast.model_validate_json(fitted.model_dump_json())
    for chunk in (smooth(seed, horizon, width), np.sign(smooth(seed, horizon, width))):
        decoded = fast.decode(fast.encode(chunk))
        assert np.sqrt(np.mean((decoded - chunk) ** 2)) <= 0.05 + 1e-6
        coefficients = 10 * dct(chunk.astype(float), axis=0, norm="ortho")
        if np.abs(coefficients % 1 - 0.5).min() > 1e-6:
            np.testing.assert_allclose(decoded, idct(coefficients.round() / 10, axis=0, norm="ortho"), atol=1e-5)


def test_fast_shortens_smooth_chunks():
    chunks = [smooth(seed, 32, 3) / 10 for seed in range(50)]
    fast = Fast.fit(chunks, 32, 300)
    assert np.mean([len(fast.encode(chunk)) for chunk in chunks]) < 32 * 3 / 3


@given(SEEDS, st.integers(1, 9), st.integers(1, 4))
def test_a_quantisers_round_trip_has_its_stated_error_and_each_level_lowers_it(seed, horizon, window):
    chunks = [smooth(seed + number, horizon, 3) for number in range(30)]
    chunks[0][:, 1] = np.nan
    quantiser, errors = Quantiser.fit(chunks, window, 3, 6), []
    for levels in (1, 2, 3):
        decoded = [quantiser.decode(quantiser.encode(chunk)[:, :levels])[:horizon] for chunk in chunks]
        errors.append(np.sqrt(np.nanmean(np.subtract(decoded, chunks) ** 2)))
    assert errors == sorted(errors, reverse=True) and errors[-1] == pytest.approx(quantiser.error, abs=1e-3)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("stride", [1, 3])
def test_each_row_has_its_own_frame_and_a_chunk_that_ends_with_its_episode(project, version, stride, monkeypatch):
    episodes = [arm(seed, length) for seed, length in enumerate((70, 2, 15))]
    write_lerobot(project.folder / "arm", episodes, version)
    data, opened, original = (
        project.open(ONE, f"data.train={{path: arm, robot: {{stride: {stride}}}}}").train_data,
        [],
        av.open,
    )
    monkeypatch.setattr(av, "open", lambda *given, **options: opened.append(1) or original(*given, **options))
    samples = list(data.samples())
    assert not opened
    expected = [(seed, frame) for seed, each in enumerate(episodes) for frame in range(0, len(each["action"]), stride)]
    for sample, (seed, frame) in zip(samples, expected, strict=True):
        motion, episode = sample.motion, episodes[seed]
        assert (sample.id, sample.turns[0].text) == (f"{seed}:{frame}", "top:reach")
        assert np.mean(pickle.loads(pickle.dumps(sample)).pictures[0].decode()) == pytest.approx(
            3 * frame + seed, abs=1.45
        )
        np.testing.assert_allclose(motion.actions, episode["action"][frame : frame + 5], rtol=1e-6)
        np.testing.assert_allclose(motion.state, episode["observation.state"][frame], rtol=1e-6)
        assert motion.previous is None if frame == 0 else np.allclose(motion.previous, episode["action"][frame - 1])
    assert len(opened) == (4 if stride == 1 else 3)


def test_a_data_set_is_read_from_any_store_and_held_out_by_episode(project, store):
    root = write_lerobot(project.folder / "arm", [arm(seed, 3) for seed in range(8)], "v3.0")
    for entry in locate(str(root)).list():
        (store / entry.path.below(locate(str(root)))).write(entry.path.read())
    runs = [project.open(ONE, f"data={{train: {path}, eval: 0.5}}") for path in ("arm", store)]
    assert runs[0].train_data.digest == runs[1].train_data.digest
    train, held = ([sample.id[0] for sample in side.samples()] for side in (runs[1].train_data, runs[1].eval_data))
    assert not set(train) & set(held) and len(train) + len(held) == 24


def test_robots_share_a_layout_and_each_has_its_own_normaliser(project):
    run = project.open(*add_robots(project))
    fleet, motions = run.robots.fit(), [sample.motion for sample in run.train_data.samples()]
    assert (fleet.action, fleet.state) == ((("arm", 2), ("grip", 1), ("wheels", 2)), (("state", 3),))
    assert [fleet.present(name).tolist() for name in ("arm", "cart")] == [[1, 1, 1, 0, 0], [1, 0, 0, 1, 1]]
    cart = motions[5]
    assert fleet.robots["cart"].action.mean == pytest.approx(np.nanmean(cart.actions, axis=0), rel=1e-5)
    assert np.isnan(fleet.normalised(cart, "state")).all()
    np.testing.assert_allclose(fleet.raw("cart", fleet.normalised(cart, "action")), cart.actions, rtol=0.2, atol=0.1)
    with pytest.raises(Exception, match=r"no normaliser for the data set 'my/cart'.* robot\.name"):
        fleet.normalised(replace(cart, robot="my/cart"), "action")


def shorten_video(root):
    video = next(root.glob("videos/**/*000001.mp4"))
    next(root.glob("videos/**/*000000.mp4")).write_bytes(video.read_bytes())


def drop_frame(root):
    pq.write_table(pq.read_table(file := next(root.glob("data/*/*0.parquet"))).slice(1), file)


@pytest.mark.parametrize(
    ("damage", "setting", "message"),
    [
        (shorten_video, "{}", "no frame at 0.200 seconds: it is shorter"),
        (lambda root: next(root.glob("videos/**/*1.mp4")).unlink(), "{}", "of episode 1, does not exist"),
        (lambda root: next(root.glob("videos/**/*1.mp4")).write_bytes(b"x" * 99), "{}", "it is unreadable"),
        (drop_frame, "{}", "2 consecutive frames of episode 0"),
        (lambda root: (root / "meta/info.json").write_text(json.dumps({"fps": 1})), "{}", "is not JSON with"),
        (None, "{cameras: [top]}", "has no camera 'top'"),
        (None, "{action: actoin}", "has no column 'actoin'"),
        (None, "{action: 'action[2:5]'}", "beyond the 3 values"),
        (None, "{episodes: [7, 9]}", "none of these episodes"),
    ],
)
def test_a_damaged_or_misdescribed_data_set_is_refused_with_its_cause(project, damage, setting, message):
    add_robots(project)
    if damage:
        damage(project.folder / "arm")
    assert message in " ".join(
        project("check", ONE, f"data={{train: {{path: arm, robot: {setting}}}}}", expect=2).split()
    )


def test_real_data_sets_load_and_an_irregular_one_names_the_key_to_set(project, shared):
    banana, droid = shared / "lerobot_v21_cr5_banana", shared / "lerobot_v30_droid"
    run = project.open(ONE, f"data.train={{path: {banana}, robot: {{episodes: [1, 2], stride: 70}}}}")
    with av.open(str(banana / "videos/chunk-000/observation.images.top/episode_000001.mp4")) as video:
        frames = [frame.to_image() for number, frame in enumerate(video.decode(video=0)) if number % 70 == 0]
    assert [sample.pictures[0].decode().tobytes() for sample in run.train_data.samples()] == [
        f.tobytes() for f in frames
    ]
    assert "data.train.0.robot.action: {gripper_position: action.gripper_position" in project(
        "check", ONE, f"data={{train: {droid}}}", expect=2
    )
    robot = "{action: {arm: action.joint_position, grip: action.gripper_position}, stride: 100}"
    assert "8 usable rows" in project("check", ONE, f"data={{train: {{path: {droid}, robot: {robot}}}}}")
