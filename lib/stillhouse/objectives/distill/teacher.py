"""The teacher's side: what it is shown, and the traces that it leaves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from stillhouse.data.index import Failure
from stillhouse.data.sample import Sample
from stillhouse.errors import InputError, RowError
from stillhouse.models.model import Model
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Sequence
from stillhouse.recipe.objectives import Distill, Taught
from stillhouse.traces.shard import Trace


def temperatures(settings: Distill) -> list[float]:
    """Those for which a trace holds the tail. Runs at 1 and at 2 share their traces."""
    return sorted({1.0, 2.0, settings.temperature})


def trace_settings(settings: Distill, teacher: Renderer, weights: str, precision: str) -> dict[str, Any]:
    return {
        "weights": weights,
        "rendering": teacher.fingerprint,
        "wording": [settings.intro, settings.transition],
        "top_k": settings.top_k,
        "temperatures": temperatures(settings),
        "precision": precision,
    }


def require_same_vocabulary(student: Renderer, teacher: Renderer) -> None:
    """Token for token. The heads' sizes say nothing: they may be padded, or equal by chance."""
    if different := student.vocabulary.items() ^ teacher.vocabulary.items():
        token, _ = min(different)
        raise InputError(
            f"objective.teacher: its vocabulary is not the student's. {token!r} is token "
            f"{teacher.vocabulary.get(token)} for the teacher and {student.vocabulary.get(token)} for the "
            "student. Choose a teacher with the same tokenizer."
        )


def teacher_sequence(teacher: Renderer, settings: Taught, sample: Sample, student: Sequence) -> Sequence:
    """The sample with its hints, which must leave the student's targets as they are."""
    if student.heard and not teacher.family.ears and not sample.has_hints:
        raise RowError(
            "The teacher cannot hear the row's audio. Give it a transcript as teacher_text, "
            "or set objective.teacher to a model that hears."
        )
    try:
        sequence = teacher.render(sample.teacher_view(settings.intro, settings.transition))
    except RowError as error:
        raise RowError(f"For the teacher: {error}") from error
    if not np.array_equal(sequence.targets, student.targets):
        raise RowError("The teacher's chat template gives other target tokens than the student's.")
    return sequence


@dataclass(frozen=True)
class Collector:
    model: Model
    settings: Distill

    def collect(self, samples: list[Sample], first: int = 0) -> Iterator[Trace | Failure]:
        """One result for each sample from `first` on, in order. Each is what starting at 0 would give."""
        done = first
        try:
            for result in self._collect(samples, first):
                yield result
                done += 1
            return
        except torch.OutOfMemoryError:
            pass  # Going on outside the handler frees the tensors that the traceback holds.
        if len(samples) == 1:
            yield _failure(samples[0], "The teacher ran out of memory. Shorten the row, or use a larger device.")
        else:
            for sample in samples[done:]:
                yield from self.collect([sample])

    @torch.no_grad()
    def _collect(self, samples: list[Sample], first: int) -> Iterator[Trace | Failure]:
        renderer = self.model.renderer
        views = []
        for sample in samples:
            plain = renderer.render(sample.student_view())
            views.append([teacher_sequence(renderer, self.settings, sample, plain), plain][: 1 + sample.has_hints])
        states = self.model.hidden_states(
            [sequence for pair in views for sequence in pair], sum(map(len, views[:first]))
        )
        for sample, pair in zip(samples[first:], views[first:], strict=True):
            hidden = [next(states) for _ in pair]
            chunks = [self._summarise(*(each[at] for each in hidden)) for at in self.model.chunks(len(hidden[0]))]
            ids, log_probs, tails, weights = (torch.cat(parts).cpu() for parts in zip(*chunks, strict=True))
            if log_probs.isnan().any() or not weights.isfinite().all():
                yield _failure(sample, "The teacher's output is not finite. Set model.dtype to float32.")
                continue
            halves = (tensor.half().numpy() for tensor in (log_probs, tails, weights))
            targets = pair[0].targets.astype(np.int32)
            yield Trace(sample.origin.position, sample.digest(), targets, ids.int().numpy(), *halves)

    def _summarise(self, hinted: Tensor, plain: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Passes over the vocabulary are most of the cost here, so they are few and in place."""
        log_p = self.model.log_probs(hinted)
        top, ids = log_p.topk(min(self.settings.top_k, log_p.shape[-1]))
        if plain is None:
            weights, scratch = torch.ones_like(top[:, 0]), torch.empty_like(log_p)
        else:
            scratch = self.model.log_probs(plain)
            weights = -scratch.sub_(log_p).mul_(log_p.exp()).sum(-1).clamp(max=0)
        # Relative to the last of the top K, the other tokens' probabilities cannot overflow.
        rest, tails = log_p.scatter_(1, ids, -torch.inf).sub_(top[:, -1:]), []
        for t in temperatures(self.settings):
            outside = torch.div(rest, t, out=scratch).exp_().sum(-1).log() + top[:, -1] / t
            tails.append(logsigmoid(outside - (top / t).logsumexp(-1)))
        return ids, top, torch.stack(tails, dim=-1), weights


def _failure(sample: Sample, reason: str) -> Failure:
    return Failure(sample.origin.position, sample.origin.row, sample.id, reason)
