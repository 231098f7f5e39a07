"""Before any training: do the hints move the teacher at all?"""

from dataclasses import replace
from itertools import islice

from rich import box
from rich.table import Table

from stillhouse.data.plan import Plan
from stillhouse.data.sample import Sample
from stillhouse.errors import InputError
from stillhouse.evaluation.diagnosis import Shift, shifts, summarise, verdict
from stillhouse.evaluation.page import render_diagnosis
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.runs.run import Run
from stillhouse.store import write_document
from stillhouse.telemetry import printable, progress
from stillhouse_jobs.output import say, show

_ROWS_AT_ONCE = 32
_SEED = 42


def diagnose(run: Run, rows: int) -> None:
    if not run.taught:
        raise InputError(f"objective.kind {run.recipe.objective.kind} has no teacher. Use distill or on_policy.")
    if not (samples := _hinted_rows(run, rows)):
        raise InputError("No training row has teacher_images or teacher_text, so there is nothing to diagnose.")
    found: list[Shift] = []
    with out_of_memory_advice("Lower train.micro_batch_tokens."), progress("Diagnosing", len(samples)) as advance:
        teacher = run.load(run.teacher)
        length = getattr(run.taught, "max_new_tokens", 1)
        for start in range(0, len(samples), _ROWS_AT_ONCE):
            for shift in shifts(teacher, samples[start : start + _ROWS_AT_ONCE], run.taught, length):
                found.append(shift)
                advance(1)

    report, place = summarise(found), run.folder.place
    report |= {"name": run.folder.name, "teacher": run.teacher.files.path}
    (place / "diagnosis.html").write(render_diagnosis(report, found, run.recipe.evaluate.examples))
    write_document(place / "diagnosis.json", report)
    columns = {"all": report["metrics"]} | (report["sources"] if len(report["sources"]) > 1 else {})
    table = Table("KL, in nats a token", *map(printable, columns), box=box.SIMPLE_HEAD)
    for name in report["metrics"]:
        table.add_row(name.replace("_", " "), *(f"{figures[name]:.4g}" for figures in columns.values()))
    show(table)
    for name, figures in columns.items():
        say(f"{name}: " * (name != "all") + verdict(figures)[1])
    say(f"Report: {place / 'diagnosis.html'}")


def _hinted_rows(run: Run, rows: int) -> list[Sample]:
    """An equal share from each source, drawn from all over it."""
    data = run.usable(run.train_data)
    hinted = [segment for segment in data.segments if any(block.hinted for block in segment.blocks)]
    names, samples = list(dict.fromkeys(segment.source for segment in hinted)), list[Sample]()
    for name in names:
        source = replace(data, segments=[segment for segment in hinted if segment.source == name])
        plan, pick = Plan([segment.usable for segment in source.segments], _ROWS_AT_ONCE, _SEED), source.picker()
        drawn = (pick(*row) for step in range(plan.steps_per_epoch) for row in plan.picks(step + 1))
        samples += islice((sample for sample in drawn if sample.has_hints), -(-rows // len(names)))
    return samples
