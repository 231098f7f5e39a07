"""Whose weights score the student's completions, and what is kept of those scores until the student's pass."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stillhouse.models.model import Model
from stillhouse.models.placement import local
from stillhouse.models.sequence import Sequence
from stillhouse.objectives.on_policy.loss import jensen_shannon, log_prob, sampled_reverse_kl
from stillhouse.recipe.objectives import OnPolicy

Divergence = Callable[[Tensor, Tensor, slice], Tensor]
"""Takes the student's logits and the drawn tokens at a run of the step's scored positions."""


class Teacher:
    """Unless it is another model, it is the student with other values in its trainable weights."""

    def __init__(self, student: Model, settings: OnPolicy, other: Model | None) -> None:
        self._student, self._settings, self.model = student, settings, other or student
        has_copy = settings.teacher in ("ema", "fixed")
        self._own = {name: weight.detach().clone() for name, weight in student.trainable.items() if has_copy}

    def state(self) -> dict[str, Tensor]:
        """A fixed teacher needs none: it is copied before a checkpoint is restored."""
        return {f"ema/{name}": weight for name, weight in self._own.items() if self._settings.teacher == "ema"}

    def follow(self) -> None:
        if self._settings.teacher == "ema":
            own, students = zip(*self._pairs(), strict=True)
            torch._foreach_lerp_(own, students, 1 - self._settings.ema_decay)

    def score(self, sequences: list[Sequence]) -> Divergence:
        if self.model is not self._student:
            return self._student.placement.apart(lambda: self._score(sequences), gathered=False)
        with self._in_students_place(), self.model.paused():
            return self.model.placement.apart(lambda: self._score(sequences))

    @torch.no_grad()
    def _score(self, sequences: list[Sequence]) -> Divergence:
        model, settings, vocabulary = self.model, self._settings, self.model.renderer.vocabulary_size
        shape = settings.beta, settings.temperature, settings.clip
        if settings.loss == "jsd" and not 0 < settings.top_k < vocabulary:
            # Hidden states are far smaller than the logits, which are made again a chunk at a time.
            hidden = _joined(list(model.hidden_states(sequences)))
            head = copy.deepcopy(model.head) if any(w.requires_grad for w in model.head.parameters()) else model.head

            def whole(logits: Tensor, _: Tensor, at: slice) -> Tensor:
                with torch.no_grad(), model.arithmetic():
                    theirs = head(hidden[at]).float()
                return jensen_shannon(logits, theirs[:, :vocabulary], *shape)

            return whole

        chunks = ((logits[:, :vocabulary], tokens) for logits, tokens, _ in model.scored_logits(model.packs(sequences)))
        if settings.loss == "reverse_kl":
            log_p = _joined([log_prob(logits, tokens, settings.temperature) for logits, tokens in chunks])
            return lambda logits, tokens, at: sampled_reverse_kl(
                log_prob(logits, tokens, settings.temperature), log_p[at]
            )
        tops = [logits.topk(settings.top_k, sorted=False) for logits, _ in chunks]
        values, ids = _joined([top.values for top in tops]), _joined([top.indices for top in tops])
        return lambda logits, _, at: jensen_shannon(logits.gather(1, ids[at]), values[at], *shape)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(local(own), local(self._student.trainable[name])) for name, own in self._own.items()]

    @contextmanager
    def _in_students_place(self) -> Iterator[None]:
        """Values change places, not tensors, because the optimiser and the sharding hold on to those."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for own, students in self._pairs():
            held = own.clone()
            own.copy_(students)
            students.copy_(held)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors else torch.empty(0)
