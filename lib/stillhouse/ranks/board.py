"""The key-value store at which the ranks met, and the notices on it that end a job."""

import json
import os
from datetime import timedelta

import torch.distributed as dist

from stillhouse.errors import InterruptionError, StillhouseError

_TIME_TO_MEET = timedelta(minutes=10)


class Board:
    def __init__(self) -> None:
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_TIME_TO_MEET))
        self.store: dist.Store = dist.PrefixStore(f"stillhouse/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        self.failure: StillhouseError | None = None
        """The job's first failure, once this rank knows of it."""

    def post_failure(self, error: StillhouseError) -> StillhouseError:
        """The first one stands, so that every rank exits with the cause and not with its effects."""
        if not self.failure:
            try:
                self._learn(self.store.compare_set("failure", "", json.dumps([str(error), error.exit_code])))
            except dist.DistError:
                self.failure = error
        assert self.failure
        return self.failure

    def read_failure(self) -> None:
        if not self.failure and self.store.check(["failure"]):
            self._learn(self.store.get("failure"))

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def _learn(self, notice: bytes) -> None:
        message, code = json.loads(notice)
        self.failure = StillhouseError(message)
        self.failure.exit_code = code


def lost(what: str) -> InterruptionError:
    return InterruptionError(f"{what}. Run again to continue.")
