"""The evaluate job: the base model, the trained one and the teacher on held-out rows; the report; the gate."""

from functools import partial
from pathlib import PurePosixPath

from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.evaluation import gate
from stillhouse.evaluation.examine import Candidate, examine
from stillhouse.evaluation.report import build_report
from stillhouse.evaluation.results import Results
from stillhouse.models.files import find_model
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.models.loading import Pretrained
from stillhouse.runs.run import Run
from stillhouse.runs.sharing import own_blocks, pending_blocks
from stillhouse.store import read_document, write_document
from stillhouse.telemetry import log
from stillhouse_jobs.status import show_report


def evaluate(run: Run, given: str | None = None) -> None:
    """With `given`, score that model alone, beside the run's own report."""
    recipe, folder, settings = run.recipe, run.folder, run.recipe.evaluate
    if not recipe.data.eval:
        raise InputError("data.eval names no rows, so there is nothing to evaluate on. Add a source to it.")
    if given:
        model = Pretrained(find_model(given, None, "--model"), recipe.model.processor)
        models, data = {"model": model}, run.scan("data.eval", recipe.data.eval, model, with_teacher=False)
        place = folder.place / f"scored/{PurePosixPath(given).name}-{run.weights(model)[:8]}"
    else:
        models, data, place = _models_of(run), run.eval_data, folder.place
    run.usable(data)

    candidates = {role: _candidate(run, role, models) for role in models}
    results = {role: candidate.results for role, candidate in candidates.items()}
    inputs = digest([str(stored.place) for stored in results.values()], data.digest, data.files, settings.model_dump())
    report = read_document(place / "report.json")
    if run.team.decide(lambda: report is not None and report["inputs"] == inputs):
        log("Nothing to evaluate: the report is up to date.")
    else:
        pending = pending_blocks(run.team, data, lambda _: set.intersection(*(r.done for r in results.values())))
        blocks = own_blocks(run.team, data, pending)
        with out_of_memory_advice("Lower evaluate.batch_size or train.micro_batch_tokens."):
            examine(candidates.pop("teacher", None), list(candidates.values()), data, blocks, settings)
        run.team.meet()
        report = None
    if not run.team.leads:
        return

    if not report:
        heading = {"name": folder.name, "objective": recipe.objective.kind, "precision": run.precision}
        paths = {role: model.files.path for role, model in models.items()}
        report = build_report(place, {**heading, "models": paths, "inputs": inputs}, results, data, settings)
        if settings.promote_to and not given and (not report["gate"] or report["gate"]["passed"]):
            gate.promote(run.store, settings.promote_to, folder.model, report)
            log(f"Promoted to {settings.promote_to}.")
        write_document(place / "report.json", report)

    show_report(report, place)
    gate.enforce(report["gate"])


def _models_of(run: Run) -> dict[str, Pretrained]:
    if not run.is_trained:
        raise InputError(
            f"{run.folder.model} holds no trained model. Run `stillhouse train` first, "
            "or score another model with --model."
        )
    run.require_unchanged(data=False)
    trained = Pretrained(find_model(str(run.folder.model), None, "The trained model"), {})
    return {"base": run.student, "trained": trained} | ({"teacher": run.teacher} if run.distill else {})


def _candidate(run: Run, role: str, models: dict[str, Pretrained]) -> Candidate:
    settings, view, wording = run.recipe.evaluate, Sample.student_view, None
    if run.distill and "teacher" in models:
        wording = (run.distill.intro, run.distill.transition)
        if role == "teacher":
            view = partial(Sample.teacher_view, intro=wording[0], transition=wording[1])
    involved = [(run.weights(models[r]), models[r].renderer.fingerprint) for r in (role, "teacher") if r in models]
    name = digest(role, involved, wording, run.precision, settings.max_new_tokens, settings.min_new_tokens)
    load = partial(models[role].load, run.precision, run.cache, run.recipe.train.micro_batch_tokens)
    return Candidate(role, load, view, Results(run.folder.results / name))
