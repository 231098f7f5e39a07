"""Attention for packs and for image tiles, plugged into transformers' own layers.

Tensors are [batch, heads, length, width] going in and [batch, length, heads, width] coming out.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from stillhouse.models.hardware import to_device

IMPLEMENTATION = "stillhouse"

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Takes the layer's number, query, key, value and scale."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """The decoder is always given `attend`. Transformers makes no mask for an implementation of ours."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # Under autocast, rotation widens them.
    with torch.autocast(query.device.type, enabled=False):
        if module.is_causal:
            return options["attend"](module.layer_idx, query, key, value, scaling), None
        if query.device.type == "cpu" and query.dtype == torch.bfloat16:
            return TiledAttention.apply(query * scaling, key, value), None
        return scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
    """Torch's kernel. On a CPU it runs in float32, which is also faster there."""
    q, k, v = (tensor.float() if tensor.device.type == "cpu" else tensor for tensor in (query, key, value))
    output = scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True, **masking)
    return output.to(query.dtype).transpose(1, 2)


class PackedAttention:
    """Causal attention within each sequence of a pack."""

    def __init__(self, lengths: list[int], device: torch.device, dtype: torch.dtype) -> None:
        self._lengths = lengths
        self._bounds = None
        if device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0):
            self._bounds = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._bounds is None:
            pieces = zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
            return torch.cat([grouped_attention(q, k, v, scale, is_causal=True) for q, k, v in pieces], dim=1)
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        # In torch 2.11 this kernel needs as many key heads as query heads.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        bounds, longest = self._bounds, max(self._lengths)
        output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output[None]


class TiledAttention(torch.autograd.Function):
    """Unmasked attention with a scaled query, as plain products over two heads at a time.

    The scores then stay in the CPU's cache, which makes it about three times as fast as torch's
    bfloat16 kernel. The backward pass computes them again, so they are never stored.
    """

    @staticmethod
    def _tiles(query: Tensor) -> list[tuple[int, slice]]:
        return [(row, slice(head, head + 2)) for row in range(len(query)) for head in range(0, query.shape[1], 2)]

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(query.transpose(1, 2).shape)
        for tile in TiledAttention._tiles(query):
            output.transpose(1, 2)[tile] = (query[tile] @ key[tile].mT).softmax(-1) @ value[tile]
        ctx.save_for_backward(query, key, value)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = ctx.saved_tensors
        output_grad = output_grad.transpose(1, 2)
        query_grad, key_grad, value_grad = map(torch.empty_like, (query, key, value))
        for tile in TiledAttention._tiles(query):
            weights = (query[tile] @ key[tile].mT).softmax(-1)
            weights_grad = output_grad[tile] @ value[tile].mT
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            query_grad[tile] = scores_grad @ key[tile]
            key_grad[tile] = (query[tile].mT @ scores_grad).mT
            value_grad[tile] = (output_grad[tile].mT @ weights).mT
        return query_grad, key_grad, value_grad
