"""What `evaluate` has to do for a run: which models, on which rows, and whether the stored report still stands."""

from pathlib import PurePosixPath
from typing import Any

from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.evaluation.gate import has_passed
from stillhouse.evaluation.promotion import Event, Promotions
from stillhouse.models.files import find_model
from stillhouse.models.loading import Pretrained
from stillhouse.runs.run import Run
from stillhouse.runs.scoring import Answering, Retrieving
from stillhouse.store import read_document
from stillhouse.store.publishing import is_published


class Examination:
    def __init__(self, run: Run, given: str | None = None) -> None:
        """With `given`, of that model alone, beside the run's own report."""
        self._run, recipe = run, run.recipe
        if not recipe.data.eval:
            raise InputError("data.eval names no rows, so there is nothing to evaluate on. Add a source to it.")
        if given:
            model = Pretrained(find_model(given, None, "--model"), recipe.model.processor)
            sources = recipe.data.eval_sources
            self.models = {"model": model}
            self.data = run.scan("data.eval", sources, model, False) if sources else run.eval_data
            self.place = run.folder.place / f"scored/{PurePosixPath(given).name}-{run.weights(model)[:8]}"
        else:
            self.models, self.data, self.place = _models_of(run), run.eval_data, run.folder.place
        self.scoring: Answering | Retrieving = (Retrieving if run.contrastive else Answering)(
            run, self.models, self.data
        )
        settings = recipe.evaluate.model_dump()
        if settings["promote_if"] == "not_worse":  # Stored reports that lack this setting still stand.
            del settings["promote_if"]
        places = [str(self.scoring.place(role)) for role in self.models]
        self.inputs = digest(places, self.data.digest, self.data.files, settings)

        name = None if given else recipe.evaluate.promote_to
        self.promotions = Promotions(run.store, name) if name else None
        self.weights = run.weights(self.models["model" if given else "trained"])
        self.rival: Event | None = run.team.decide(self._rival)

    def standing_report(self) -> dict[str, Any] | None:
        """A loss to one promoted model says nothing of the next, but a pass has had its effect for good."""
        report = read_document(self.place / "report.json")
        if not report or report["inputs"] != self.inputs:
            return None
        return report if has_passed(report) or report.get("rival") == (self.rival and self.rival["run"]) else None

    def add_rival(self) -> None:
        if self.rival:
            files = find_model(str(self._run.store / self.rival["model"]), None, "The promoted model")
            self.models["promoted"] = Pretrained(files, {})

    def _rival(self) -> Event | None:
        run = self._run
        if not self.promotions or not (rival := self.promotions.rival_of(run.folder.name, self.weights)):
            return None
        if is_published(run.store / rival["model"]):
            return rival
        if run.recipe.evaluate.promote_if == "always" or self.promotions.has_promoted(run.folder.name, self.weights):
            return None
        raise InputError(
            f"The promoted model {run.store / rival['model']} is gone, so there is nothing to compare with. "
            "Roll back to one that is there, or set evaluate.promote_if to always."
        )


def _models_of(run: Run) -> dict[str, Pretrained]:
    if not run.is_trained:
        raise InputError(
            f"{run.folder.model} holds no trained model. Run `stillhouse train` first, "
            "or score another model with --model."
        )
    run.history.require_unchanged(data=False)
    trained = Pretrained(find_model(str(run.folder.model), None, "The trained model"), {})
    base = run.as_policy(trained.design) if run.action and trained.design else run.student
    return {"base": base, "trained": trained} | ({"teacher": run.teacher} if run.taught else {})
