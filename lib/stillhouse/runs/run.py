"""A recipe with its names resolved: models, data, precision and traces. Each is opened when first needed."""

import os
from functools import cached_property

from stillhouse.data.dataset import Dataset
from stillhouse.data.files import refuse_swept_in
from stillhouse.data.index import Inspector
from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.models.cache import FeatureCache
from stillhouse.models.files import cache_folder, find_model
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.models.loading import Pretrained
from stillhouse.models.tuning import lora_targets
from stillhouse.objectives.distill.teacher import require_same_vocabulary, teacher_sequence, trace_settings
from stillhouse.recipe import Recipe
from stillhouse.recipe.schema import Distill, Precision, Source
from stillhouse.runs.folder import RunFolder
from stillhouse.runs.record import Record, inputs_digest
from stillhouse.runs.skipped import account_for_skipped
from stillhouse.store import locate
from stillhouse.traces.archive import Archive


class Run:
    def __init__(self, recipe: Recipe) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("WORLD_SIZE is above 1, but a job runs as one process. Start it without torchrun.")
        self.recipe = recipe
        self.store = locate(recipe.store)
        self.distill = recipe.objective if isinstance(recipe.objective, Distill) else None
        self._accounted: set[tuple[str, int]] = set()

    @cached_property
    def folder(self) -> RunFolder:
        name = self.recipe.name
        if "{inputs}" in name:
            name = name.replace("{inputs}", inputs_digest(self.recipe, self._digests()))
        return RunFolder(self.store, name)

    @cached_property
    def student(self) -> Pretrained:
        settings = self.recipe.model
        student = Pretrained(find_model(settings.path, settings.revision, "model.path"), settings.processor)
        if settings.lora and settings.lora.targets:
            lora_targets(student.outline(), student.family, settings)
        return student

    @cached_property
    def teacher(self) -> Pretrained:
        """The student's starting model, unless the recipe names another."""
        if not self.distill or not (settings := self.distill.teacher):
            return self.student
        files = find_model(settings.path, settings.revision, "objective.teacher.path")
        teacher = Pretrained(files, self.recipe.model.processor | settings.processor)
        require_same_vocabulary(self.student.renderer, teacher.renderer)
        return teacher

    @cached_property
    def precision(self) -> Precision:
        """`auto` keeps what the run has trained in, even on other hardware."""
        for recipe in (self.recipe, self._record and self._record.recipe):
            if recipe and recipe.model.dtype != "auto":
                return recipe.model.dtype
        return native_precision(pick_device())

    @cached_property
    def cache(self) -> FeatureCache:
        settings = self.recipe.cache
        return FeatureCache(locate(settings.path or str(cache_folder() / "features")), settings.gigabytes)

    @cached_property
    def archive(self) -> Archive:
        assert self.distill
        settings = trace_settings(self.distill, self.teacher.renderer, self.weights(self.teacher), self.precision)
        return Archive(self.store / "traces", settings)

    @cached_property
    def train_data(self) -> Dataset:
        data = self.recipe.data
        refuse_swept_in(data.train, data.eval)
        return self.scan("data.train", data.train, self.student, with_teacher=True)

    @cached_property
    def eval_data(self) -> Dataset:
        return self.scan("data.eval", self.recipe.data.eval, self.student, with_teacher=True)

    def scan(self, key: str, sources: tuple[Source, ...], model: Pretrained, with_teacher: bool) -> Dataset:
        distill, limit = self.distill if with_teacher else None, self.recipe.data.max_length
        teacher = self.teacher.renderer if distill else None

        def inspect(sample: Sample) -> None:
            sequence = model.renderer.render(sample.student_view(), limit)
            if distill and teacher:
                teacher_sequence(teacher, distill, sample, sequence)

        limits = [(r.fingerprint, r.context_length) for r in (model.renderer, teacher) if r]
        inspector = Inspector(digest(limits, limit, distill and (distill.intro, distill.transition)), inspect)
        return Dataset.scan(key, sources, distill is not None, inspector, self.store / "index/data")

    def weights(self, model: Pretrained) -> str:
        return model.files.digest(self.store / "index/models")

    def usable(self, data: Dataset) -> Dataset:
        """List the data's failed rows in the store, and fail if they are too many."""
        state = (data.key, len(data.failures))
        if state not in self._accounted:
            account_for_skipped(data, self.recipe.data.failure_budget, self.folder.skipped(data.key))
            self._accounted.add(state)
        return data

    def require_unchanged(self, data: bool = True) -> None:
        """Refuse to continue a run that trained with other settings, weights or rows."""
        if self._record:
            self._record.require_same_settings(self.recipe)
            self._record.require_same_content(self.recipe, self._digests(data))

    def write_record(self) -> None:
        if not self._record:
            Record(self._resolved(), self._digests(), self.train_data.files).write(self.folder.record)

    @cached_property
    def _record(self) -> Record | None:
        return Record.read(self.folder.record) if self.folder.has_started else None

    def _resolved(self) -> Recipe:
        settings = self.recipe.model_dump()
        settings["name"] = self.folder.name
        settings["model"] |= {"dtype": self.precision, "revision": self.student.files.revision}
        settings["train"]["lr"] = self.recipe.lr
        if self.distill and self.distill.teacher:
            settings["objective"]["teacher"]["revision"] = self.teacher.files.revision
        return Recipe.model_validate(settings)

    def _digests(self, data: bool = True) -> dict[str, str]:
        models = {model.files.key: model for model in (self.student, self.teacher)}
        digests = {key: digest(self.weights(model), model.renderer.fingerprint) for key, model in models.items()}
        return digests | ({"data.train": self.train_data.digest} if data else {})
