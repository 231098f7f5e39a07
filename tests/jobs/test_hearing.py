"""Audio through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from stillhouse.inference import Assistant
from stillhouse.telemetry import printable
from tests.support.families import BUILDERS
from tests.support.rows import inline, pair_rows, png, sound, tone

SFT = "objective.kind=sft"
WORDS = ["red", "green square", "blue"]


@pytest.fixture
def ears(project, whisper):
    shutil.copytree(whisper, project.folder / "whisper")
    for name, first in (("train", 0), ("eval", 100)):
        rows = []
        for number in range(first, first + 6):
            (project.folder / f"{number}.flac").write_bytes(sound(tone(number, rate=8000), 8000, "FLAC"))
            row = {"question": "what?", "answer": WORDS[number % 3], "teacher_text": WORDS[number % 3]}
            rows.append(row | ({"audio": f"{number}.flac"} if number % 3 else {"image": inline(png(number))}))
        project.write(f"{name}.jsonl", rows)
    return "model.audio={encoder: whisper}"


def test_the_export_needs_no_other_files_and_answers_as_evaluate_scored_it(project, ears):
    assert "4 distinct clips. Rows by track: 2 vision_only, 4 vision_mono" in project("check", SFT, ears)
    project("run", SFT, ears)
    report, line = project.report(), project.lines("predictions.jsonl")[0]
    assert report["metrics"]["trained"]["loss"] < report["metrics"]["base"]["loss"]
    assert {track: "wer" in roles["trained"] for track, roles in report["tracks"].items()} == {
        "vision_mono": True,
        "vision_only": False,
    }
    assert '<audio controls src="data:audio/mpeg' in (project.run_folder() / "report.html").read_text()
    assert "frames_per_token was 5" in project("train", SFT, ears, "model.audio.frames_per_token=2", expect=2)

    shutil.rmtree(project.folder / "whisper")
    model, clip = project.run_folder() / "model", project.folder / "100.flac"
    assert Assistant(model).answer("what?", audios=[clip], max_new_tokens=6) == line["trained"]["output"]
    samples = dict(zip(("array", "sampling_rate"), soundfile.read(clip), strict=True))
    assert Assistant(model).answer("what?", audios=samples, max_new_tokens=6) == line["trained"]["output"]
    project.command(["predict", str(model), "-q", "what?", "-a", str(clip), "--max-new-tokens", "6"])
    assert project.answer.strip() == printable(line["trained"]["output"]).expandtabs()
    project("evaluate --model " + str(model), SFT)
    [scored] = project.run_folder().glob("scored/*/report.json")
    assert json.loads(scored.read_text())["metrics"]["model"]["loss"] == report["metrics"]["trained"]["loss"]
    project("train", SFT, "name=further", f"model.path={model}", "model.lora=", "train.epochs=1")
    before, after = (project.weights(name, "ears") for name in ("test", "further"))
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"projector"}


def test_a_step_without_audio_leaves_the_ears_alone(project, ears):
    project("train", SFT, ears, "train={epochs: 1, batch_size: 1, weight_decay: 0.1, lr: 0.01}")
    norms = [line["param_norm"]["ears"] for line in project.lines("metrics.jsonl")]
    assert len(set(norms)) in (4, 5)


@pytest.mark.parametrize("objective", ["{kind: distill}", "{kind: on_policy, max_new_tokens: 3}"])
def test_a_teacher_that_reads_the_transcript_teaches_a_student_that_hears(project, ears, objective):
    project("run", ears, f"objective={objective}")
    assert project.lines("metrics.jsonl")[0]["kd"] > 0 and project.report()["metrics"]["base"]["kl"] > 0


def test_audio_is_never_dropped_unless_the_recipe_says_so(project, ears):
    assert "model has no ears" in project("check", SFT, expect=2)
    assert "Ready" in project("check", SFT, "data.track=vision_only")
    assert "only vision_mono" in project("check", SFT, ears, "data.track=vision_stereo", expect=2)
    assert "teacher cannot hear" in project("check", ears, "data.train.0.columns={teacher_text: null}", expect=2)
    assert "no Whisper model" in project("check", SFT, f"model.audio.encoder={project.model}", expect=2)
    chats = [{"query": "<audio>what?", "response": "red", **more} for more in ({"audio": "1.flac"}, {})]
    assert "row 2: it has an <audio> marker" in project(
        "check", SFT, ears, f"data.train={project.write('c.jsonl', chats)}", expect=2
    )
    frozen = "model.freeze=[vision, audio, projector, language]"
    assert "no row has audio" in project("check", SFT, ears, frozen, "data.track=vision_only", expect=2)
    assert "nothing of this model to train" in project("check", SFT, frozen, "data.track=vision_only", expect=2)


def test_a_window_shortens_clips_and_a_changed_clip_is_noticed(project, ears):
    def tokens(*settings):
        return project.open(SFT, ears, *settings).train_data.facts()["clip_tokens"].to_pylist()[1]

    assert (tokens(), tokens("data.audio_seconds=0.2")) == ([3], [2])
    (project.folder / "1.flac").write_bytes(sound(tone(0, 1.5), kind="FLAC"))
    assert tokens() == [15]


def test_episodes_are_scored_by_task_and_track_and_held_out_whole(project, whisper):
    def step(episode, number):
        row = {"id": f"{episode}:{number}", "instruction": "find", "pose": [90 * number, 0]}
        row |= {"observations": [inline(png(10 * episode + n)) for n in range(number + 1)], "yaw": [80, 100]}
        row |= {"history_actions": ["rotate(90,0)"] * number, "answers": [["rotate(90,0)", "submit(90,0)"][number]]}
        row |= {"audio_path": inline(sound(np.stack([tone(episode)] * 2, 1)))} if episode % 2 else {}
        return row | ({"pitch": [0, 5]} if episode % 4 < 2 else {})

    project.write("steps.jsonl", [step(episode, number) for episode in range(4) for number in range(2)])
    data = "data={train: {path: steps.jsonl, system: go}, eval: {path: steps.jsonl, system: go}}"
    settings = [SFT, data, f"model.audio={{encoder: {whisper}, channels: stereo}}"]
    assert "⟦ rotate(90,0)<end_of_utterance>⟧" in project("check", *settings)
    assert "audio_path (the model has no ears)" in project("check", SFT, data)
    run = project.open(*settings)
    second = run.student.renderer.render(list(run.train_data.samples())[3])
    assert run.student.renderer.decode(second.targets, True) == " submit(90,0)<end_of_utterance>" and second.heard
    output = project("run", *settings, "evaluate.gate={metric: angular_error, max: 10}", expect=3)
    assert "angular_error is 180" in output and "path, vision_stereo" in output
    groups = project.report()["tasks_by_track"]
    assert groups.keys() == {f"{task}, vision_{track}" for task in ("object", "path") for track in ("only", "stereo")}
    assert all(roles["base"]["rows"] == 2 and roles["base"]["success_rate"] == 0 for roles in groups.values())

    run = project.open(*settings, "name=split", "data.eval=0.5")
    sides = [[sample.id[0] for sample in side.samples()] for side in (run.train_data, run.eval_data)]
    assert not set(sides[0]) & set(sides[1]) and sum(map(len, sides)) == 8


def test_the_search_recipe_trains_every_part_at_its_own_rate(project, tmp_path):
    BUILDERS["qwen2_5_omni"](model := tmp_path / "omni")
    shutil.copy(Path(__file__).parents[2] / "jobs/recipes/audio-visual-search.yaml", project.recipe)
    row = {"instruction": "find", "pose": [0, 0], "history_actions": [], "answers": ["rotate(90,0)"]}
    media = ({"observations": [inline(png(n))], "audio_path": inline(sound(tone(n)))} for n in range(2))
    project.write("train.jsonl", [row | each for each in media])
    project("train", f"model.path={model}", "model.dtype=float32", "data.eval=train.jsonl")
    [line] = project.lines("metrics.jsonl", "search")
    assert line["group_lr"] == pytest.approx({"vision": 2e-6, "audio": 2e-6, "projector": 2e-6, "language": 1e-5})
    before = {name.removeprefix("thinker."): w for name, w in load_file(model / "model.safetensors").items()}
    after = {name.removeprefix("thinker."): w for name, w in project.weights("search").items()}
    for part, rate in {"visual.blocks": 2e-6, "audio_tower.layers": 2e-6, "merger": 2e-6, "model.layers": 1e-5}.items():
        # Adam's first step moves a weight by its rate.
        moved = max((after[name] - before[name]).abs().max().item() for name in after if part in name)
        assert moved == pytest.approx(rate, rel=0.1)


def test_clips_are_retrieved_and_mined(project, ears):
    rows = [row | {"target": f"{n}.flac", "negatives": []} for n, row in enumerate(pair_rows(6))]
    project.write("pairs.jsonl", rows)
    objective = "objective={kind: contrastive, target_chunk: 2, mine: {negatives: 1}}"
    project("run", ears, objective, "data={train: pairs.jsonl, eval: pairs.jsonl}")
    run = project.open(ears, objective, "data={train: pairs.jsonl}")
    mined = [turn for row in run.train_data.samples() for turn in run.negatives.added_to(row).turns[2:]]
    assert mined and {turn.key for turn in mined} <= {row.turns[1].key for row in run.train_data.samples()}


def test_llama_factorys_audio_sample_trains_as_it_is(project, whisper, shared):
    data = f"data={{train: {shared}/format_llamafactory/mllm_audio_demo.json}}"
    assert "on 3 rows" in project("run", SFT, data, f"model.audio.encoder={whisper}")
    first, second = project.lines("metrics.jsonl")
    assert second["loss"] < first["loss"]
