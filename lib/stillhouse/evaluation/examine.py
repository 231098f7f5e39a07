"""Models on held-out rows: generation, loss, and the divergence from the teacher. One is loaded at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stillhouse.background import prefetch
from stillhouse.data.dataset import Dataset
from stillhouse.data.index import Block
from stillhouse.data.sample import Sample
from stillhouse.data.spool import Spool
from stillhouse.errors import StillhouseError
from stillhouse.evaluation.enacting import enact
from stillhouse.evaluation.results import Acted, Result, Results
from stillhouse.models.generation import generate
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence
from stillhouse.models.writing import Completion
from stillhouse.ranks.environment import is_one_of_several
from stillhouse.recipe.evaluate import Evaluate
from stillhouse.telemetry import progress

_Scores = tuple[int, int, float, float | None, float | None]


@dataclass(frozen=True)
class Candidate:
    role: str
    load: Callable[[], Model]
    view: Callable[[Sample], Sample]
    results: Results
    follows_teacher: bool = True
    """Whether its divergence from the teacher is measured."""


class _TeacherOutputs:
    """The teacher's head, and its hidden states on disk: enough for exact divergences once it is unloaded."""

    def __init__(self, model: Model) -> None:
        self._head, self._vocabulary = model.head, model.renderer.vocabulary_size
        self._spool = Spool[Tensor]()
        self._first_of_block: dict[str, int] = {}

    def add(self, block: Block, states: Iterable[Tensor]) -> None:
        indices = [self._spool.append(hidden.to("cpu", copy=True)) for hidden in states]
        self._first_of_block[block.digest] = indices[0]

    def states(self, block: Block) -> Iterator[Tensor]:
        first = self._first_of_block[block.digest]
        return (self._spool[first + row] for row in range(block.usable))

    def divergence(self, teacher_hidden: Tensor, student_logits: Tensor) -> Tensor:
        teacher_logits = self._head(teacher_hidden.to(student_logits.device)).float()
        log_p, log_q = (logits[:, : self._vocabulary].log_softmax(-1) for logits in (teacher_logits, student_logits))
        return (log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0)


@torch.no_grad()
def examine(
    teacher: Candidate | None, students: list[Candidate], data: Dataset, blocks: set[str], settings: Evaluate
) -> None:
    """Store every result that these blocks still lack."""
    outputs = None
    if teacher:
        finished = blocks.intersection(*(c.results.done for c in (teacher, *students) if c.follows_teacher))
        outputs = _examine_one(teacher, data, blocks - finished, settings, None, is_teacher=True)
    for student in students:
        reference = outputs if student.follows_teacher else None
        _examine_one(student, data, blocks - student.results.done, settings, reference, is_teacher=False)


def results_of(model: Model, samples: list[Sample], settings: Evaluate) -> list[Result | Acted]:
    """For a model that is loaded already, without a teacher."""
    robots, texts = ([sample for sample in samples if bool(sample.motion) == acts] for acts in (True, False))
    acted, answered = (
        iter(enact(model, robots, settings.batch_size) if robots else ()),
        iter(_answers(model, texts, settings)),
    )
    return [next(acted) if sample.motion else next(answered) for sample in samples]


def _answers(model: Model, samples: list[Sample], settings: Evaluate) -> list[Result]:
    views = [sample.student_view() for sample in samples]
    sequences = list(map(model.renderer.render, views))
    rows = zip(samples, sequences, model.hidden_states(sequences), strict=True)
    scores = [_score(model, None, *row, None) for row in rows]
    return _results(model, _complete(model, [sequence.prompt() for sequence in sequences], settings), scores)


def _results(model: Model, completions: Iterable[Completion], scores: list[_Scores]) -> list[Result]:
    pairs = zip(completions, scores, strict=True)
    return [Result(model.renderer.decode(c.ids).strip(), c.finished, *score) for c, score in pairs]


def _examine_one(
    candidate: Candidate,
    data: Dataset,
    missing: set[str],
    settings: Evaluate,
    teacher: _TeacherOutputs | None,
    is_teacher: bool,
) -> _TeacherOutputs | None:
    if not missing:
        return None
    model = candidate.load()
    kept = _TeacherOutputs(model) if is_teacher else None
    note = f"(this rank's share of {len(data):,})" if is_one_of_several() else ""
    with progress(f"Evaluating {candidate.role}", data.rows_in(missing)) as advance:
        for group in prefetch(_grouped(data.read_once(missing), settings.batch_size)):
            for block, samples in (pair for pair in group if pair[1][0].motion):
                candidate.results.write(block, enact(model, samples, settings.batch_size))
                advance(len(samples), note)
            group, scores, prompts = [pair for pair in group if not pair[1][0].motion], {}, []
            for block, samples in group:
                views = list(map(candidate.view, samples))
                sequences = list(map(model.renderer.render, views))
                states = []
                for hidden in model.hidden_states(sequences):
                    states.append(hidden)
                    advance(0.5, note)
                if kept:
                    kept.add(block, states)
                references = teacher.states(block) if teacher else [None] * len(states)
                rows = zip(samples, sequences, states, references, strict=True)
                scores[block.digest] = [_score(model, teacher, *row) for row in rows]
                prompts += [model.renderer.render(view.with_hints_before_reply()).prompt() for view in views]
            completions = _complete(model, prompts, settings)
            for block, samples in group:
                results = _results(model, islice(completions, len(samples)), scores[block.digest])
                if candidate.results.lacks(block):
                    candidate.results.write(block, results)
                advance(len(samples) / 2, note)
    return kept


def _grouped(blocks: Iterator[tuple[Block, list[Sample]]], rows: int) -> Iterator[list[tuple[Block, list[Sample]]]]:
    """As many whole blocks as fit in a batch, and at least one."""
    group: list[tuple[Block, list[Sample]]] = []
    for block, samples in blocks:
        if group and sum(len(others) for _, others in group) + len(samples) > rows:
            yield group
            group = []
        group.append((block, samples))
    yield group


def _score(
    model: Model,
    teacher: _TeacherOutputs | None,
    sample: Sample,
    sequence: Sequence,
    hidden: Tensor,
    teacher_hidden: Tensor | None,
) -> _Scores:
    targets = model.put(torch.from_numpy(sequence.targets))
    losses, divergences = [], []
    for at in model.chunks(len(hidden)):
        logits = model.logits(hidden[at])
        losses.append(cross_entropy(logits, targets[at], reduction="sum"))
        if teacher and teacher_hidden is not None:
            divergences.append(teacher.divergence(teacher_hidden[at], logits))
    loss = float(torch.stack(losses).sum())
    if not math.isfinite(loss):
        raise StillhouseError(f"The loss on {sample.origin} is {loss}. Check the weights, or use float32.")
    counts = len(targets), int(sequence.answer.sum())
    if not divergences:
        return *counts, loss, None, None
    kl = torch.cat(divergences).cpu().numpy()
    return *counts, loss, float(kl.sum()), float(kl[sequence.answer].sum())


def _complete(model: Model, prompts: list[Sequence], settings: Evaluate) -> Iterator[Completion]:
    for start in range(0, len(prompts), settings.batch_size):
        rows = prompts[start : start + settings.batch_size]
        yield from generate(model, rows, settings.max_new_tokens, settings.min_new_tokens)
