"""Attention in bfloat16 on a CPU, as plain products over tiles.

A tile's scores stay in the cache, which makes this two to three times as fast as torch's kernel. The backward
pass computes them again, so they are never stored. With Intel's AMX, torch's forward pass is the faster one.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_HEADS_IN_A_TILE = 2
_POSITIONS_IN_A_TILE = 128
_LENGTH_STEP = 16
"""Each new shape has its kernels generated, so lengths are rounded up."""
_MOST_PADDING = 1.35

_Tile = tuple[slice, slice, slice]
"""Its heads, its queries and the keys that they see."""


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool = False) -> Tensor:
    """Tensors are [batch, length, heads, width]."""
    batch, length, heads, _ = query.shape
    shared = key.shape[2]
    # The query heads that share a key head act as further positions, so no key is repeated.
    query = (query * scale).unflatten(2, (shared, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (key, value))
    output = _Tiled.apply(query, key, value, causal)
    return output.view(batch, shared, length, heads // shared, -1).transpose(1, 2).flatten(2, 3)


class CausalBatches:
    """Causal attention within sequences that lie end to end. Those of similar length are padded into a batch."""

    def __init__(self, lengths: list[int]) -> None:
        starts, batches = np.cumsum([0, *lengths]), list[list[int]]()
        for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
            if not batches or _padded(lengths[batches[-1][0]]) > _MOST_PADDING * _padded(lengths[number]):
                batches.append([])
            batches[-1].append(number)
        self._rows, back, done = list[Tensor](), np.empty(starts[-1], np.int64), 0
        for batch in batches:
            places = np.arange(_padded(lengths[batch[0]]))
            self._rows.append(torch.from_numpy(np.stack([starts[n] + places.clip(max=lengths[n] - 1) for n in batch])))
            for number in batch:
                back[starts[number] : starts[number + 1]] = done + places[: lengths[number]]
                done += len(places)
        self._back = torch.from_numpy(back)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Tensors are [length, heads, width]."""
        outputs = []
        for rows in self._rows:
            q, k, v = (each.index_select(0, rows.flatten()).unflatten(0, rows.shape) for each in (query, key, value))
            outputs.append(tiled_attention(q, k, v, scale, causal=True).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._back)


def _padded(length: int) -> int:
    return length + -length % _LENGTH_STEP


class _Tiled(torch.autograd.Function):
    """Tensors are [heads, length, width]. The query is scaled, and may have several rows for each position."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.causal = causal
        if torch.cpu._is_amx_tile_supported():
            query = query.unflatten(1, (key.shape[1] if causal else query.shape[1], -1)).transpose(1, 2)
            output = scaled_dot_product_attention(
                query, key[:, None], value[:, None], is_causal=causal, scale=1, enable_gqa=True
            )
            return output.transpose(1, 2).flatten(1, 2)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for heads, rows, seen in _tiles(query, key, causal):
            output[heads, rows] = _weights(query, key, (heads, rows, seen), causal) @ value[heads, seen]
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        is_summed = ctx.causal and key.shape[1] > _POSITIONS_IN_A_TILE
        key_grad, value_grad = (torch.zeros_like(t, dtype=torch.float32 if is_summed else None) for t in (key, value))
        for heads, rows, seen in _tiles(query, key, ctx.causal):
            weights = _weights(query, key, (heads, rows, seen), ctx.causal)
            weights_grad = output_grad[heads, rows] @ value[heads, seen].mT
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            query_grad[heads, rows] = scores_grad @ key[heads, seen]
            key_grad[heads, seen].add_((query[heads, rows].mT @ scores_grad).mT)
            value_grad[heads, seen].add_((output_grad[heads, rows].mT @ weights).mT)
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None


def _tiles(query: Tensor, key: Tensor, causal: bool) -> list[_Tile]:
    whole, length = slice(None), key.shape[1]
    if not causal:
        return [(slice(head, head + _HEADS_IN_A_TILE), whole, whole) for head in range(0, len(key), _HEADS_IN_A_TILE)]
    rows, step = query.shape[1] // length, _POSITIONS_IN_A_TILE
    return [(whole, slice(at * rows, (at + step) * rows), slice(at + step)) for at in range(0, length, step)]


def _weights(query: Tensor, key: Tensor, tile: _Tile, causal: bool) -> Tensor:
    heads, rows, seen = tile
    scores = query[heads, rows] @ key[heads, seen].mT
    if causal:
        future = _future(query.shape[1] // key.shape[1], scores.dtype)[: scores.shape[1]]
        own = scores[..., (scores.shape[2] - 1) // _POSITIONS_IN_A_TILE * _POSITIONS_IN_A_TILE :]
        own.add_(future[:, : own.shape[2]])
    return scores.softmax(-1)


@cache
def _future(rows_for_a_position: int, dtype: torch.dtype) -> Tensor:
    square = torch.full((_POSITIONS_IN_A_TILE, _POSITIONS_IN_A_TILE), -torch.inf, dtype=dtype)
    return square.triu(1).repeat_interleave(rows_for_a_position, dim=0)
