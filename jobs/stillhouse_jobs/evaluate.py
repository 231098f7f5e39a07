"""The evaluate job: the base, trained, teacher and promoted models on held-out rows; the report; the gate."""

from functools import partial

from stillhouse.evaluation import gate
from stillhouse.evaluation.metrics import export_scores
from stillhouse.evaluation.report import build_report
from stillhouse.runs.examination import Examination
from stillhouse.runs.run import Run
from stillhouse.store import read_document, write_document
from stillhouse.telemetry import log, metrics
from stillhouse_jobs.status import show_report, standing


def evaluate(run: Run, given: str | None = None) -> None:
    """With `given`, score that model alone, beside the run's own report."""
    examination = Examination(run, given)
    run.usable(examination.data)
    if run.team.decide(lambda: examination.standing_report() is not None):
        log("Nothing to evaluate: the report is up to date.")
    else:
        while not _score_and_conclude(run, examination):
            log("Another model was promoted meanwhile, so this one is compared with that.")
            examination = Examination(run, given)

    if run.team.leads and (report := read_document(examination.place / "report.json")):
        export_scores(report["metrics"])
        metrics.put("gate_passed", gate.has_passed(report))
        show_report(report, examination.place, () if given else standing(run.recipe, run.folder.name))
        gate.enforce(report)


def _score_and_conclude(run: Run, examination: Examination) -> bool:
    examination.add_rival()
    examination.scoring.score()
    return run.team.decide(partial(_conclude, run, examination))


def _conclude(run: Run, examination: Examination) -> bool:
    """False if the pointer moved after the comparison began. report.json goes last: with it, the job is done."""
    name, rival, promotions = run.folder.name, examination.rival, examination.promotions
    heading = {"name": name, "objective": run.recipe.objective.kind, "precision": run.precision}
    paths = {role: model.files.path for role, model in examination.models.items()}
    facts = {"models": paths, "rival": rival and rival["run"], "inputs": examination.inputs}
    rows = examination.scoring.graded()
    report = build_report(examination.place, {**heading, **facts}, rows, examination.data, run.recipe.evaluate)
    if promotions and promotions.has_promoted(name, examination.weights):
        log(f"This model was promoted to {promotions.name} before, so the pointer stays where it is.")
    elif promotions and gate.has_passed(report):
        model = run.folder.model.below(run.store)
        if not promotions.promote(name, model, examination.weights, report["metrics"]["trained"]):
            return False
        log(f"Promoted to {promotions.name}.")
    write_document(examination.place / "report.json", report)
    return True
