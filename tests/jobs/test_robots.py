"""Policies through the commands."""

import shutil

import numpy as np
import pytest

from stillhouse.errors import InputError
from stillhouse.inference import Policy
from tests.support.families import BUILDERS
from tests.support.robots import SOURCES, add_robots, arm, cart
from tests.support.rows import inline, png

EVAL = f"data.eval=[{', '.join(SOURCES)}]"


@pytest.mark.parametrize(
    ("family", "decoder"), [("idefics3", "flow"), ("idefics3", "diffusion"), ("qwen2_5_vl", "autoregressive")]
)
def test_a_policy_is_trained_scored_beside_its_baselines_and_acts_from_its_export_alone(
    project, tmp_path, family, decoder
):
    BUILDERS[family](tmp_path / "model")
    project.write("points.jsonl", [{"image": inline(png(1)), "question": "where?", "answer": "<point>[1, 2]</point>"}])
    sources = f"[{', '.join(SOURCES)}, points.jsonl]"
    settings = [*add_robots(project), f"objective.decoder={decoder}", f"data={{train: {sources}, eval: {sources}}}"]
    settings += [
        f"model={{path: {tmp_path}/model, dtype: float32}}",
        "train.validation_steps=3",
        "train.group_lr.expert=0.02",
    ]
    assert "the action {'wheels': 2, 'arm': 1}" in project("check", *settings)
    assert "Run `stillhouse collect` first" in project("train", *settings, expect=2)
    assert "with LoRA" in project("run", *settings, "evaluate.gate.max=0", expect=3)

    lines, report = project.lines("metrics.jsonl"), project.report()
    assert {name for line in lines for name in line["source_loss"]} == {"arm", "cart", "points"}
    assert lines[0]["group_lr"] == {"language": 0.01, "expert": 0.02} and lines[0]["param_norm"]["expert"] > 0
    assert lines[0]["expert_flops"] > 0 and lines[2]["validation"]["action_l1"] > 0
    assert ("token_accuracy/2" in report["metrics"]["trained"]) == (decoder == "diffusion")
    assert any("token_accuracy" in line for line in lines) == (decoder != "flow")
    assert report["gate"]["metric"] == "action_l1" and report["sources"]["points"]["trained"]["point_parse_rate"] == 0
    assert (project.run_folder() / "report.html").read_text().count("<polyline") == 2 * 3 * 9

    recorded = [arm(0, 3)["action"], arm(1, 2)["action"]]
    mean, rows = np.concatenate(recorded).mean(0), project.lines("predictions.jsonl")
    starts = [(actions, frame) for actions in recorded for frame in range(len(actions))]
    errors = {
        "mean_action": [actions[frame:] - mean for actions, frame in starts],
        "previous_action": [actions[frame:] - (actions[frame - 1] if frame else mean) for actions, frame in starts],
        "trained": [
            a[f:] - np.array(row["trained"]["actions"])[: len(a) - f] for (a, f), row in zip(starts, rows, strict=False)
        ],
    }
    for role, error in ((role, np.abs(np.concatenate(each))) for role, each in errors.items()):
        figures = [
            report["sources"]["arm"][role][f"action_{name}"] for name in ("l1", "mse", "l1/grip", "within_0.4/arm")
        ]
        expected = [error.mean(), (error**2).mean(), error[:, 2].mean(), (error[:, :2] < 0.4).all(1).mean()]
        assert figures == pytest.approx(expected, rel=1e-5)

    for folder in (tmp_path / "model", project.store / "traces"):
        shutil.rmtree(folder)
    policy, episode = Policy(project.run_folder(), robot="cart"), cart(2, 4)
    chunk = policy.act({name: episode[name][0] for name in ("right", "left")}, [], "drive on")
    np.testing.assert_allclose(chunk, rows[5]["trained"]["actions"], rtol=1e-4, atol=1e-3)
    with pytest.raises(InputError, match="a picture from each of"):
        policy.act({"left": np.zeros((8, 8, 3), np.uint8)}, [], "drive on")
    with pytest.raises(InputError, match="one list of 0 numbers"):
        policy.act({"left": png(0), "right": png(0)}, {"arm": 1}, "drive on")
    with pytest.raises(InputError, match="Name the robot"):
        Policy(project.run_folder())


def test_tokens_and_flow_have_their_own_horizons_and_groups_and_a_policy_trains_further(project):
    settings = [*add_robots(project), EVAL, "objective.decoder=autoregressive"]
    settings += ["objective.discrete.horizon=2", "objective.discrete.groups=[grip]"]
    project("run", *settings)
    assert {"flow", "action_ce"} < project.lines("metrics.jsonl")[0].keys()
    assert {np.shape(row["trained"]["actions"]) for row in project.lines("predictions.jsonl")} == {(4, 3)}
    shutil.copytree(project.folder / "arm", project.folder / "moved")
    assert "report is up to date" in project("run", *settings, "data.train.0.path=moved", "data.train.0.robot.name=arm")
    assert "report is up to date" in project("run", *settings, "data.train.0.path=moved", "data.eval.0.path=arm")
    further = [*settings, "name=further", f"model.path={project.run_folder()}/model"]
    project("run", *further, f"data.train=[{SOURCES[0]}]")
    assert project.report("further")["metrics"]["base"] == project.report()["metrics"]["trained"]
    assert "the starting policy has 4" in project("check", *further, "name=other", "objective.horizon=3", expect=2)


def test_rows_without_a_normaliser_or_without_the_objective_are_refused_before_training(project):
    settings = add_robots(project)
    shutil.copytree(project.folder / "arm", project.folder / "other")
    assert "data.eval.0.robot.name" in project("run", *settings, "data.eval=other", expect=2)
    assert "in the same order" in project("run", *settings, "data.eval=arm", expect=2)
    assert "needs objective.kind action" in project("run", "data.train=arm", expect=2)
    assert "needs a LeRobot data set" in project("run", settings[0], expect=2)
    assert not (project.run_folder() / "checkpoints").exists()
