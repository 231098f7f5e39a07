"""RMS normalisation in fewer passes than transformers' modules take, and without their float32 copies."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

_PLAIN = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen2VLRMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3RMSNorm"}
_PLAIN |= {"Qwen3VLTextRMSNorm", "Qwen2_5OmniRMSNorm"}


def fuse_norms(module: nn.Module) -> None:
    for norm in module.modules():
        if type(norm).__name__ in _PLAIN:
            norm.forward = partial(_normalised, norm)


def _normalised(norm: Any, hidden: Tensor) -> Tensor:
    weight = norm.weight
    if hidden.dtype != weight.dtype:
        return type(norm).forward(norm, hidden)
    if hidden.is_cpu and hidden.requires_grad:  # Torch has a fused kernel only for CUDA.
        return _RmsNorm.apply(hidden, weight, norm.variance_epsilon)
    return rms_norm(hidden, weight.shape, weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    """The gradient is that of a layer norm whose mean is zero, plus what that takes off for the mean."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = hidden.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return wide.mul_(scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        of_hidden, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, wanted
        )
        for_mean = (gradient * weight).mean(-1, keepdim=True) * scale
        return of_hidden.add_(for_mean.to(hidden.dtype)), of_weight, None
