"""The divergences of on-policy distillation at each position. docs/on-policy.md has the formulas."""

from typing import Any

import torch
from torch import Tensor

_ENTRIES_IN_A_CPUS_CACHE = 1 << 18


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float, temperature: float, clip: float) -> Tensor:
    """Of two sets of logits over the same entries, each renormalised over those. The teacher's get no gradient."""
    return _JensenShannon.apply(student, teacher, beta, temperature, clip)


class _JensenShannon(torch.autograd.Function):
    """The gradient comes with the value, so one tensor of the logits' size is kept, where autograd would keep ten."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, beta: float, temperature: float, clip: float) -> Tensor:
        values, gradient = student.new_empty(len(student)), student.new_empty(student.shape)
        step = max(2, _ENTRIES_IN_A_CPUS_CACHE // student.shape[1] if student.is_cpu else len(student))
        for rows in (slice(start, start + step) for start in range(0, len(student), step)):
            log_q, log_p = ((logits[rows] / temperature).log_softmax(-1) for logits in (student, teacher))
            q = log_q.exp()
            entries, slopes = _entries(q, log_q, log_p, beta)
            if clip:
                slopes.masked_fill_(entries > clip, 0)
                entries.clamp_(max=clip)
            values[rows] = entries.sum(-1)
            torch.addcmul(slopes, q, slopes.sum(-1, keepdim=True), value=-1, out=gradient[rows])
        ctx.save_for_backward(gradient)
        ctx.temperature = temperature
        return temperature**2 * values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * (ctx.temperature * upstream[:, None]), None, None, None, None


def _entries(q: Tensor, log_q: Tensor, log_p: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each entry of the divergence, and its derivative by its own log q."""
    if beta == 1:
        entries = q * (log_q - log_p)
        return entries, entries + q
    p = log_p.exp()
    if beta == 0:
        return p * (log_p - log_q), -p
    log_m = q.lerp(p, beta).clamp_(min=torch.finfo(q.dtype).tiny).log_()
    own = (log_q - log_m).mul_(q).mul_(1 - beta)
    return own.addcmul(p, log_p - log_m, value=beta), own


def log_prob(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def sampled_reverse_kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    """Its gradient is the policy gradient's, and its value the estimate of KL(q || p), which a reader can follow."""
    estimate = (log_q - log_p).detach()
    return estimate + estimate * (log_q - log_q.detach())
