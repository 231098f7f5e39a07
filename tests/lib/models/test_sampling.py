from collections import Counter

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from stillhouse.models import decoding
from stillhouse.models.generation import Request, generate, sample
from stillhouse.models.writing import Sampling, Writer
from tests.families.checks import Case
from tests.lib.models.test_generation import favour
from tests.support.families import BUILDERS

DRAWN = Sampling(temperature=1.0)


@pytest.fixture
def loaded(project, tmp_path):
    def load(family="idefics3"):
        BUILDERS[family](tmp_path / family)
        case = Case(family, tmp_path / family, project)
        run = case.open()
        return case, run.student.load("float32", run.cache), [sequence.prompt() for sequence in case.sequences(run)]

    return load


@pytest.mark.parametrize(("family", "temperature"), [("idefics3", 1.0), ("idefics3", 0.6), ("gemma2", 1.0)])
def test_frequencies_match_the_stock_models_distribution(loaded, family, temperature):
    (case, model, prompts), draws = loaded(family), 3000
    with torch.no_grad():
        logits = case.reference().logits(case.rows[3])[len(prompts[3]) - 1, : model.renderer.vocabulary_size]
    expected = draws * (
        logits.index_fill(0, torch.tensor(model.banned_tokens, dtype=int), -torch.inf) / temperature
    ).softmax(0)
    completions = sample(model, [Request(prompts[3], 1, tuple(range(draws)))], Sampling(temperature=temperature))
    found = torch.tensor([completion.tokens[0] for completion in completions]).bincount(minlength=len(expected))
    common = expected > 5
    found, means = (torch.cat([counts[common], counts[~common].sum()[None]]) for counts in (found, expected))
    chi_squared, freedom = float(((found - means) ** 2 / means.clamp(min=1)).sum()), int(common.sum())
    assert abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5
    assert completions[0].entropy == pytest.approx(float(torch.special.entr(expected / draws).sum()), rel=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "idefics", "internvl"])
def test_what_is_drawn_depends_on_the_seed_alone(loaded, family):
    _, model, prompts = loaded(family)
    favour(model.network.get_output_embeddings(), model.renderer.family.end_token, 3.5)
    together = sample(model, [Request(prompt, 20, (n, n + 10)) for n, prompt in enumerate(prompts)], DRAWN)
    alone = [sample(model, [Request(p, 20, (seed,))], DRAWN)[0] for n, p in enumerate(prompts) for seed in (n, n + 10)]
    assert [completion.tokens for completion in together] == [completion.tokens for completion in alone]
    assert len({len(completion.ids) for completion in together}) > 1


def test_several_samples_share_a_prefill_and_finished_rows_leave_the_batch(loaded):
    (_, model, prompts), shapes = loaded(), []
    favour(model.head, model.renderer.family.end_token, 4)
    model.decoder.norm.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2].numel()))
    completions = sample(model, [Request(prompts[0], 30, tuple(range(8)))], DRAWN)
    assert sum(shapes) == len(prompts[0]) + sum(len(completion.tokens) - 1 for completion in completions)


def test_no_placeholder_is_drawn_and_an_empty_completion_gets_three_attempts(loaded):
    _, model, _ = loaded("qwen2_5_vl")
    logits = torch.full((4000, model.vocabulary_rows), -torch.inf)
    logits[:, [5, 6, model.vocabulary_rows - 1]] = 50  # The image's, the video's, and padding.
    logits[:, [model.renderer.family.end_token, 20]] = 0
    writer = Writer(model, Sampling(0, 1.0, attempts=3), [5] * 4000, list(range(4000)))
    counts = Counter(writer.write(logits, list(range(4000))).tolist())
    assert counts.keys() == {model.renderer.family.end_token, 20}
    assert counts[20] / 4000 == pytest.approx(7 / 8, abs=0.02)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics"])
def test_a_recorded_step_over_the_static_cache_gives_the_same(loaded, monkeypatch, family):
    """A traced graph, like CUDA's, repeats the recorded operations on the same tensors and runs no Python."""
    (_, model, prompts), graphs = loaded(family), []
    requests = [Request(prompt, limit, (0, 1)) for prompt, limit in zip(prompts, (3, 9, 5, 270), strict=True)]
    expected = sample(model, requests, Sampling(270, 1.0))
    monkeypatch.setattr(decoding, "uses_graphs", lambda *_: True)
    monkeypatch.setattr(decoding, "recorded", lambda step: graphs.append(make_fx(lambda: step())()) or graphs[-1])
    assert [c.tokens for c in sample(model, requests, Sampling(270, 1.0))] == [c.tokens for c in expected]
    assert len(graphs) == 4  # For 8, 4 and 2 rows, and once the cache has grown.


def test_thinkmorph_goes_on_once_where_it_would_draw(loaded):
    (_, model, prompts), read = loaded("bagel"), []
    tokenizer = model.renderer.family.tokenizer
    turn = [*tokenizer.encode("see <image_start>"), tokenizer.eos_token_id]
    script = iter(turn * 3)
    model.head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 1e9))
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].tolist()))
    [completion] = generate(model, [prompts[1]], 100)
    assert (model.renderer.decode(completion.ids), completion.finished) == ("see <image_start>" * 2, True)
    assert [*prompts[1].ids[: len(prompts[1])], *turn, 1] in read
