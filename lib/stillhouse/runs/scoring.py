"""The ways to score models on held-out rows. Each stores what it finds block by block, and then grades that."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from stillhouse.data.dataset import Dataset
from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.evaluation import answers, retrieval
from stillhouse.evaluation.examine import Candidate, examine
from stillhouse.evaluation.metrics import Graded
from stillhouse.evaluation.results import Results
from stillhouse.models.embedding import Embedding, own_embedding
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.models.loading import Pretrained
from stillhouse.runs.run import Run
from stillhouse.runs.sharing import own_blocks, pending_blocks
from stillhouse.runs.vectors import store_vectors
from stillhouse.store import StorePath
from stillhouse.traces.vectors import Vectors


@dataclass(frozen=True)
class Answering:
    run: Run
    models: dict[str, Pretrained]
    """By role."""
    data: Dataset

    def place(self, role: str) -> StorePath:
        run, models, settings = self.run, self.models, self.run.recipe.evaluate
        roles = [each for each in ((role,) if role == "promoted" else (role, "teacher")) if each in models]
        wording = (run.taught.intro, run.taught.transition) if run.taught and "teacher" in roles else None
        involved = [(run.weights(models[each]), models[each].renderer.fingerprint) for each in roles]
        lengths = settings.max_new_tokens, settings.min_new_tokens
        return run.folder.results / digest(role, involved, wording, run.precision, *lengths)

    def score(self) -> None:
        """Returns when all ranks have done their share."""
        team, data, students = self.run.team, self.data, {role: self._candidate(role) for role in self.models}
        done = set.intersection(*(candidate.results.done for candidate in students.values()))
        blocks = own_blocks(team, data, pending_blocks(team, data, lambda _: done))
        with out_of_memory_advice("Lower evaluate.batch_size or train.micro_batch_tokens."):
            examine(students.pop("teacher", None), list(students.values()), data, blocks, self.run.recipe.evaluate)
        team.meet()

    def graded(self) -> Iterator[Graded]:
        stored = {role: Results(self.place(role)) for role in self.models}
        return answers.graded_rows(stored, self.data, self.run.recipe.evaluate)

    def _candidate(self, role: str) -> Candidate:
        view, load, taught = Sample.student_view, partial(self.run.load, self.models[role]), self.run.taught
        if taught and role == "teacher":
            view = partial(Sample.teacher_view, intro=taught.intro, transition=taught.transition)
        return Candidate(role, load, view, Results(self.place(role)), follows_teacher=role != "promoted")


@dataclass(frozen=True)
class Retrieving:
    run: Run
    models: dict[str, Pretrained]
    data: Dataset

    def place(self, role: str) -> StorePath:
        return self._vectors(role).place

    def score(self) -> None:
        for role, model in self.models.items():
            load, vectors = partial(self.run.load, model), self._vectors(role)
            store_vectors(self.run.team, f"Evaluating {role}", load, self._settings(role), self.data, vectors)

    def graded(self) -> Iterator[Graded]:
        return retrieval.graded_rows({role: self._vectors(role) for role in self.models}, self.data)

    def _vectors(self, role: str) -> Vectors:
        return self.run.vectors(self.models[role], self._settings(role), self.run.folder.results)

    def _settings(self, role: str) -> Embedding:
        """A model that was trained to embed keeps its own pooling and prompts."""
        return own_embedding(self.models[role].files, self.run.embedding)
