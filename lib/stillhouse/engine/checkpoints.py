"""Checkpoints in the store. One counts once its commit marker, which is written last, exists."""

import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from stillhouse.engine.commits import committed_steps, marker, prune, step_folder
from stillhouse.engine.journal import Journal
from stillhouse.engine.state_files import StateReader, fetch, put, write_state
from stillhouse.errors import InputError, MissingError
from stillhouse.ranks.group import Group
from stillhouse.ranks.team import Team
from stillhouse.store import StorePath, read_document, write_document
from stillhouse.store.documents import DELETE_IT, DamagedError, encode_document
from stillhouse.telemetry import warn

_METRICS = "metrics.jsonl"


class Checkpoints:
    def __init__(self, place: StorePath, keep: int, team: Team, before_commit: Callable[[], None]) -> None:
        """`before_commit` may refuse, by raising."""
        self._place, self._keep, self._team, self._before_commit = place, keep, team, before_commit
        self._attempt = team.decide(lambda: uuid.uuid4().hex[:12])
        self._group = Group(team)
        self._damaged: set[int] = set()

    def write(self, step: int, share: dict[str, Tensor], metrics: Callable[[Path], None]) -> bool:
        """All ranks call this, one checkpoint at a time, from any one thread.

        It returns False if another launch of the run committed this step or a later one first.
        """
        folder = step_folder(self._place, step) / self._attempt
        digests = {}
        try:
            digests = write_state(share, folder, self._group)
            if self._team.leads:
                digests[_METRICS] = put(folder, _METRICS, metrics)
        except InputError:
            if not self.is_overtaken(step - 1):  # The other launch takes this upload for an abandoned one.
                raise
        return not self._group.any(self._team.leads and not self._commit(step, digests))

    def is_overtaken(self, step: int) -> bool:
        """Whether a later step is committed."""
        return self._newest() > step

    def restore(self, state: dict[str, Tensor], journal: Journal) -> int:
        """Load the newest sound checkpoint into `state`. Returns its step, or 0 if there is none."""
        while step := self._team.decide(self._newest):
            with tempfile.TemporaryDirectory() as scratch:
                problem = None
                try:
                    reader = self._fetch(step, state, Path(scratch))
                except (DamagedError, MissingError) as error:
                    problem = str(error).removesuffix(DELETE_IT)
                if not (problem := next(filter(None, self._team.gather(problem)), None)):
                    reader.load(state)
                    journal.restore(Path(scratch, _METRICS))
                    break
            self._damaged.add(step)
            warn(f"The checkpoint of step {step} is damaged, so training goes back further. {problem}")
        if self._damaged and not step:
            warn("No sound checkpoint is left, so training starts again from the first step.")
        return step

    def _fetch(self, step: int, state: dict[str, Tensor], scratch: Path) -> StateReader:
        if (commit := read_document(marker(self._place, step))) is None:
            raise MissingError("Its marker is gone.")
        try:
            folder, digests = step_folder(self._place, step) / commit["attempt"], commit["sha256"]
            fetch(folder, _METRICS, digests[_METRICS], scratch)
        except (KeyError, TypeError) as error:
            raise DamagedError("Its marker is incomplete.") from error
        reader = StateReader(folder, digests, scratch)
        reader.fetch(state)
        return reader

    def _newest(self) -> int:
        return max(set(committed_steps(self._place)) - self._damaged, default=0)

    def _commit(self, step: int, digests: dict[str, str]) -> bool:
        self._before_commit()
        content = {"step": step, "attempt": self._attempt, "sha256": digests}
        if self.is_overtaken(step - 1):
            won = False
        elif step in self._damaged:
            write_document(marker(self._place, step), content)
            self._damaged.remove(step)
            won = True
        else:
            won = marker(self._place, step).create(encode_document(content))
        prune(self._place, self._keep, self._damaged)
        return won
