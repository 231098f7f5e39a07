"""Faster passes without gradients on a CPU, through the oneDNN operators that torch's own compiler emits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import GELUTanh

_ROWS_WHEN_SAMPLING = 64


def prepack(module: nn.Module, rows: int) -> None:
    """Lay each weight out for the kernel once instead of at every call, and apply GELU inside the product.

    The parameters stay as they are, for the export. The module has no gradient afterwards.
    """
    layers: list[Any] = [layer for layer in module.modules() if type(layer) is nn.Linear]
    if not all(_has_kernel(layer.weight) for layer in layers):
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
def adapters_merged(module: nn.Module) -> Iterator[None]:
    """Inside, each adapted layer is one product with the weight that the export would hold, where it was three."""
    adapted: list[Any] = [layer for layer in module.modules() if isinstance(layer, lora.Linear)]
    layers = [layer for layer in adapted if not layer.fan_in_fan_out and _has_kernel(layer.weight)]
    try:
        for layer in layers:
            down, up = (matrix["default"].weight.detach().bfloat16() for matrix in (layer.lora_A, layer.lora_B))
            weight = torch.addmm(layer.weight, up, down, alpha=layer.scaling["default"])
            layer.forward = _kernel(weight, layer.bias, _ROWS_WHEN_SAMPLING)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _has_kernel(weight: Tensor) -> bool:
    is_native = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return is_native and weight.dtype == torch.bfloat16 and weight.is_cpu


def _kernel(weight: Tensor, bias: Tensor | None, rows: int, with_gelu: bool = False) -> Callable[[Tensor], Tensor]:
    operation, variant = ("gelu", "tanh") if with_gelu else ("none", "")
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    kernel = torch.ops.mkldnn._linear_pointwise.default
    # Under autocast, a layer may be handed float32.
    return lambda hidden: kernel(hidden.bfloat16(), packed, bias, operation, [], variant)
