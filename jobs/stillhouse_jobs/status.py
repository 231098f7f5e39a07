"""Where a run stands, read from the store."""

import json
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table

from stillhouse.data.files import find_files
from stillhouse.engine.commits import committed_steps
from stillhouse.errors import InputError
from stillhouse.evaluation.gate import verdicts
from stillhouse.evaluation.promotion import Promotions
from stillhouse.evaluation.table import breakdowns, metric_rows
from stillhouse.recipe import Recipe
from stillhouse.runs.folder import RunFolder
from stillhouse.runs.record import Record
from stillhouse.store import StorePath, locate, read_document
from stillhouse.telemetry import printable
from stillhouse_jobs.output import say, show

_EVENTS_SHOWN = 10
_TABLES_SHOWN = 12


def status(recipe: Recipe, folder: RunFolder) -> None:
    say(f"Run {folder.name} in {folder.place}")
    if not recipe.collects:
        say("collect:  not needed")
    elif note := read_document(folder.progress("collect")):
        state = "done" if note["done"] == note["total"] else f"unfinished at {note['updated']}"
        say(f"collect:  {state}, {note['done']:,} of {note['total']:,} rows in {note['traces']}")
    else:
        say("collect:  not started")
    say(f"train:    {_training(folder)}")
    report = read_document(folder.place / "report.json")
    if report:
        say("evaluate: done")
    elif not recipe.data.eval:
        say("evaluate: not needed")
    else:
        say(f"evaluate: {'unfinished' if folder.is_trained and any(folder.results.list()) else 'not started'}")
    if folder.has_started and (record := folder.read_record()):
        for change in record.changes(recipe):
            say(f"The recipe differs from this run's: {change}.")
        if _training_files_differ(recipe, record):
            say("The training files have been moved, rewritten or added to. `stillhouse check` compares their rows.")
    for key in ("data.train", "data.eval"):
        if (listing := folder.skipped(key)).exists():
            say(f"Unusable rows in {key}: {len(listing.read().splitlines()):,}, listed in {listing}")
    if report:
        show_report(report, folder.place)
        for text in (text for passed, text in verdicts(report) if not passed):
            say(text)
    if (name := recipe.evaluate.promote_to) and (history := Promotions(locate(recipe.store), name).history):
        say(f"Promoted to {name}: {history[-1]['run']}")
        for event in history[-_EVENTS_SHOWN:]:
            say(f"  {event.get('time', ''):25} {event['action']:8} {event['run']}")


def _training_files_differ(recipe: Recipe, record: Record) -> bool:
    try:
        found = [(s.limit, file.entry) for s in recipe.data.train for file in find_files(s, "data.train")]
    except InputError:
        return True
    read = {(file["path"], file["version"]) for file in record.files}
    # A source with a limit may stop before its last files.
    needed = {(str(entry.path), entry.version) for limit, entry in found if not limit and entry.size}
    return not needed <= read <= {(str(entry.path), entry.version) for _, entry in found}


def _training(folder: RunFolder) -> str:
    note = read_document(folder.progress("train"))
    if not note:
        return "not started"
    facts = [f"step {note['done']:,} of {note['total']:,}"]
    if note["done"] and folder.metrics.exists():
        facts.append(f"loss {json.loads(folder.metrics.read().splitlines()[-1])['loss']:.3f}")
    if folder.is_trained:
        return ", ".join(["done", *facts, f"model in {folder.model}"])
    saved = committed_steps(folder.checkpoints)
    facts.append(f"checkpoint at step {saved[-1]:,}" if saved else "no checkpoint")
    return ", ".join([f"unfinished at {note['updated']}", *facts])


def standing(recipe: Recipe, run: str) -> list[str]:
    """Whether the run is the promoted one now, if the recipe promotes."""
    name = recipe.evaluate.promote_to
    return [Promotions(locate(recipe.store), name).standing_of(run)] if name else []


def show_report(report: dict[str, Any], place: StorePath, notes: Iterable[str] = ()) -> None:
    sections = [section for groups in breakdowns(report).values() for section in groups.items()]
    sections = sections[: max(_TABLES_SHOWN, len(report["sources"]))]
    for title, metrics in [(f"{report['rows']:,} held-out rows", report["metrics"]), *sections]:
        table = Table(printable(title), box=box.SIMPLE_HEAD)
        for role in metrics:
            table.add_column(role, justify="right")
        for row in metric_rows(metrics):
            table.add_row(*row)
        show(table)
    for text in [*(text for passed, text in verdicts(report) if passed), *notes]:
        say(text)
    say(f"Report: {place / 'report.html'}")
