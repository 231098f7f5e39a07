import gc
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText

from benchmarks.random_model import TINY, save_random_model
from stillhouse.engine.parallelism import by_size
from tests.support.ranks import Hook
from tests.support.reference import Reference

SFT = "objective.kind=sft"


@pytest.mark.parametrize(
    ("gigabytes", "ranks", "expected"),
    [(16, 16, "replicated"), (126, 16, "hybrid"), (126, 8, "sharded"), (1260, 64, "sharded")],
)
def test_the_default_is_the_least_sharding_that_fits(gigabytes, ranks, expected):
    assert by_size(gigabytes * 1e9, 80e9, 8, ranks) == expected


def shrink_memory(*_):
    from stillhouse.engine import parallelism

    parallelism.memory_for_each = lambda *_: 100_000


def test_one_small_device_makes_all_ranks_shard(project):
    hook = Hook("stillhouse_jobs.train.choose_spread", shrink_memory, rank=1)
    assert "2 ranks (cpu), sharded" in project.ranks(2, "train", SFT, hooks=[hook])


def note_whole_layers(file, *_):
    """The files are in bfloat16, so a whole float32 layer is one that this rank has loaded or gathered."""
    layers = [each for each in gc.get_objects() if type(each).__name__.endswith("LlamaMLP")]
    weights = [layer.up_proj.weight for layer in layers]
    with file.open("a") as lines:
        print(sum(not isinstance(w, DTensor) and w.dtype == torch.float32 for w in weights), file=lines)


def test_no_rank_holds_more_than_a_layer_whole_and_tied_weights_stay_tied(project, tmp_path):
    folder = save_random_model(tmp_path / "deep", replace(TINY, text=replace(TINY.text, layers=5)))
    network = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    network.config.tie_word_embeddings, network.lm_head.weight = True, network.get_input_embeddings().weight
    network.save_pretrained(folder)
    watch = partial(note_whole_layers, tmp_path / "whole")
    places = ["stillhouse.engine.sharding.fully_shard", "transformers.models.llama.modeling_llama.LlamaMLP.forward"]
    settings = [SFT, f"model.path={folder}", "model.lora=null", "train={steps: 2, lr: 0.003, eps: 1.0e-4}"]
    project.ranks(2, "train", *settings, "train.parallelism=sharded", hooks=[Hook(place, watch) for place in places])
    assert max(map(int, (tmp_path / "whole").read_text().split())) == 1

    project("train", *settings, "name=alone")
    torch.testing.assert_close(project.weights(), project.weights("alone"), rtol=0, atol=2e-5)
    exported = Reference(project.run_folder() / "model").model
    assert exported.lm_head.weight is exported.get_input_embeddings().weight
    assert json.loads((project.run_folder() / "model/config.json").read_text())["architectures"] == [
        "Idefics3ForConditionalGeneration"
    ]
