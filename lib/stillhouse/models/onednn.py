"""Faster frozen modules on a CPU, through the oneDNN operators that torch's own compiler emits."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.activations import GELUTanh


def prepack(module: nn.Module, rows: int) -> None:
    """Lay each weight out for the kernel once instead of at every call, and apply GELU inside the product.

    The parameters stay as they are, for the export. The module has no gradient afterwards.
    """
    layers: list[Any] = [layer for layer in module.modules() if type(layer) is nn.Linear]
    if not all(layer.weight.dtype == torch.bfloat16 and layer.weight.is_cpu for layer in layers):
        return
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()):
        return
    activations: dict[Any, Any] = {
        block.fc1: block.activation_fn
        for block in module.modules()
        if isinstance(getattr(block, "activation_fn", None), GELUTanh) and hasattr(block, "fc1")
    }
    for layer in layers:
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)
        operation, variant = ("gelu", "tanh") if layer in activations else ("none", "")
        kernel = torch.ops.mkldnn._linear_pointwise.default
        layer.forward = partial(kernel, W=weight, B=layer.bias, attr=operation, scalars=[], algorithm=variant)
    for activation in activations.values():
        activation.forward = lambda hidden: hidden
