"""When checkpoints and progress are stored, and the thread that stores them while training goes on."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.engine.journal import Journal
from stillhouse.engine.snapshot import Snapshot
from stillhouse.ranks.group import Group
from stillhouse.ranks.team import Team
from stillhouse.recipe.train import Train
from stillhouse.telemetry import log, metrics, warn

_SECONDS_BETWEEN_REPORTS = 30
_SECONDS_FOR_THE_LAST_UPLOAD = 0.3
"""How long a due checkpoint waits for the one in flight. After that it is put off, and training goes on."""

Report = Callable[[int, Path], None]
"""Is told the steps done, and given a file of their metrics."""


class Cadence:
    def __init__(self, settings: Train, steps_per_epoch: int) -> None:
        self._periods = [settings.checkpoint_steps]
        if settings.checkpoint_epochs:
            self._periods.append(settings.checkpoint_epochs * steps_per_epoch)
        self._seconds = 60 * settings.checkpoint_minutes
        self.restart(0)

    def restart(self, step: int) -> None:
        self._last, self._since = step, time.monotonic()
        self.next_step = min(period * (step // period + 1) for period in self._periods)

    def progress(self, step: int) -> float:
        """From 0 at the last checkpoint to 1 when the next is due."""
        return max(
            (step - self._last) / (self.next_step - self._last), (time.monotonic() - self._since) / self._seconds
        )


class Saver:
    def __init__(
        self,
        checkpoints: Checkpoints,
        cadence: Cadence,
        state: dict[str, Tensor],
        journal: Journal,
        report: Report,
        team: Team,
        group: Group,
    ) -> None:
        self._checkpoints, self._cadence, self._state, self._journal = checkpoints, cadence, state, journal
        self._report, self._team, self._group = report, team, group
        self._snapshot = Snapshot(state, team)
        self._can_copy = not group.any(not self._snapshot.fits())
        if not self._can_copy:
            warn("The host's memory has no room for a copy of the state, so training waits for each checkpoint.")
        self._thread = ThreadPoolExecutor(1)
        self._in_flight: Future[None] = self._thread.submit(lambda: None)
        self._saved, self._reported = 0, time.monotonic()
        self._put_off = self._overtaken = False

    def resume(self) -> int:
        """Returns the number of steps that are done."""
        self._saved = step = self._checkpoints.restore(self._state, self._journal)
        self._cadence.restart(step)
        metrics.put("checkpoint_timestamp_seconds", time.time())
        if step:
            log(f"Continuing after step {step}.")
        self._publish(step, self._journal.snapshot())
        return step

    def after_step(self, step: int) -> None:
        if self._in_flight.done():
            self._in_flight.result()
        if self._can_copy and self._cadence.progress(step + 1) >= 0.5:
            self._snapshot.reserve()
        if self._group.any(self._cadence.progress(step) >= 1):
            wait([self._in_flight], 0 if self._put_off else _SECONDS_FOR_THE_LAST_UPLOAD)
            self._put_off = self._group.any(not self._in_flight.done())
            if not self._put_off:
                self._cadence.restart(step)
                self._in_flight.result()
                if self._can_copy:
                    self._start(step, self._snapshot.take())
                else:
                    self.save_now(step)
        elif self._in_flight.done() and time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._in_flight = self._thread.submit(self._publish, step, self._journal.snapshot())
            self._reported = time.monotonic()

    def save_now(self, step: int) -> None:
        """Without a copy, so nothing may train until it returns."""
        self._in_flight.result()
        if step != self._saved:
            self._start(step, self._snapshot.share)
            self._in_flight.result()

    def finish(self, step: int) -> None:
        """Afterwards the weights and the metrics are the committed ones, whichever launch they came from."""
        self.save_now(step)
        if self._overtaken:
            self._checkpoints.restore(self._state, self._journal)
        self._publish(step, self._journal.snapshot())

    def _start(self, step: int, share: dict[str, Tensor]) -> None:
        self._saved, self._reported = step, time.monotonic()
        self._in_flight = self._thread.submit(self._write, step, share, self._journal.snapshot())

    def _write(self, step: int, share: dict[str, Tensor], lines: Callable[[Path], None]) -> None:
        start = time.monotonic()
        overtaken = not self._checkpoints.write(step, share, lines)
        if overtaken and not self._overtaken:
            warn(f"Another launch of this run reached step {step} first. Both end with the same model; one is enough.")
        self._overtaken = overtaken
        if not overtaken:
            self._publish(step, lines)
            metrics.put("checkpoint_timestamp_seconds", time.time())
            log(f"The checkpoint of step {step} took {time.monotonic() - start:.2f} s to store.")

    def _publish(self, step: int, lines: Callable[[Path], None]) -> None:
        if self._team.leads and not self._checkpoints.is_overtaken(step):
            with tempfile.TemporaryDirectory() as scratch:
                lines(file := Path(scratch, "metrics.jsonl"))
                self._report(step, file)
