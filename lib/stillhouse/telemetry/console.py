"""Messages and progress on standard error: bars in a terminal, JSON lines in a pod, plain lines elsewhere."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from stillhouse.telemetry import metrics

LOG_FORMAT = "STILLHOUSE_LOG"
_LEVELS = {"info": ("", None), "warning": ("Warning: ", "yellow"), "error": ("Error: ", "red")}
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15
_rank = 0


def set_rank(rank: int) -> None:
    """Rank 0 speaks for all."""
    global _rank
    _rank = rank


def printable(text: str) -> str:
    """Spell out control characters, so that text from the data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def logs_json() -> bool:
    return os.environ.get(LOG_FORMAT) == "json"


def log(message: str, level: str = "info", on_any_rank: bool = False, **fields: object) -> None:
    """`on_any_rank` is for what the other ranks cannot know. `fields` appear in JSON only."""
    if _rank and not on_any_rank:
        return
    if logs_json():
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "rank": _rank}
        sys.stderr.write(json.dumps(line | {"message": message, **fields}) + "\n")
        sys.stderr.flush()
    else:
        prefix, style = _LEVELS[level]
        _console.print(
            printable(f"{f'[rank {_rank}] ' if _rank else ''}{prefix}{message}"), style=style, soft_wrap=True
        )


def warn(message: str, on_any_rank: bool = False) -> None:
    log(message, "warning", on_any_rank)


def show_error(message: object) -> None:
    log(str(message), "error", on_any_rank=True)


def relay(line: str) -> None:
    """Show a line of another process's log as if it were this one's."""
    try:
        entry = json.loads(line)
        log(str(entry["message"]), entry["level"] if entry["level"] in _LEVELS else "info")
    except (ValueError, KeyError, TypeError):
        log(line)


@contextmanager
def progress(title: str, total: int | None, done: float = 0) -> Iterator[Callable[..., None]]:
    """Show progress. The caller reports it through `advance(count, note)`, or sets a count over all ranks."""
    bar = Progress(
        TextColumn("{task.description:<18}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        refresh_per_second=2,
        transient=total is None,
        disable=bool(_rank) or logs_json() or not _console.is_terminal,
    )
    task = bar.add_task(title, total=total, completed=int(done), note="")
    first, start = done, time.monotonic()
    last_line = last_advance = start

    def advance(count: float, note: str = "", at_least: float = 0) -> None:
        nonlocal done, last_line, last_advance
        before, done = done, max(done + count, at_least)
        bar.update(task, completed=done, note=note)
        now = time.monotonic()
        metrics.put("last_progress_timestamp_seconds", time.time())
        if total:
            _record(title, done, total, (now - start) * (total - done) / (done - first) if done > first else None)
            metrics.note_productive(now - last_advance)
        last_advance = now
        if bar.disable and (before != done == total or now - last_line > _SECONDS_BETWEEN_LINES):
            text = f"{title}: {int(done):,}{f' of {total:,}' if total else ''} {note}"
            log(text.rstrip(), done=int(done), total=total)
            last_line = now

    with bar:
        yield advance


def _record(phase: str, done: float, total: int, remaining: float | None) -> None:
    for name, value in (("progress_done", done), ("progress_planned", total), ("remaining_seconds", remaining)):
        metrics.put(name, value, phase=phase.lower())
