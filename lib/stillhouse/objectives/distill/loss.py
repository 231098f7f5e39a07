"""Divergence from a teacher's top-K trace. docs/distillation.md derives it."""

import torch
from torch import Tensor

# Stands for the logarithm of zero, whose gradient would be NaN.
_IMPOSSIBLE = -1e30


def _log_tail(log_probs: Tensor, ids: Tensor) -> Tensor:
    """The mass outside `ids`, summed directly: one minus the rest would lose it to rounding."""
    return log_probs.scatter(-1, ids, _IMPOSSIBLE).logsumexp(-1)


def divergence(logits: Tensor, ids: Tensor, log_probs: Tensor, tail: Tensor | None, temperature: float) -> Tensor:
    """KL(teacher || student) at each position, times the temperature squared.

    `log_probs` are the teacher's at `ids`, at temperature 1. `tail` is the logarithm of its remaining mass
    at `temperature`; without it the teacher is renormalised over `ids`, as published.
    """
    student = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    log_q = student.gather(-1, ids)
    log_p = (log_probs.clamp(min=_IMPOSSIBLE) / temperature).log_softmax(-1)
    if tail is not None:
        tail = tail.clamp(min=_IMPOSSIBLE)[:, None]
        log_p = torch.cat([log_p + torch.log(-torch.expm1(tail)).clamp(min=_IMPOSSIBLE), tail], dim=-1)
        log_q = torch.cat([log_q, _log_tail(student, ids)[:, None]], dim=-1)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(-1)
