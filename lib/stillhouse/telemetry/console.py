"""Messages and progress on standard error: bars in a terminal, plain lines elsewhere."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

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


def log(message: str, style: str | None = None, on_any_rank: bool = False) -> None:
    """`on_any_rank` is for what the other ranks cannot know."""
    if on_any_rank or not _rank:
        _console.print(printable(f"[rank {_rank}] {message}" if _rank else message), style=style, soft_wrap=True)


def warn(message: str, on_any_rank: bool = False) -> None:
    log(f"Warning: {message}", "yellow", on_any_rank)


def show_error(message: object) -> None:
    log(f"Error: {message}", "red", on_any_rank=True)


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
        disable=bool(_rank) or not _console.is_terminal,
    )
    task = bar.add_task(title, total=total, completed=int(done), note="")
    last_line = time.monotonic()

    def advance(count: float, note: str = "", at_least: float = 0) -> None:
        nonlocal done, last_line
        before, done = done, max(done + count, at_least)
        bar.update(task, completed=done, note=note)
        if bar.disable and (before != done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            log(f"{title}: {int(done):,}{f' of {total:,}' if total else ''} {note}".rstrip())
            last_line = time.monotonic()

    with bar:
        yield advance
