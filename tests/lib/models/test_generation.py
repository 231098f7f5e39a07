import pytest
import torch

from stillhouse.models.generation import generate
from tests.support.reference import Reference
from tests.support.rows import MIXED, as_json
from tests.support.training import samples_of


@pytest.fixture
def loaded(project):
    project.write("train.jsonl", as_json(MIXED))
    run = project.open("objective.kind=sft")
    model = run.student.load("float32", run.cache, pack_tokens=60)
    return model, [model.renderer.render(sample).prompt() for sample in samples_of(run)]


def favour(head, token, bonus):
    def hook(module, inputs, logits):
        logits[..., token] += bonus

    head.register_forward_hook(hook)


@pytest.mark.parametrize("least", [0, 45])
def test_a_batch_equals_generate_row_by_row(project, loaded, least):
    (model, prompts), reference = loaded, Reference(project.model)
    end = reference.tokenizer.eos_token_id
    for head in (model.head, reference.model.lm_head):
        favour(head, end, 1.5)  # So that rows end at different times.
    ours = generate(model, prompts, 50, least)
    expected = [reference.generate(row, 50, least) for row in MIXED]
    assert [completion.ids + [end] * completion.finished for completion in ours] == expected
    assert least or len(set(map(len, expected))) > 2


def test_a_media_placeholder_is_never_written(loaded):
    model, prompts = loaded
    image = model.renderer.family.image_token
    favour(model.head, image, torch.inf)
    assert all(image not in completion.ids for completion in generate(model, prompts, 5))
