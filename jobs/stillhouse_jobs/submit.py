"""The jobs in order on a cluster. The store says which are finished, so this is safe to repeat."""

import os
from pathlib import Path

from stillhouse.cluster import Api
from stillhouse.cluster.client import Kubernetes
from stillhouse.cluster.manifests import job_objects
from stillhouse.cluster.portable import needed_jobs, portable, with_todays_files
from stillhouse.cluster.running import ClusterJob, remove_run
from stillhouse.errors import InputError, StillhouseError
from stillhouse.evaluation import gate
from stillhouse.evaluation.markdown import render_markdown
from stillhouse.recipe import Recipe
from stillhouse.runs.folder import RunFolder
from stillhouse.store import locate, read_document
from stillhouse.telemetry import log, warn
from stillhouse_jobs.startup import open_run
from stillhouse_jobs.status import show_report, standing


def submit(recipe: Recipe, api: Api, summary: Path | None) -> None:
    recipe, kubernetes = portable(recipe), Kubernetes(recipe.cluster.namespace)
    folder, stamp, finished = None, "", None
    if _can_read_store(recipe):
        recipe, stamp = with_todays_files(recipe)
        recipe = _with_resolved_name(recipe)
        folder = RunFolder(locate(recipe.store), recipe.name)
        finished = _finished(recipe, folder)
    log(f"Run {recipe.name} in {recipe.store}.")

    jobs = {job: ClusterJob(kubernetes, job_objects(recipe, job, api, stamp)) for job in needed_jobs(recipe)}
    for job, on_cluster in jobs.items():
        if job not in (finished or ()):
            on_cluster.validate()
    try:
        for job, on_cluster in jobs.items():
            # Only the job itself can tell whether the traces are complete, so its last success stands in.
            if job in (finished or ()) or ((finished is None or job == "collect") and on_cluster.has_succeeded()):
                log(f"{job} is finished already.")
            else:
                on_cluster.run()
    except StillhouseError as error:
        _summarise(summary, folder if error.exit_code == 3 else None, recipe, failure=error)
        raise
    if report := _summarise(summary, folder, recipe):
        if folder and "evaluate" in (finished or ()):
            show_report(report, folder.place, standing(recipe, folder.name))
        gate.enforce(report)


def remove(recipe: Recipe) -> None:
    kubernetes, runs = Kubernetes(recipe.cluster.namespace), [recipe.name]
    if "{inputs}" in recipe.name and _can_read_store(recipe):
        runs.append(_with_resolved_name(recipe).name)
    if not sum(remove_run(kubernetes, run, recipe.store) for run in runs):
        log(f"{runs[-1]} has no objects in the namespace {kubernetes.namespace}.")


def _can_read_store(recipe: Recipe) -> bool:
    """The pods may have a network or credentials that this machine lacks."""
    if recipe.cluster.s3_endpoint:
        os.environ.setdefault("AWS_ENDPOINT_URL", recipe.cluster.s3_endpoint)
    try:
        if not recipe.store.startswith("s3://"):
            raise InputError("It is on a volume of the cluster.")
        next((locate(recipe.store) / "runs").list(), None)
    except StillhouseError as error:
        if "{inputs}" in recipe.name:
            error.args = (f"Finding a name with {{inputs}} needs the store. {error}",)
            raise
        warn(f"Cannot read the store from here, so only the cluster tells which jobs are finished. {error}")
        return False
    return True


def _with_resolved_name(recipe: Recipe) -> Recipe:
    """Once, with the hub's revisions, so that every pod works on the same run."""
    return open_run(recipe).history.pinned() if "{inputs}" in recipe.name else recipe


def _finished(recipe: Recipe, folder: RunFolder) -> set[str]:
    """This also refuses a changed recipe before a healthy job would be replaced by one that must fail."""
    if not folder.has_started:
        return set()
    run = open_run(recipe)
    from stillhouse.runs.examination import Examination

    run.history.require_unchanged()
    if not folder.is_trained:
        return {"collect"}
    has_report = recipe.data.eval and (folder.place / "report.json").exists() and Examination(run).standing_report()
    return {"collect", "train", *["evaluate"] * bool(has_report)}


def _summarise(
    file: Path | None, folder: RunFolder | None, recipe: Recipe, failure: StillhouseError | None = None
) -> gate.Report | None:
    report = read_document(folder.place / "report.json") if folder and recipe.data.eval else None
    if file:
        outcome = f"failed with exit code {failure.exit_code}" if failure else "has finished"
        text = f"`{recipe.name}` {outcome}.\n"
        if folder and report:
            text = render_markdown(report, folder.place, standing(recipe, folder.name))
        try:
            with file.open("a") as output:
                output.write(text)
        except OSError as error:
            warn(f"Cannot write the summary to {file}: {error.strerror}.")
    return report
