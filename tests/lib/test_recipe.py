import re
from pathlib import Path

import pytest

from stillhouse.errors import InputError
from stillhouse.recipe import load_recipe

ROOT = Path(__file__).parents[2]
MINIMAL = "name: a\nstore: out\nmodel: {path: org/model}\ndata: {train: [{path: rows.jsonl}]}\nobjective: {kind: sft}\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "recipe.yaml").write_text(MINIMAL)
    return tmp_path / "recipe.yaml"


def test_paths_start_at_the_recipe_and_hub_names_stay(path):
    recipe = load_recipe(path)
    assert (recipe.store, recipe.data.train[0].path) == (str(path.parent / "out"), str(path.parent / "rows.jsonl"))
    assert recipe.model.path == "org/model"
    (path.parent / "org/model").mkdir(parents=True)
    assert load_recipe(path).model.path == str(path.parent / "org/model")


def test_overrides(path):
    settings = ["train.lr=1e-4", "data.train.0.limit=5", "model.lora.rank=2", "store=s3://b/p", "data.eval=e.jsonl"]
    recipe = load_recipe(path, settings)
    assert (recipe.lr, recipe.data.train[0].limit, recipe.model.lora.rank, recipe.store) == (1e-4, 5, 2, "s3://b/p")
    assert recipe.data.eval[0].path.endswith("e.jsonl")
    assert load_recipe(path, [*settings, "model.lora=null"]).model.lora is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(path, encoding):
    clean = load_recipe(path)
    path.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_recipe(path) == clean


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=2", "train: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("trian.lr=1", "unknown key 'trian'. Did you mean 'train'?"),
        ("data.train.0.colums={}", "data.train.0: unknown key 'colums'"),
        ("objective.top_k=3", "objective: unknown key 'top_k'"),
        ("objective.kind=distil", "objective.kind: unknown kind"),
        ("train.batch_size=0", "train.batch_size: Input should be greater than 0"),
        ("train.lr=.nan", "train.lr"),
        ("train={epochs: 1, steps: 2}", "not both"),
        ("name=../elsewhere", "name: use letters"),
        ("model.path=null", "model.path: this key is required"),
        ("model.freeze=[ears]", "model.freeze.0"),
        ("data.train=[]", "data.train"),
        ("data.train.3.limit=1", "data.train is a list of 1"),
        ("name.first=1", "single value"),
        ("evaluate.gate={min: 1}", "data.eval"),
        ("train.lr", "dotted.key=value"),
    ],
)
def test_mistakes_name_their_place(path, setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe(path, [setting])


@pytest.mark.parametrize(
    ("ending", "message"),
    [("name: b\n", "line 6: 'name' appears twice"), ("secret: hunter2\n", "unknown key"), ("a: [hunter2\n", "line")],
)
def test_bad_files_are_explained_without_their_values(path, ending, message):
    path.write_text(MINIMAL + ending)
    with pytest.raises(InputError, match=message) as error:
        load_recipe(path)
    assert "hunter2" not in str(error.value)
