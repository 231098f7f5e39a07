"""Muon. torch's always orthogonalises in bfloat16, which makes a float32 run depend on how it is spread."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from stillhouse.models.placement import local

_MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        """`dtype` is that of the run's arithmetic, whose rounding the gradients carry already."""
        super().__init__(groups, {})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for options in self.param_groups:
            for weight in (weight for weight in options["params"] if weight.grad is not None):
                momentum = self.state[weight]["momentum_buffer"].lerp_(weight.grad, 1 - _MOMENTUM)
                update = weight.grad.lerp(momentum, _MOMENTUM)
                if isinstance(update, DTensor):
                    whole = _orthogonalised(update.full_tensor(), self._dtype)
                    update = distribute_tensor(whole, update.device_mesh, update.placements, src_data_rank=None)
                else:
                    update = _orthogonalised(update, self._dtype)
                rows, columns = weight.shape
                local(weight).sub_(local(update), alpha=options["lr"] * math.sqrt(max(1, rows / columns)))


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps, on the side that makes the products smaller."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = ((matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide.T if is_tall else wide
