"""Faster passes without gradients on a CPU, through the oneDNN operators that torch's own compiler emits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import GELUTanh

_ROWS_WHEN_SAMPLING = 64
_MOST_FLOAT32_BYTES = 2 << 30
"""A larger model may not fit beside its copy."""


def prepack(module: nn.Module, rows: int) -> None:
    """Lay each weight out for the kernel once instead of at every call, and apply GELU inside the product.

    The parameters stay as they are, for the export. The module has no gradient afterwards.
    """
    layers: list[Any] = [layer for layer in module.modules() if type(layer) is nn.Linear]
    # In float32, oneDNN is twice as fast as MKL on a few rows, and no faster on many.
    if not all(_has_kernel(layer.weight, torch.bfloat16) for layer in layers):
        return
    activations: dict[Any, Any] = {
        block.fc1: block.activation_fn
        for block in module.modules()
        if isinstance(getattr(block, "activation_fn", None), GELUTanh) and hasattr(block, "fc1")
    }
    for layer in layers:
        layer.forward = _kernel(layer.weight, layer.bias, rows, with_gelu=layer in activations)
    for activation in activations.values():
        activation.forward = lambda hidden: hidden


@contextmanager
def prepacked_for_sampling(modules: list[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """Inside, each linear layer of that type is one product, with a copy of the weight that the export would hold."""
    layers = [layer for module in modules for layer in _linear_layers(module) if _has_kernel(layer.weight, dtype)]
    if dtype == torch.float32 and sum(layer.weight.nbytes for layer in layers) > _MOST_FLOAT32_BYTES:
        layers = []
    try:
        for layer in layers:
            layer.forward = _kernel(_merged(layer), layer.bias, _ROWS_WHEN_SAMPLING)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear_layers(module: Any) -> list[Any]:
    if isinstance(module, lora.Linear):
        return [] if module.fan_in_fan_out else [module]
    if type(module) is nn.Linear:
        return [module]
    return [layer for child in module.children() for layer in _linear_layers(child)]


def _merged(layer: Any) -> Tensor:
    weight = layer.weight.detach()
    if not isinstance(layer, lora.Linear):
        return weight
    down, up = (matrix["default"].weight.detach().to(weight.dtype) for matrix in (layer.lora_A, layer.lora_B))
    return torch.addmm(weight, up, down, alpha=layer.scaling["default"])


def _has_kernel(weight: Tensor, dtype: torch.dtype) -> bool:
    is_native = {torch.bfloat16: torch.cpu._is_avx512_bf16_supported(), torch.float32: torch.cpu._is_avx2_supported()}
    is_usable = torch.backends.mkldnn.is_available() and is_native.get(dtype, False)
    return is_usable and weight.dtype == dtype and weight.is_cpu


def _kernel(weight: Tensor, bias: Tensor | None, rows: int, with_gelu: bool = False) -> Callable[[Tensor], Tensor]:
    operation, variant = ("gelu", "tanh") if with_gelu else ("none", "")
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    kernel, dtype = torch.ops.mkldnn._linear_pointwise.default, weight.dtype
    # Under autocast, a layer may be handed float32.
    return lambda hidden: kernel(hidden.to(dtype), packed, bias, operation, [], variant)
