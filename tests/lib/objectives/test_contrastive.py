import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModelForImageTextToText, AutoProcessor

from stillhouse.models.embedding import pooled
from stillhouse.models.model import Model
from stillhouse.objectives.contrastive import loss as losses
from stillhouse.recipe.objectives import Contrastive
from tests.support.rows import pair_rows
from tests.support.training import assert_same_gradients, gradients_of, load, one_step, relative_error
from tests.support.vectors import stock_sides

ROWS = pair_rows(7)
WHOLE = ["model.lora=null", "model.freeze=[]"]
CHUNKS = ["objective.query_chunk=3", "objective.target_chunk=2"]


@pytest.fixture
def opened(project):
    def open_with(*settings, rows=ROWS):
        project.write("pairs.jsonl", rows)
        base = ["objective={kind: contrastive, temperature: 0.2}", "data={train: pairs.jsonl}"]
        return project.open(*base, "train.micro_batch_tokens=100000", *settings)

    return open_with


@pytest.fixture
def passes(monkeypatch):
    """Each pass's pack, whether it had gradients, and the random state before it."""
    seen, hidden = [], Model.hidden

    def watched(model, pack):
        seen.append((pack, torch.is_grad_enabled(), torch.get_rng_state()))
        return hidden(model, pack)

    monkeypatch.setattr(Model, "hidden", watched)
    return seen


def our_losses(queries, targets, pairs, **settings):
    is_query = torch.arange(len(queries) + len(targets)) < len(queries)
    pairs = [(query, len(queries) + target) for query, target in pairs]
    chunks = losses.info_nce(
        torch.cat([queries, targets]), is_query, pairs, pairs, Contrastive(kind="contrastive", **settings)
    )
    return torch.cat([values for values, _ in chunks])


@pytest.mark.parametrize(("symmetric", "hardness"), [(False, 0), (True, 0), (False, 9)])
def test_the_loss_and_its_gradient_equal_sentence_transformers(symmetric, hardness, monkeypatch):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    monkeypatch.setattr(losses, "_SCORES_AT_ONCE", 1)
    raw = torch.randn(4, 150, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    options = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"} if symmetric else {}
    options |= {"hardness_mode": "all_negatives", "hardness_strength": hardness} if hardness else {}
    theirs = MultipleNegativesRankingLoss(None, scale=50, **options).compute_loss_from_embeddings(list(raw), None)
    vectors, pairs = normalize(raw, dim=2), [(row, row) for row in range(150)]
    ours = our_losses(vectors[0], vectors[1:].flatten(0, 1), pairs, symmetric=symmetric, hardness=hardness).mean()
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, raw)] for loss in (ours, theirs)))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=8))
def test_what_any_row_pairs_is_never_a_negative_in_either_direction(pairs):
    queries, targets = normalize(torch.randn(9, 6, generator=torch.Generator().manual_seed(1))).split([4, 5])
    logits = (queries @ targets.T).double().numpy() + 2 * (queries @ targets.T).double().numpy()
    ours = our_losses(queries, targets, pairs, temperature=1, symmetric=True, hardness=2)
    for (query, target), loss in zip(pairs, ours, strict=True):
        right = logits[query, target] / 3
        forward = [logits[query, other] for other in range(5) if (query, other) not in pairs]
        backward = [logits[other, target] for other in range(4) if (other, target) not in pairs]
        expected = np.mean([np.logaddexp.reduce([right, *wrong]) - right for wrong in (forward, backward)])
        assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("split", [[], CHUNKS, ["train.micro_batch_tokens=1", "train.activation_checkpointing=true"]])
def test_gradients_equal_one_backward_pass_through_the_stock_model(opened, tiny, pooling, split):
    ours, gradients = one_step(opened(*WHOLE, f"objective.pooling={pooling}", *split))
    stock = AutoModelForImageTextToText.from_pretrained(tiny, dtype=torch.float32, attn_implementation="eager")
    queries, targets = stock_sides(stock, AutoProcessor.from_pretrained(tiny), ROWS, pooling=pooling)
    (loss := cross_entropy(queries @ targets.T / 0.2, torch.arange(len(ROWS)))).backward()
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients, {name: g for name, g in gradients_of(stock).items() if g is not None})


def test_the_second_pass_has_the_dropout_of_the_first(opened, passes):
    run = opened("model.lora.dropout=0.5", *CHUNKS)
    _, gradients = one_step(run, model := load(run))
    gradients, chunks = {name: g.clone() for name, g in gradients.items()}, passes[: len(passes) // 2 + 1]
    assert [len(pack.sequences) for pack, _, _ in chunks] == [3, 3, 1, *[2] * 6, 1]

    def in_one_graph(same_masks):
        model.network.zero_grad()
        vectors = []
        for pack, _, state in chunks:
            torch.set_rng_state(state) if same_masks else None
            vectors.append(pooled(model, pack))
        queries, targets = torch.cat(vectors).split([7, 13])
        rights = np.cumsum([0] + [1 + len(row["negatives"]) for row in ROWS[:-1]])
        cross_entropy(queries @ targets.T / 0.2, torch.from_numpy(rights)).backward()
        return gradients_of(model.network)

    assert_same_gradients(gradients, in_one_graph(same_masks=True))
    assert relative_error(gradients, in_one_graph(same_masks=False)) > 0.05


def test_hard_negatives_change_the_gradient(opened):
    _, without = one_step(opened(*CHUNKS, rows=[row | {"negatives": []} for row in ROWS]))
    assert relative_error(one_step(opened(*CHUNKS))[1], without) > 0.1


def test_a_step_that_fits_takes_one_pass_and_encodes_a_repeated_target_once(opened, passes):
    rows = [{"query": f"what is {n}?", "target": "red", "negative": "red"} for n in range(5)]
    assert one_step(opened(rows=rows))[0]["loss"] == 0
    assert [(len(pack.sequences), has_gradients) for pack, has_gradients, _ in passes] == [(6, True)]


@pytest.mark.parametrize("gigabytes", [0, 1e-6, 1])
def test_a_frozen_encoder_sees_a_picture_once_however_full_the_cache_is(opened, gigabytes):
    def tiles(*settings):
        run = opened(*settings)
        _, gradients = one_step(run, model := load(run))
        return model.sight.tiles_encoded, gradients

    (once, expected), (ours, gradients) = tiles("cache.gigabytes=0"), tiles(f"cache.gigabytes={gigabytes}", *CHUNKS)
    assert ours == once > 0
    assert_same_gradients(gradients, expected)


def test_text_alone_is_no_obstacle_when_only_the_image_side_trains(opened):
    settings = ["model.lora=null", "model.freeze=[language]"]
    assert_same_gradients(one_step(opened(*settings, "objective.query_chunk=1"))[1], one_step(opened(*settings))[1])
