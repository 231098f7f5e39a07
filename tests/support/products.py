"""Without bfloat16 instructions, torch's products in that type take ten times as long as in float32."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stillhouse.models.hardware import native_precision

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}


class _Widened(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in _PRODUCTS and all(tensor.dtype == torch.bfloat16 for tensor in args):
            return operator(*(tensor.float() for tensor in args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})


def quick_bfloat16():
    """Products are summed in float32 and rounded once, as the instructions do. A CPU that has them uses them."""
    return nullcontext() if native_precision(torch.device("cpu")) == "bfloat16" else _Widened()
