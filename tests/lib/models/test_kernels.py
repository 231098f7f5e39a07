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


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="This CPU has no bfloat16 instructions.")
def test_merged_adapters_give_pefts_merged_layer_and_then_leave_no_trace():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["0"], init_lora_weights=False)
    adapted = peft.get_peft_model(nn.Sequential(nn.Linear(64, 48)).bfloat16(), config)
    hidden, merged = torch.randn(3, 1, 64).bfloat16(), copy.deepcopy(adapted).merge_and_unload()
    before = adapted(hidden)
    with torch.no_grad(), onednn.adapters_merged(adapted):
        ours = adapted(hidden)
    torch.testing.assert_close(ours, merged(hidden), atol=0.02, rtol=0.02)
    assert not torch.equal(ours, before)
    assert torch.equal(adapted(hidden), before)
