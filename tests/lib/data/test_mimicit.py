import base64
import json

import pytest
import yaml

from stillhouse.errors import InputError
from stillhouse.recipe import load_recipe
from tests.support.data import parquet, reasons, samples, scan, scan_sources, spelt
from tests.support.rows import png

PICTURES = {name: png(seed) for seed, name in enumerate("xyz")}
INSTRUCTIONS = {
    "a": {"instruction": "Qa", "answer": "Aa", "image_ids": ["x"], "rel_ins_ids": []},
    "b": {"instruction": "Qb", "answer": "Ab", "image_ids": ["x"], "rel_ins_ids": ["a"]},
    "c": {"instruction": "Qc", "answer": "Ac", "Image_IDs": ["y", "z"], "rel_ins_ids": ["b"]},
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mimic").mkdir()
    (folder / "ins.json").write_text(json.dumps({"meta": {"version": "1"}, "data": INSTRUCTIONS}))
    (folder / "images.json").write_text(json.dumps({k: base64.b64encode(v).decode() for k, v in PICTURES.items()}))
    rows = [{"base64": base64.urlsafe_b64encode(v).decode(), "__index_level_0__": k} for k, v in PICTURES.items()]
    (folder / "images.parquet").write_bytes(parquet(rows))
    return folder


def lines(data):
    names = {content: name for name, content in PICTURES.items()}
    turns = {sample.id: spelt(sample, lambda picture: names[picture.data]) for sample in samples(data)}
    return {name: " ".join(line.partition(": ")[2] for line in each) for name, each in turns.items()}


def read(folder, images="images.parquet", frames=None, **settings):
    return scan(folder / "ins.json", frames=frames, mimicit={"images_path": str(folder / images), **settings})


@pytest.mark.parametrize("images", ["images.parquet", "images.json", "."])
def test_images_are_found_by_id_and_related_rows_are_left_alone(folder, images):
    assert lines(read(folder, images)) == {"a": "[x]Qa Aa", "b": "[x]Qb Ab", "c": "[y][z]Qc Ac"}


@pytest.mark.parametrize(
    ("group", "b", "c"),
    [
        (None, "[x]Qa Aa Qb Ab", "[x]Qb Ab [y][z]Qc Ac"),
        ("IMAGE_TEXT", "[x]Qa Aa Qb Ab", "[y][z]Qb Ab Qc Ac"),
        ("IMAGE_TEXT_IN_CONTEXT", "[x]Qa Aa [x]Qb Ab", "[x]Qb Ab [y][z]Qc Ac"),
        ("VIDEO_TEXT", "[x][x][x]Qa Aa Qb Ab", "[y][y][z]Qb Ab Qc Ac"),
        ("TEXT_ONLY", "Qa Aa Qb Ab", "Qb Ab Qc Ac"),
    ],
)
def test_the_group_decides_which_turns_show_pictures(folder, group, b, c):
    found = lines(read(folder, frames=3, group=group, populate_rel_ins=True))
    assert (found["b"], found["c"]) == (b, c)


def test_a_train_configuration_chooses_rows_and_context_and_is_watched(folder):
    config = folder / "train.json"
    config.write_text('{"c": ["a", "b"]}')
    assert lines(read(folder, train_config_path=str(config))) == {"c": "[x]Qa Aa [x]Qb Ab [y][z]Qc Ac"}
    config.write_text('{"a": [], "b": ["gone"], "c": []}')
    (folder / "images.json").write_text(json.dumps({"x": base64.b64encode(PICTURES["x"]).decode()}))
    data = read(folder, "images.json", train_config_path=str(config))
    assert lines(data) == {"a": "[x]Qa Aa"}
    assert [reason.split(" is not")[0] for reason in reasons(data)] == [
        "The in-context example 'gone'",
        "The image 'y'",
    ]


def load(folder, groups):
    (folder / "data.yaml").write_text(yaml.safe_dump(groups))
    recipe = "name: a\nstore: s\nmodel: {path: a/b}\nobjective: {kind: sft}\ndata: {train: mimic/data.yaml}"
    (folder.parent / "recipe.yaml").write_text(recipe)
    return load_recipe(folder.parent / "recipe.yaml")


def test_the_data_yaml_stands_for_its_sources(folder):
    files = {"mimicit_path": "ins.json", "images_path": "images.parquet", "train_config_path": ""}
    groups = {
        "IMAGE_TEXT": {"one": files | {"num_samples": 7, "task_description": ["Look."]}},
        "VIDEO_TEXT": {"two": files | {"num_samples": -1}},
    }
    data = scan_sources(load(folder, groups).data.train)
    assert data.sources == ["one", "two"]
    assert data.plan(2, 0).quotas == [7, 3]
    assert spelt(samples(data)[0], lambda _: "") == ["system: Look.", "user: []Qa", "assistant: Aa"]
    assert len(samples(data)[-1].pictures) == 32


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"IMAGE_TXT": {}}, "Did you mean 'IMAGE_TEXT'"),
        ({"TEXT_ONLY": {"a": {"mimicit_path": "ins.json", "num_samples": 0.5}}}, "whole number"),
        ({"TEXT_ONLY": {"a": {"num_samples": 1}}}, "no mimicit_path"),
        ({"TEXT_ONLY": {"a": {"mimicit_path": "gone.json"}}}, "found no data file"),
        ({"TEXT_ONLY": {"a": {"mimicit_path": "images.json"}}}, "no column 'instruction'"),
        ({"TEXT_ONLY": {"a": {"mimicit_path": "data.yaml"}}}, "no further YAML"),
        ({"IMAGE_TEXT": {"a": {"mimicit_path": "ins.json", "images_path": "gone.json"}}}, "images_path: .* not exist"),
        (["a"], "MIMIC-IT's layout"),
    ],
)
def test_mistakes_in_the_data_yaml_are_named(folder, groups, message):
    with pytest.raises(InputError, match=message):
        scan_sources(load(folder, groups).data.train)
