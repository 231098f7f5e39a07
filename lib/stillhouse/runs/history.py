"""What a run began with, to which every later attempt must keep."""

from functools import cached_property
from typing import TYPE_CHECKING

from stillhouse.data.hub import pinned_revision
from stillhouse.digests import digest
from stillhouse.errors import InterruptionError
from stillhouse.evaluation.promotion import Promotions, require_not_promoted
from stillhouse.recipe import Recipe
from stillhouse.runs.folder import RunFolder
from stillhouse.runs.record import Record
from stillhouse.telemetry import log, warn

if TYPE_CHECKING:
    from stillhouse.runs.run import Run


class History:
    def __init__(self, run: "Run") -> None:
        self._run, self._is_bound = run, False

    def require_unchanged(self, data: bool = True) -> None:
        """Refuse to continue a run that trained with other settings, weights or rows, or to replace a promoted one."""
        if self.record:
            self.record.require_same_settings(self._run.recipe)
            self.record.require_same_content(self._run.recipe, self.digests(data))
        else:
            name = self._run.folder.name
            self._run.team.decide(lambda: require_not_promoted(self._run.store, name))

    def pinned(self) -> Recipe:
        """With the name and the hub's revisions that hold now."""
        run, settings = self._run, self._run.recipe.model_dump()
        settings["name"], settings["model"]["revision"] = run.folder.name, run.origin.files.revision
        for encoder in run.origin.all_files[1:]:
            settings["model"]["audio"]["revision"] = encoder.revision
        if run.taught and run.taught.other_model:
            settings["objective"]["teacher"]["revision"] = run.teacher.files.revision
        for key, number, source in run.recipe.data.sources:
            settings["data"][key][number]["revision"] = pinned_revision(source)
        return Recipe.model_validate(settings)

    def write_record(self) -> Record:
        record = self.record or Record(self._resolved(), self.digests(), self._run.train_data.files, self.start)
        if self._run.team.leads and not self._run.folder.has_started:
            self._run.folder.record.write(record.encode())
        return record

    def bind(self, record: Record) -> None:
        """Before the first commit. Of two launches with different settings, only one gets past this."""
        if not self._is_bound:
            binding = self._run.folder.binding
            if not binding.create(record.encode()) and (bound := Record.read(binding)):
                bound.require_same_settings(record.recipe)
                bound.require_same_content(record.recipe, record.digests)
                if bound.start != record.start:
                    raise InterruptionError("Another launch started this run from another promoted model. Run again.")
                record = bound
            self._run.folder.record.write(record.encode())
            self._is_bound = True

    @cached_property
    def record(self) -> Record | None:
        folder = self._run.folder
        return folder.read_record() if self._run.team.decide(lambda: folder.has_started) else None

    @cached_property
    def start(self) -> str | None:
        """Fixed by the first checkpoint. It is no part of `{inputs}`, or each promotion would start a new run."""
        if self.record or not (name := self._run.recipe.model.start_from):
            return self.record.start if self.record else None
        if not (current := self._run.team.decide(lambda: Promotions(self._run.store, name).current)):
            log(f"Nothing is promoted to {name} yet, so training starts from model.path.")
            return None
        theirs = RunFolder(self._run.store, current["run"]).read_record()
        if not theirs or theirs.digests["model.path"] != self.digests(data=False)["model.path"]:
            warn(f"The promoted {current['run']} comes from another model.path, so training starts from this one.")
            return None
        log(f"Starting from the promoted {current['run']}.")
        return current["model"]

    def _resolved(self) -> Recipe:
        settings = self.pinned().model_dump()
        settings["model"]["dtype"], settings["train"]["lr"] = self._run.precision, self._run.recipe.lr
        return Recipe.model_validate(settings)

    def digests(self, data: bool = True) -> dict[str, str]:
        models = {model.files.key: model for model in (self._run.teacher, self._run.origin)}
        digests = {key: digest(self._run.weights(model), model.renderer.fingerprint) for key, model in models.items()}
        return digests | ({"data.train": self._run.train_data.digest} if data else {})
