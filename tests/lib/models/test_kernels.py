"""Hand-written passes and gradients against torch's and transformers' own."""

import copy
import importlib
from unittest.mock import patch

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from stillhouse.models import norms, onednn
from stillhouse.models.tiles import CausalBatches, tiled_attention


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (ours, theirs)))


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "amx"])
def either_cpu(request):
    with patch("torch.cpu._is_amx_tile_supported", return_value=request.param):
        yield


@pytest.mark.usefixtures("either_cpu")
@pytest.mark.parametrize(("heads", "queries"), [(1, 50), (3, 7), (4, 50)])
def test_tiled_attention_equals_torchs(heads, queries):
    torch.manual_seed(heads)
    inputs = [torch.randn(2, heads, length, 8, requires_grad=True) for length in (queries, 50, 50)]
    ours = tiled_attention(*(each.transpose(1, 2) for each in inputs), scale=1)
    assert_same(ours, scaled_dot_product_attention(*inputs, scale=1).transpose(1, 2), inputs)


@pytest.mark.usefixtures("either_cpu")
@given(st.lists(st.integers(1, 300) | st.sampled_from([16, 128, 129, 256]), min_size=1, max_size=6), st.integers(1, 3))
def test_causal_batches_equal_torchs_attention_on_each_sequence(lengths, group):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (2 * group, 2, 2)]
    pieces = zip(*(each.transpose(0, 1).split(lengths, dim=1) for each in inputs), strict=True)
    theirs = [scaled_dot_product_attention(*each, is_causal=True, scale=0.3, enable_gqa=True) for each in pieces]
    assert_same(CausalBatches(lengths)(*inputs, 0.3), torch.cat(theirs, dim=1).transpose(0, 1), inputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_vl"])
def test_a_fused_norm_equals_transformers(family):
    torch.manual_seed(0)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    [name] = norms._PLAIN & set(vars(module))
    norm, hidden = getattr(module, name)(24, eps=0.1), (torch.randn(2, 5, 24) + 1).requires_grad_()
    nn.init.normal_(norm.weight)
    theirs = norm(hidden)
    norms.fuse_norms(norm)
    assert_same(norm(hidden), theirs, [hidden, norm.weight])
    with torch.no_grad():
        torch.testing.assert_close(norm(hidden.detach()), theirs)


def needs(instructions):
    return pytest.mark.skipif(
        not getattr(torch.cpu, f"_is_{instructions}_supported")(), reason=f"This CPU has no {instructions}."
    )


def adapted_then_plain(dtype):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["0"], init_lora_weights=False)
    network = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 40, bias=False)).to(dtype)
    return peft.get_peft_model(network, config), torch.randn(3, 1, 64).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        pytest.param(torch.float32, 1e-5, marks=needs("avx2")),
        pytest.param(torch.bfloat16, 0.02, marks=needs("avx512_bf16")),
    ],
)
def test_prepacked_layers_give_pefts_merged_model_and_then_leave_no_trace(dtype, tolerance):
    adapted, hidden = adapted_then_plain(dtype)
    before, merged = adapted(hidden), copy.deepcopy(adapted).merge_and_unload()
    with torch.no_grad(), onednn.prepacked_for_sampling([adapted], dtype), patch("torch.nn.functional.linear", None):
        ours = adapted(hidden)
    torch.testing.assert_close(ours, merged(hidden), atol=tolerance, rtol=tolerance)
    assert not torch.equal(ours, before)
    assert torch.equal(after := adapted(hidden), before)
    assert after.requires_grad


@pytest.mark.parametrize(("arithmetic", "limit"), [(torch.bfloat16, 1 << 30), (torch.float32, 1000)])
def test_master_weights_and_large_float32_models_are_not_copied_for_sampling(monkeypatch, arithmetic, limit):
    monkeypatch.setattr(onednn, "_MOST_FLOAT32_BYTES", limit)
    adapted, _ = adapted_then_plain(torch.float32)
    with onednn.prepacked_for_sampling([adapted], arithmetic):
        assert not any("forward" in vars(module) for module in adapted.modules())
