"""Every family on a GPU against the CPU in float32, which the other tests tie to the stock models."""

from unittest.mock import patch

import pytest

from stillhouse.models.generation import generate
from tests.support.training import load, one_step, relative_error

pytestmark = pytest.mark.gpu


def step(case, *settings):
    run = case.open(*settings)
    losses, gradients = one_step(run, model := load(run))
    return model.device.type, losses["loss"], {name: g.cpu() for name, g in gradients.items() if g is not None}


def on_cpu(work):
    with patch("torch.cuda.is_available", return_value=False):
        return work()


@pytest.mark.parametrize("trained", ["model.freeze=[]", "model.lora={rank: 8}"])
def test_loss_and_gradients(case, trained):
    _, loss, gradients = on_cpu(lambda: step(case, trained))
    rounding = relative_error(on_cpu(lambda: step(case, trained, "model.dtype=bfloat16"))[2], gradients)
    for dtype, of_loss, of_gradients in (("float32", 1e-5, 1e-4), ("bfloat16", 0.02, 2 * rounding)):
        device, other_loss, others = step(case, trained, f"model.dtype={dtype}")
        assert (device, other_loss) == ("cuda", pytest.approx(loss, rel=of_loss))
        assert relative_error(others, gradients) < of_gradients


def test_greedy_answers_through_graphs(case, capsys):
    def answers():
        run = case.open()
        prompts = [sequence.prompt() for sequence in case.sequences(run)]
        return [completion.ids for completion in generate(run.student.load("float32", run.cache), prompts, 20, 20)]

    assert answers() == on_cpu(answers)
    assert "without a CUDA graph" not in capsys.readouterr().err
