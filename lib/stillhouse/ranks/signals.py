"""SIGTERM and Ctrl-C: acted on at once, or held until the work in hand is stored. This needs no torch."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stillhouse.errors import InterruptionError
from stillhouse.telemetry import log, show_error

if TYPE_CHECKING:
    from stillhouse.ranks.team import Team

_NUMBERS = (signal.SIGTERM, signal.SIGINT)
_received = 0
_holding = False
_grace_seconds: int | None = None


class _Stop(BaseException):
    """No Exception, which a library might swallow or take for a bad file."""


def requested() -> int:
    """The first signal that arrived, or 0."""
    return _received


def interruption() -> InterruptionError:
    return InterruptionError(f"Stopped by {signal.Signals(_received).name}. Run again to continue.", 128 + _received)


@contextmanager
def handled(grace_seconds: int | None = None) -> Iterator[None]:
    """After a signal, the block ends with an interruption, whatever became of the exception on its way here."""
    global _grace_seconds
    _grace_seconds = grace_seconds
    before = {number: signal.signal(number, _handle) for number in _NUMBERS}
    try:
        yield
    except (InterruptionError, SystemExit):
        raise
    except BaseException:
        if _received:
            raise interruption() from None
        raise
    finally:
        if not _received:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[None]:
    """The block looks at `requested`. If it ends all the same, the signal acts then."""
    global _holding
    _holding = True
    try:
        yield
    finally:
        _holding = False
    if _received:
        raise _Stop


def stop_together(team: "Team", message: str) -> None:
    """Wait for all ranks. If any of them holds a signal, all raise."""
    if number := max(team.gather(requested())):
        raise InterruptionError(f"{message} Run again to continue.", 128 + number)


def ignore() -> None:
    for number in _NUMBERS:
        signal.signal(number, signal.SIG_IGN)


def _handle(number: int, _: object) -> None:
    """A second Ctrl-C acts at once. A second SIGTERM does not: launchers and kubelets repeat theirs."""
    global _received
    is_first, _received = not _received, _received or number
    if is_first and _grace_seconds:
        threading.Thread(target=_end_in_time, args=(_grace_seconds, _holding), daemon=True).start()
    if not _holding if is_first else number == signal.SIGINT:
        raise _Stop


def _end_in_time(seconds: int, is_held: bool) -> None:
    if is_held:
        log(f"Stopping, within {seconds} seconds.")
    time.sleep(seconds)
    show_error(
        f"Stopping took longer than cluster.grace_seconds ({seconds}). What was committed stands. "
        "Run again to continue."
    )
    os._exit(128 + _received)
