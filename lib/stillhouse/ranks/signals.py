"""Requests to stop, held until the work in hand is stored."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from stillhouse.errors import InterruptionError
from stillhouse.ranks.team import Team

_received: list[int] = []


def requested() -> int:
    """The signal that is being held, or 0."""
    return _received[0] if _received else 0


def stop_together(team: Team, message: str) -> None:
    """Wait for all ranks. If any of them holds a signal, all raise."""
    if number := max(team.gather(requested())):
        raise InterruptionError(f"{message} Run again to continue.", 128 + number)


@contextmanager
def deferred() -> Iterator[None]:
    """A second Ctrl-C acts at once. A second SIGTERM does not: launchers and kubelets repeat theirs."""

    def hold(number: int, _: FrameType | None) -> None:
        _received.append(number)
        signal.signal(signal.SIGINT, before[signal.SIGINT])

    before = {number: signal.signal(number, hold) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        late = requested()
        _received.clear()
    if late:
        signal.raise_signal(late)
