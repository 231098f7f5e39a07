"""Other tools' data, mixing and the held-out share, through the command line."""

import base64
import json

import numpy as np
import pytest

from stillhouse.data.files import Reading, find_files
from stillhouse.data.formats.cells import as_list
from stillhouse.data.statistics import Statistics
from stillhouse.data.tables.base import every_row
from stillhouse.data.web import Web
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source
from stillhouse.store import locate
from tests.support.data import spelt
from tests.support.rows import clip, inline, plain_rows, png
from tests.support.training import samples_of

SFT = "objective.kind=sft"


def test_every_row_of_ms_swifts_samples_parses_or_is_one_that_cannot_be_trained_on(shared, tmp_path):
    web = Web(("qianwen-res.oss-cn-beijing.aliyuncs.com",), locate(str(tmp_path)))  # Parsing fetches nothing.
    source = Source(path=str(shared / "format_ms_swift"), boxes="pixels", frames=1)
    parsed, refused = {}, {}
    for file in find_files(source, "data.train.0", Reading(web=web)):
        for row in every_row(file.table):
            try:
                parsed[file.entry.path.name, row[0]] = spelt(file.sample(row))
            except RowError as error:
                refused[file.entry.path.name, row[0]] = str(error)
    causes = {19: "answers with a picture"}
    assert list(refused) == [("docs_multimodal.jsonl", number) for number in causes]
    assert all(cause in reason for cause, reason in zip(causes.values(), refused.values(), strict=True))
    assert len(parsed) == 36
    assert parsed["docs_multimodal.jsonl", 10][0] == "user: [x.mp3]What did the audio say?"
    assert parsed["sharegpt.jsonl", 1] == parsed["conversations.jsonl", 1] == parsed["chatml.jsonl", 1]
    assert parsed["multi_modal_1.jsonl", 2][2] == "user: [demo.jpeg][demo.jpeg]eeeee"
    assert parsed["docs_multimodal.jsonl", 11][1] == "user: [x.jpg]What is in the image, [x.mp4]What is in the video?"
    assert parsed["docs_multimodal.jsonl", 16][1:] == [
        "user: [x.jpg]Find the sheep in the image",
        "assistant: [91, 161, 135, 213][361, 481, 495, 533]",
    ]


def test_the_samples_of_other_tools_train_as_they_are(project, shared):
    images = {f"D3_IMG_00000{number}": base64.b64encode(png(number)).decode() for number in range(2)}
    (project.folder / "images.json").write_text(json.dumps(images))
    project.write("video.jsonl", [{"video": inline(clip(9)), "question": "what happens?", "answer": "it brightens"}])
    sources = [
        {"path": f"{shared}/format_llamafactory/mllm_demo.json"},
        {"path": f"{shared}/format_llava/demo/single_images.json", "media_root": f"{shared}/format_llava"},
        {"path": f"{shared}/format_mimicit", "mimicit": {"images_path": "images.json"}},
        *({"path": f"{shared}/format_ms_swift/{name}.jsonl"} for name in ("chatml", "conversations", "sharegpt")),
        {"path": "video.jsonl", "frames": 2},
    ]
    settings = [SFT, f"data={json.dumps({'train': sources})}", "train={epochs: 1, batch_size: 64}"]
    project("train", *settings)
    [step] = project.lines("metrics.jsonl")
    assert len(step["source_loss"]) == len(sources)
    figures = Statistics(project.open(*settings).train_data).sources.values()
    assert [(each.rows, each.pictured) for each in figures] == [(6, 6), (3, 3), (2, 2), *[(3, 0)] * 3, (1, 1)]


def test_a_mix_and_a_held_out_share_go_through_every_job(project):
    project.write("more.parquet", plain_rows(20, first=20))
    sources = "[{path: train.jsonl, weight: 3}, {path: more.parquet, weight: 1}]"
    settings = [f"data={{train: {sources}, eval: 0.3, one_source_per_batch: true}}", "train.epochs=1"]
    settings.append("train.batch_size=1")  # Enough steps for the weights to show, whichever rows are held out.
    checked = project("check", *settings)
    assert "Overlap between data.train and data.eval: none." in checked
    project("run", *settings)
    run, steps = project.open(*settings), project.lines("metrics.jsonl")
    assert f"Plan: {len(steps)} steps" in checked
    assert all(len(step["source_loss"]) == 1 for step in steps)
    assert (
        sum("train" in step["source_loss"] for step in steps) > 2 * sum("more" in s["source_loss"] for s in steps) > 0
    )
    assert project.report()["rows"] == 30 - len(run.train_data) > 0
    estimate = float(checked.partition("Traces: up to about ")[2].split()[0]) * 1000
    assert 0.5 * estimate < sum(shard.stat().st_size for shard in project.shards()) < estimate
    project(f"evaluate --model {project.model}", *settings)
    changes = {
        "data.train.1.weight=2": "data.train.1.weight was 1.0 and is now 2.0",
        "data.one_source_per_batch=false": "data.one_source_per_batch was True",
        "data.eval=0.6": "(see data.eval)",
    }
    for change, message in changes.items():
        assert message in project("train", *settings, change, expect=2)


def test_check_gives_lengths_duplicates_and_overlap(project):
    project.write("train.jsonl", [*plain_rows(10), plain_rows(4)[3]])
    project.write("eval.jsonl", [plain_rows(10)[9], plain_rows(1)[0] | {"question": "new?"}, *plain_rows(2, first=50)])
    message = project("check").replace(f"{project.folder}/", "")
    assert "Duplicates in data.train: 1, such as\n  train.jsonl, row 11 equals train.jsonl, row 4" in message
    assert "inflates the scores: 1, such as\n  eval.jsonl, row 1 equals train.jsonl, row 10" in message
    assert "that data.train has too: 2, such as" in message

    run = project.open()
    rendered = [run.origin.renderer.render(s.student_view()) for _, samples in run.train_data.read() for s in samples]
    lengths, statistics = [len(sequence.ids) for sequence in rendered], Statistics(run.train_data)
    assert f"{sum(lengths):,} tokens, of which {sum(len(s.scored) for s in rendered)} are supervised" in message
    assert statistics.longest == max(lengths)
    assert all(count == sum(low <= n <= high for n in lengths) for low, high, count in statistics.histogram())
    assert sum(count for _, _, count in statistics.histogram()) == 11
    assert len(statistics.embeddings("picture")) == 5 + 10
    embeddings = Statistics(project.open(SFT).train_data).embeddings("picture")
    assert embeddings.tolist() == [len(rendered[0].slots[0].positions)] * 5


def test_check_lists_every_bad_row_of_both_sides(project):
    project.write("train.jsonl", [row | {"answer": None} for row in plain_rows(12)])
    project.write("eval.jsonl", [*plain_rows(1), {"image": "gone.png", "question": "Q", "answer": "A"}])
    message = project("check", expect=2)
    assert all(f"train.jsonl, row {number}: The row has no answer." in message for number in range(1, 13))
    assert f"eval.jsonl, row 2: The image {project.folder}/gone.png does not exist" in message
    assert len(project.lines("skipped/eval.jsonl")) == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.eval=5", "data.eval: Input should be less than 1"),
        ("data.eval.0.weight=1", "for sources in train"),
        ("data.train=[{path: a, weight: 1}, b]", "give every source in train a weight"),
        ("data.train.0.split=test", "only a data set on the hub has a split"),
        ("data.web_hosts=['https://a.example/']", "give a host alone"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, setting, message):
    assert message in project("check", setting, expect=2)


CHAT = [{"role": "user", "content": "<image>what?"}, {"role": "assistant", "content": "red"}]


@pytest.mark.parametrize(
    ("rows", "setting", "message"),
    [
        ([{"messages": CHAT}, *plain_rows(1)], "name=a", "row 1: it has an <image> marker and no picture"),
        ([{"prompt": "2 + 2?", "completion": "5", "label": False}], "name=a", "marks a bad answer"),
        ([{"question": "what?", "answer": "red"}], "model.freeze=[language]", "nothing would be learnt"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_or_nothing_are_refused(project, rows, setting, message):
    project.write("train.jsonl", rows)
    for command in ("check", "train"):
        assert message in project(command, "objective.kind=sft", setting, expect=2)


def test_whole_numbers_and_lists_survive_pandas_and_numpy(project):
    rows = [{"question": "when?", "answer": answer} for answer in (2019.0, 0.5, None)]
    project.write("years.parquet", rows, row_group_size=1)
    samples = samples_of(project.open("data.train=years.parquet"))
    assert [sample.turns[-1].text for sample in samples] == ["2019", "0.5"]
    for cell in (["a b.png", "it's.png"], CHAT):
        assert as_list(str(np.array(cell))) == as_list(str(cell)) == cell
