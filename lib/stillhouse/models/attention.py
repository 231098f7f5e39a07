"""Attention for packs and for image tiles, plugged into transformers' own layers.

Tensors are [batch, heads, length, width] going in and [batch, length, heads, width] coming out.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from stillhouse.models.hardware import to_device
from stillhouse.models.tiles import CausalBatches, tiled_attention

IMPLEMENTATION = "stillhouse"
WITH_BOUNDS = "stillhouse_flash"
"""The same. Qwen's encoders hand over all their windows in one call only if the name holds that word."""

Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]
"""Takes the layer's number, query, key, value, scale and sliding window."""
Block = tuple[int, int, int]
"""In a pack: where its sequence starts, and where it starts and stops."""
_FEWEST_FOR_TILING = 128
_WIDEST_VARLEN_HEAD = 256


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """The decoder is always given `attend`. Transformers makes no mask for an implementation of ours.

    SigLIP passes nothing on but the mask, so an encoder's bounds and longest length may come in its place.
    """
    tensors = query.to(value.dtype), key.to(value.dtype), value  # Under autocast, rotation widens them.
    with torch.autocast(query.device.type, enabled=False):
        if getattr(module, "is_cross_attention", False):
            return (options["across"] or unmasked_attention)(*tensors, scaling), None
        if module.is_causal:
            return options["attend"](module.layer_idx, *tensors, scaling, options.get("sliding_window")), None
        if "cu_seq_lens_q" in options:
            attention_mask = options["cu_seq_lens_q"], options["max_length_q"]
        if attention_mask is not None:
            return _within_bounds(*tensors, scaling, *attention_mask), None
        return unmasked_attention(*tensors, scaling), None


for _name in (IMPLEMENTATION, WITH_BOUNDS):
    AttentionInterface.register(_name, _attention)


def unmasked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    if _has_tiles(query.device, query.dtype) and key.shape[2] >= _FEWEST_FOR_TILING:
        return tiled_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale)
    return scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2)


def _within_bounds(query: Tensor, key: Tensor, value: Tensor, scale: float, bounds: Tensor, longest: int) -> Tensor:
    """Pictures or windows laid end to end. Neighbours of equal length make a batch."""
    if _has_varlen(query.device, query.dtype):
        return _varlen(query, key, value, bounds, longest, scale, window_size=(-1, -1))
    runs = [(length, len(list(alike))) for length, alike in groupby(bounds.diff().tolist())]
    sizes, outputs = [length * count for length, count in runs], []
    for (_, count), *pieces in zip(runs, *(t[0].split(sizes, dim=1) for t in (query, key, value)), strict=True):
        q, k, v = (piece.unflatten(1, (count, -1)).transpose(0, 1) for piece in pieces)
        outputs.append(unmasked_attention(q, k, v, scale).flatten(0, 1))
    return torch.cat(outputs)[None]


def _has_tiles(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16


def _has_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, window_size: tuple[int, int]
) -> Tensor:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    # In torch 2.11 this kernel needs as many key heads as query heads.
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=window_size)
    assert isinstance(output, Tensor)
    return output[None]


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
    """Torch's kernel. On a CPU it runs in float32, which is also faster there."""
    q, k, v = (tensor.float() if tensor.device.type == "cpu" else tensor for tensor in (query, key, value))
    output = scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True, **masking)
    return output.to(query.dtype).transpose(1, 2)


class PackedAttention:
    """Causal attention within each sequence of a pack. Positions in a block also see the rest of that block."""

    def __init__(
        self,
        lengths: list[int],
        device: torch.device,
        dtype: torch.dtype,
        blocks: Iterable[Block] = (),
        blocks_need_window: bool = False,
    ) -> None:
        self._blocks_need_window = blocks_need_window
        self._lengths, self._blocks, self._bounds = lengths, list(blocks), None
        self._batches = CausalBatches(lengths) if _has_tiles(device, dtype) else None
        if _has_varlen(device, dtype):
            self._bounds = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
        if self._blocks:
            self._rows = to_device(torch.cat([torch.arange(start, stop) for _, start, stop in self._blocks]), device)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        if self._batches and (not window or max(self._lengths) <= window):
            q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
            output = self._batches(q, k, v, scale)[None]
        elif self._bounds is None or query.shape[-1] > _WIDEST_VARLEN_HEAD:
            pieces = zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
            output = torch.cat([_windowed(q, k, v, scale, window, causal=True) for q, k, v in pieces], dim=1)
        else:
            output = _varlen(query, key, value, self._bounds, max(self._lengths), scale, ((window or 0) - 1, 0))
        if not self._blocks or (self._blocks_need_window and not window):
            return output
        again = [
            _windowed(query[:, :, start:stop], key[:, :, first:stop], value[:, :, first:stop], scale, window, False)
            for first, start, stop in self._blocks
        ]
        return output.index_copy(1, self._rows, torch.cat(again, dim=1))


def _windowed(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, causal: bool) -> Tensor:
    """The queries are the last of the keys' positions. A window limits only how far back they see."""
    rows, columns = query.shape[2], key.shape[2]
    if not window or columns <= window:
        return grouped_attention(query, key, value, scale, is_causal=causal)
    visible = torch.ones(rows, columns, dtype=torch.bool, device=query.device).triu(columns - rows - window + 1)
    return grouped_attention(query, key, value, scale, attn_mask=visible.tril() if causal else visible)
