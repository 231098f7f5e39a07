"""A recipe with its names resolved: models, data, precision and traces. Each is opened when first needed."""

import uuid
from contextlib import nullcontext
from functools import cached_property

from stillhouse.data.dataset import Dataset
from stillhouse.data.files import refuse_swept_in
from stillhouse.data.sample import Sample
from stillhouse.data.split import split_off
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.models.cache import FeatureCache
from stillhouse.models.embedding import Embedding, own_embedding
from stillhouse.models.files import cache_folder, find_model
from stillhouse.models.hardware import native_precision, pick_device
from stillhouse.models.loading import Pretrained
from stillhouse.models.model import Model
from stillhouse.models.policy.expert import Design
from stillhouse.models.sequence import Sequence
from stillhouse.models.tuning import lora_targets
from stillhouse.objectives.distill.teacher import require_same_vocabulary, teacher_sequence, trace_settings
from stillhouse.ranks.team import Team
from stillhouse.recipe import Recipe
from stillhouse.recipe.action import Action
from stillhouse.recipe.data import Source
from stillhouse.recipe.model import Precision
from stillhouse.recipe.objectives import Contrastive, Distill, Taught
from stillhouse.runs.folder import RunFolder
from stillhouse.runs.history import History
from stillhouse.runs.pairs import require_wrong_targets
from stillhouse.runs.record import inputs_digest, portable_settings
from stillhouse.runs.robots import Robots
from stillhouse.runs.scanning import scan
from stillhouse.runs.skipped import account_for_skipped
from stillhouse.store import StorePath, locate
from stillhouse.telemetry import warn
from stillhouse.traces.archive import Archive
from stillhouse.traces.negatives import Negatives
from stillhouse.traces.vectors import Vectors


class Run:
    """With several ranks, each has one, and they all use it in the same order."""

    def __init__(self, recipe: Recipe, team: Team | None = None) -> None:
        self.recipe, self.team = recipe, team or Team()
        self.store = locate(recipe.store)
        self.distill = recipe.objective if isinstance(recipe.objective, Distill) else None
        self.contrastive = recipe.objective if isinstance(recipe.objective, Contrastive) else None
        self.action = recipe.objective if isinstance(recipe.objective, Action) else None
        self.taught = recipe.objective if isinstance(recipe.objective, Taught) else None
        self._accounted: set[tuple[str, int]] = set()
        self._weights: dict[Pretrained, str] = {}
        self.history = History(self)
        if self.team.size > self.team.local_size:
            self._require_one_store()

    @cached_property
    def folder(self) -> RunFolder:
        name = self.recipe.name
        if "{inputs}" in name:
            name = name.replace("{inputs}", inputs_digest(self.recipe, self.history.digests()))
        return RunFolder(self.store, name)

    @cached_property
    def origin(self) -> Pretrained:
        """The model that `model.path` names."""
        settings = self.recipe.model
        files = find_model(settings.path, settings.revision, "model.path")
        student = Pretrained(files, settings.processor, settings.audio)
        if settings.lora and settings.lora.targets:
            lora_targets(student.outline(), student.family, settings)
        return student

    @cached_property
    def student(self) -> Pretrained:
        """The model that training starts from. It renders rows as `origin` does."""
        return self.as_policy(self.robots.design()) if self.action else self._starting

    @cached_property
    def robots(self) -> Robots:
        assert self.action
        return Robots(self.store, self.train_data, self.action, self._starting.design)

    def as_policy(self, design: Design) -> Pretrained:
        settings = self.recipe.model
        if self.history.start:
            return Pretrained(self._starting.files, {}, design=design)
        return Pretrained(self.origin.files, settings.processor, settings.audio, design=design)

    @cached_property
    def _starting(self) -> Pretrained:
        if not self.history.start:
            return self.origin
        return Pretrained(find_model(str(self.store / self.history.start), None, "model.start_from"), {})

    @cached_property
    def teacher(self) -> Pretrained:
        """Never a promoted model, so that traces outlive promotions. It has no new ears: they give only noise."""
        if not self.taught or not (settings := self.taught.other_model):
            is_deaf = self.taught and self.recipe.model.audio
            return Pretrained(self.origin.files, self.recipe.model.processor, teaches=True) if is_deaf else self.origin
        files = find_model(settings.path, settings.revision, "objective.teacher.path")
        teacher = Pretrained(files, self.recipe.model.processor | settings.processor, teaches=True)
        require_same_vocabulary(self.origin.renderer, teacher.renderer)
        return teacher

    @cached_property
    def precision(self) -> Precision:
        """`auto` keeps what the run has trained in, even on other hardware."""
        for recipe in (self.recipe, self.history.record and self.history.record.recipe):
            if recipe and recipe.model.dtype != "auto":
                return recipe.model.dtype
        return self.team.decide(lambda: native_precision(pick_device()))

    @cached_property
    def cache(self) -> FeatureCache:
        settings = self.recipe.cache
        place = locate(settings.path or str(cache_folder() / "features"))
        return FeatureCache(place, settings.gigabytes, self.team.size if settings.path else self.team.local_size)

    @cached_property
    def archive(self) -> Archive:
        assert self.distill
        settings = trace_settings(self.distill, self.teacher.renderer, self.weights(self.teacher), self.precision)
        return Archive(self.store / "traces", settings)

    @cached_property
    def negatives(self) -> Negatives:
        """They depend on all of a source's rows, so new data is mined anew. Its old rows' vectors are reused."""
        assert self.contrastive
        assert self.contrastive.mine
        vectors, sources = self.vectors(self.student, self.embedding), self.train_data.by_source()
        name = digest(vectors.place.name, self.contrastive.mine.model_dump(), [source.digest for source in sources])
        return Negatives(self.store / f"traces/{name}")

    @cached_property
    def embedding(self) -> Embedding:
        """What the run trains with."""
        return self.embedding_from(self.student)

    def embedding_from(self, model: Pretrained) -> Embedding:
        assert self.contrastive
        return own_embedding(model.files, Embedding()).changed_by(self.contrastive)

    def vectors(self, model: Pretrained, settings: Embedding, root: StorePath | None = None) -> Vectors:
        name = digest(self.weights(model), model.renderer.fingerprint, settings.model_dump(), self.precision)
        return Vectors((root or self.store / "traces") / name)

    def load(self, model: Pretrained) -> Model:
        """For scoring, generating and embedding."""
        return model.load(self.precision, self.cache, self.recipe.train.micro_batch_tokens)

    @property
    def train_data(self) -> Dataset:
        return self._split[0]

    @cached_property
    def eval_data(self) -> Dataset:
        if self.recipe.data.eval_share:
            return self._split[1]
        return self.scan("data.eval", self.recipe.data.eval_sources, self.origin, with_teacher=True)

    @cached_property
    def _split(self) -> tuple[Dataset, Dataset]:
        """The rows of data.train to train on, and those that are held out."""
        data = self.recipe.data
        refuse_swept_in(data.train, data.eval_sources)
        return split_off(self.scan("data.train", data.train, self.origin, with_teacher=True), data.eval_share)

    def scan(self, key: str, sources: tuple[Source, ...], model: Pretrained, with_teacher: bool) -> Dataset:
        data = scan(self, key, sources, model, self.taught if with_teacher else None)
        self._require_agreement(f"rows in {key}", data.digest)
        return data

    def as_teacher_sees(self, sample: Sample, students: Sequence) -> Sequence:
        assert self.taught
        view = sample if self.distill else sample.with_hints_before_reply()
        return teacher_sequence(self.teacher.renderer, self.taught, view, students)

    def weights(self, model: Pretrained) -> str:
        if model not in self._weights:
            with self.team.leader_first():
                own, *borrowed = (files.digest(self.store / "index/models") for files in model.all_files)
            self._weights[model] = digest(own, borrowed) if borrowed else own
            self._require_agreement(f"weights for {model.files.key}", self._weights[model])
        return self._weights[model]

    def usable(self, data: Dataset, alone: bool = False) -> Dataset:
        """List the data's failed rows in the store, and fail if they are too many. `alone`: on this rank only."""
        state = (data.key, len(data.failures))
        if state not in self._accounted:
            listing, budget = self.folder.skipped(data.key), self.recipe.data.failure_budget
            with nullcontext() if alone else self.team.leader_first():
                account_for_skipped(data, budget, listing, writes=alone or self.team.leads)
            self._accounted.add(state)
            if self.action:
                self.robots.require_usable(data, self.folder.model)
            if self.contrastive:  # A step mixes the sources, but each is evaluated alone.
                for rows in [data] if data.key == "data.train" else data.by_source():
                    require_wrong_targets(rows)
        return data

    def require_something_to_learn(self) -> None:
        if self.contrastive and self.recipe.train.batch_size == 1 and not self.contrastive.mine:
            warn("With train.batch_size 1, a row without negatives of its own teaches nothing.")
        if "language" not in self.recipe.model.freeze or self.action:
            return
        self.origin.prepare(network := self.origin.outline(), self.recipe)
        media = {self.origin.family.medium_of(name) for name, w in network.named_parameters() if w.requires_grad}
        facts = self.train_data.facts()
        present = {"pictures": facts["pictured"].to_numpy().any(), "audio": facts["track"].to_numpy().any()}
        if not any(present.get(medium) if medium else True for medium in media):
            what = " or ".join(sorted("a picture" if medium == "pictures" else "audio" for medium in media))
            raise InputError(f"model.freeze holds language and no row has {what}, so nothing would be learnt.")

    @property
    def is_trained(self) -> bool:
        folder = self.folder
        return self.team.decide(lambda: folder.is_trained)

    def _require_agreement(self, what: str, value: str) -> None:
        values = self.team.gather(value)
        if different := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise InputError(f"Ranks 0 and {different[0]} have different {what}. Give every node the same inputs.")

    def _require_one_store(self) -> None:
        self._require_agreement("recipes", digest(portable_settings(self.recipe)))
        probe = self.store / f"index/probe-{self.team.decide(lambda: uuid.uuid4().hex)}"
        self.team.decide(lambda: probe.write(b""))
        is_shared = all(self.team.gather(probe.exists()))
        self.team.decide(probe.delete)
        if not is_shared:
            raise InputError(f"The nodes do not all see {self.store}. Use an s3:// store, or a shared folder.")
