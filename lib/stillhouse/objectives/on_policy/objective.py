"""A step: the student samples, the teacher scores those tokens with its hints, and the student moves towards it."""

import time
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.engine.objective import BySample, Key, Losses, Objective, Packs, Step, Term
from stillhouse.models.generation import Request, sample
from stillhouse.models.model import Model
from stillhouse.models.onednn import prepacked_for_sampling
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Sequence
from stillhouse.models.writing import Completion, Sampling
from stillhouse.objectives.on_policy.teacher import Divergence, Teacher
from stillhouse.objectives.sft import cross_entropies
from stillhouse.recipe import Recipe
from stillhouse.recipe.objectives import OnPolicy

_ATTEMPTS = 3
_CHARACTERS_SHOWN = 600


@dataclass(frozen=True)
class _Row:
    reference: Sequence
    student: Sequence
    teacher: Sequence
    """These two are prompts."""
    sample: Sample

    @property
    def has_answer(self) -> bool:
        return bool(self.sample.turns[-1].text.strip())


def teacher_prompt(renderer: Renderer, settings: OnPolicy, row: Sample) -> Sequence:
    view = row.with_hints_before_reply()
    view = view.with_empty_hints() if settings.noise else view
    return renderer.render(view.teacher_view(settings.intro, settings.transition)).prompt()


class OnPolicyObjective(Objective):
    def __init__(self, model: Model, recipe: Recipe, other_teacher: Model | None) -> None:
        assert isinstance(recipe.objective, OnPolicy)
        super().__init__(model)
        self._recipe, self._settings = recipe, recipe.objective
        self._teacher = Teacher(model, self._settings, other_teacher)

    def state(self) -> dict[str, Tensor]:
        return self._teacher.state()

    def after_step(self) -> None:
        self._teacher.follow()

    def reads(self, sample: Sample) -> list[Sequence]:
        row = self._row(sample)
        return [row.student, row.teacher]

    def prepare(self, samples: list[Sample]) -> Step:
        return Step.later(partial(self._roll_out, list(map(self._row, samples))))

    def _row(self, sample: Sample) -> _Row:
        reference = self._model.renderer.render(sample.student_view())
        hinted = teacher_prompt(self._teacher.model.renderer, self._settings, sample)
        return _Row(reference, reference.prompt(), hinted, sample)

    def _roll_out(self, rows: list[_Row], keys: list[Key]) -> Step:
        model, settings, start = self._model, self._settings, time.monotonic()
        requests = [self._request(row, key) for row, key in zip(rows, keys, strict=True)]
        with model.paused():
            completions = model.placement.apart(lambda: self._sample(requests))
        sampled = time.monotonic()
        owners = [number for number in range(len(rows)) for _ in range(settings.samples_per_prompt)]
        drawn = [(rows[owner], completion.tokens) for owner, completion in zip(owners, completions, strict=True)]
        hinted = [row.teacher.answered_by(tokens) for row, tokens in drawn]
        divergence = self._teacher.score(hinted)
        seconds = {"sampling_seconds": sampled - start, "scoring_seconds": time.monotonic() - sampled}

        sequences = [row.student.answered_by(tokens) for row, tokens in drawn]
        step = self._step(rows, sequences, owners, divergence)
        return replace(
            step,
            unlearnt=sequences + hinted,
            seconds=seconds,
            means=_means(completions),
            example=self._example(rows, completions),
        )

    def _sample(self, requests: list[Request]) -> list[Completion]:
        model, settings = self._model, self._settings
        with prepacked_for_sampling([model.decoder, model.head], model.dtype):
            return sample(model, requests, Sampling(settings.min_new_tokens, settings.sampling_temperature, _ATTEMPTS))

    def _request(self, row: _Row, key: Key) -> Request:
        """The completion must fit after the teacher's prompt too."""
        settings, longest = self._settings, self._recipe.data.max_length
        room = [settings.max_new_tokens, self._teacher.model.renderer.context_length - len(row.teacher)]
        room += [longest - len(row.student)] if longest else []
        seeds = (digest(self._recipe.train.seed, key, copy)[:15] for copy in range(settings.samples_per_prompt))
        return Request(row.student, min(room), tuple(int(seed, 16) for seed in seeds))

    def _step(self, rows: list[_Row], drawn: list[Sequence], owners: list[int], divergence: Divergence) -> Step:
        model, settings = self._model, self._settings
        answered = [number for number, row in enumerate(rows) if row.has_answer and settings.ce_weight]
        references = [rows[number].reference for number in answered]
        of_drawn, of_references = (
            BySample(model, drawn, owners, len(rows)),
            BySample(model, references, answered, len(rows)),
        )
        terms = {"kd": Term(of_drawn.counts, settings.kd_weight)}
        terms |= {"ce": Term(of_references.counts, settings.ce_weight)} if settings.ce_weight else {}

        def losses() -> Losses:
            for logits, tokens, at in model.scored_logits(model.packs(drawn)):
                yield {"kd": of_drawn(divergence(logits[:, : model.renderer.vocabulary_size], tokens, at), at)}
            yield from cross_entropies(model, Packs(model, references), of_references)

        return Step(terms, drawn + references, losses)

    def _example(self, rows: list[_Row], completions: list[Completion]) -> dict[str, str] | None:
        if not rows:
            return None
        texts = {"question": rows[0].sample.student_view().turns[-2].text}
        texts["completion"] = self._model.renderer.decode(completions[0].ids).strip()
        return {key: text[:_CHARACTERS_SHOWN] for key, text in texts.items()}


def _means(completions: list[Completion]) -> dict[str, tuple[float, int]]:
    tokens = sum(len(completion.tokens) for completion in completions)
    return {
        "completion_tokens": (tokens, len(completions)),
        "entropy": (sum(completion.entropy for completion in completions), tokens),
        "cut_off_rate": (sum(not completion.finished for completion in completions), len(completions)),
    }
