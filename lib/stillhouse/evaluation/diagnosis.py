"""How far hints move a teacher, token by token, and how far noise in their place does."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stillhouse.data.sample import Sample
from stillhouse.models.generation import Request, sample
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence
from stillhouse.models.writing import Sampling
from stillhouse.recipe.objectives import Taught

ENOUGH = 0.05
"""Nats for each token of the answer. Visual-OPSD goes on above this."""


@dataclass(frozen=True)
class Shift:
    """For each target token of one row."""

    sample: Sample
    words: list[str]
    answer: NDArray[np.bool_]
    kl: NDArray[np.float32]
    """KL(with hints || without)."""
    beyond_noise: NDArray[np.float32]
    """KL(with hints || with the same wording around noise, and no privileged text)."""


@torch.no_grad()
def shifts(teacher: Model, rows: list[Sample], wording: Taught, max_new_tokens: int) -> Iterator[Shift]:
    """On each row's answer, or on one that the teacher draws without its hints if the row has none."""
    renderer, views = teacher.renderer, list[list[Sequence]]()
    for row in rows:
        asked = row if row.turns[-1].text.strip() else row.with_hints_before_reply()
        hinted = (each.teacher_view(wording.intro, wording.transition) for each in (asked, asked.with_empty_hints()))
        views.append(list(map(renderer.render, (row.student_view(), *hinted))))
    unanswered = [number for number, row in enumerate(rows) if not row.turns[-1].text.strip()]
    requests = []
    for number in unanswered:
        room = renderer.context_length - max(len(view.prompt()) for view in views[number])
        requests.append(
            Request(views[number][0].prompt(), min(max_new_tokens, room), (int(rows[number].digest()[:15], 16),))
        )
    for number, completion in zip(unanswered, sample(teacher, requests, Sampling(1, 1.0)), strict=True):
        views[number] = [view.prompt().answered_by(completion.tokens) for view in views[number]]

    states = teacher.hidden_states([view for three in views for view in three])
    for row, (plain, *_) in zip(rows, views, strict=True):
        hidden, chunks = [next(states) for _ in range(3)], []
        for at in teacher.chunks(len(plain.scored)):
            without, log_p, noisy = (teacher.log_probs(each[at]) for each in hidden)
            chunks.append(torch.stack([(log_p.exp() * (log_p - log_q)).sum(-1) for log_q in (without, noisy)]))
        words = [renderer.decode([token], special_tokens=True) for token in plain.targets]
        yield Shift(row, words, plain.answer, *torch.cat(chunks, dim=1).clamp(min=0).cpu().numpy())


def summarise(found: list[Shift]) -> dict[str, Any]:
    by_source = defaultdict(list)
    for shift in found:
        by_source[shift.sample.origin.source].append(shift)
    return {"metrics": _figures(found), "sources": {name: _figures(own) for name, own in by_source.items()}}


def verdict(figures: dict[str, float]) -> tuple[bool, str]:
    moved, by_content = figures["answer_mean"], figures["answer_beyond_noise"]
    if moved <= ENOUGH:
        return (
            False,
            f"The hints hardly move the teacher: {moved:.3f} nats a token on the answer. Try other wording or hints.",
        )
    if by_content <= ENOUGH:
        return (
            False,
            f"The teacher moves by {moved:.3f} nats a token on the answer, but as far with noise for hints.",
        )
    return (
        True,
        f"The hints move the teacher by {moved:.3f} nats a token on the answer, and {by_content:.3f} away from noise.",
    )


def _figures(found: list[Shift]) -> dict[str, float]:
    kl, beyond, answer = (
        np.concatenate([getattr(s, name) for s in found]) for name in ("kl", "beyond_noise", "answer")
    )
    answer = answer if answer.any() else ~answer
    figures = {"mean": kl.mean(), "median": np.median(kl), "deviation": kl.std(), "maximum": kl.max()}
    figures |= {"answer_mean": kl[answer].mean(), "answer_beyond_noise": beyond[answer].mean()}
    return {"rows": len(found)} | {name: float(value) for name, value in figures.items()}
