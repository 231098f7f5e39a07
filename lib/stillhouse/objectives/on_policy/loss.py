"""The divergences of on-policy distillation at each position. docs/on-policy.md has the formulas."""

import math

import torch
from torch import Tensor


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float, temperature: float, clip: float) -> Tensor:
    """Of two sets of logits over the same entries, each renormalised over those."""
    log_q, log_p = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    if beta == 0:
        entries = log_p.exp() * (log_p - log_q)
    elif beta == 1:
        entries = log_q.exp() * (log_q - log_p)
    else:
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        entries = beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)
    return temperature**2 * (entries.clamp(max=clip) if clip else entries).sum(-1)


def log_prob(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def sampled_reverse_kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    """Its gradient is the policy gradient's, and its value the estimate of KL(q || p), which a reader can follow."""
    estimate = (log_q - log_p).detach()
    return estimate + estimate * (log_q - log_q.detach())
