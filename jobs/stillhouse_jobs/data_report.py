"""What `check` says about the rows."""

from stillhouse.data.dataset import Dataset
from stillhouse.data.statistics import Finding, Statistics
from stillhouse.errors import InputError
from stillhouse.runs.run import Run
from stillhouse.telemetry import counted, warn
from stillhouse_jobs.output import say

_BAR = 30
_BAD_ROWS_SHOWN = 1000


def report_data(run: Run) -> Statistics:
    """Returns the training rows' figures. Too many bad rows fail only after those of both sides are listed."""
    sides, refusals = [run.train_data, *([run.eval_data] if run.recipe.data.eval else [])], []
    for data in sides:
        _list_bad_rows(data)
        try:
            run.usable(data)
        except InputError as error:
            refusals.append(str(error))
    if refusals:
        raise InputError("\n".join(refusals))

    train, *held_out = figures = list(map(Statistics, sides))
    for statistics in figures:
        _describe(statistics, run.taught is not None, run.contrastive is not None)
    for statistics in held_out:
        _compare(statistics, train)
    return train


def _list_bad_rows(data: Dataset) -> None:
    failures = data.failures
    lines = [f"\n  {file}, row {failure.row}: {failure.reason}" for file, failure in failures[:_BAD_ROWS_SHOWN]]
    if lines:
        count = f"The first {len(lines):,} bad" if len(lines) < len(failures) else "Bad"
        say(f"\n{count} rows in {data.key}:{''.join(lines)}")


def _describe(statistics: Statistics, with_hints: bool, is_retrieval: bool) -> None:
    key, sources = statistics.data.key, statistics.sources
    say("")
    supervised = sum(figures.supervised for figures in sources.values())
    for source, figures in sources.items():
        hints = f", {figures.hinted:,} with hints for the teacher" if with_hints else ""
        say(f"{key}, {source}: {counted(figures.rows, 'usable row')}, {figures.pictured:,} with pictures{hints}.")
        if supervised:  # Retrieval and robots have none.
            share = f" ({figures.supervised / supervised:.0%} of all, before any mixing)" if len(sources) > 1 else ""
            say(f"  {figures.tokens:,} tokens, of which {figures.supervised:,} are supervised{share}.")
    length = "their length" if not is_retrieval else "the length of their longest query or target"
    if clips := len(statistics.embeddings("clip")):
        tracks = ", ".join(f"{rows:,} {track}" for track, rows in statistics.tracks.items() if rows)
        say(f"{key} has {counted(clips, 'distinct clip')}. Rows by track: {tracks}.")
    say(f"{key} has {counted(len(statistics.embeddings('picture')), 'distinct picture')}. Rows by {length} in tokens:")
    histogram = statistics.histogram()
    most = max(count for _, _, count in histogram)
    for shortest, longest, count in histogram:
        say(f"  {shortest:>7,} to {longest:>7,} {count:>11,} {'█' * -(-_BAR * count // most)}".rstrip())
    duplicates = statistics.duplicates()
    say(f"Duplicates in {key}: {_rows(duplicates) if duplicates.rows else 'none.'}")


def _compare(held_out: Statistics, train: Statistics) -> None:
    equal, alike = held_out.also_in(train), held_out.same_subject_as(train)
    if equal.rows:
        warn(f"Rows of data.eval that are in data.train too, which inflates the scores: {_rows(equal)}")
    if alike.rows > equal.rows:
        warn(f"Rows of data.eval with a picture, a clip or a bare prompt that data.train has too: {_rows(alike)}")
    if not alike.rows:
        say("Overlap between data.train and data.eval: none.")


def _rows(finding: Finding) -> str:
    return f"{finding.rows:,}, such as" + "".join(f"\n  {example}" for example in finding.examples)
