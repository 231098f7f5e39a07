"""Threads that notice a dead peer, pass a request to stop on to every rank, and bound the time to exit."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from stillhouse.errors import StillhouseError
from stillhouse.ranks import signals
from stillhouse.ranks.board import Board, lost
from stillhouse.ranks.environment import has_lost_launcher

_PULSE_SECONDS = 0.2
_LINGER_SECONDS = 20
"""For a rank to store what it has once the job has failed. torchrun kills it after 30."""


class Watch:
    """Each rank has a pulse, and watches the next rank's. On its own node it also watches that process."""

    def __init__(self, board: Board, timeout: float, end: Callable[[StillhouseError], NoReturn]) -> None:
        """`end` is called if the main thread, stuck in a collective, does not end the process in time."""
        self._board, self._timeout, self._end = board, timeout, end
        self._node = os.environ.get("GROUP_RANK", f"of {board.rank}")
        self._next = (board.rank + 1) % board.size
        self._next_process: int | None = None
        self._next_pulse, self._heard = 0, time.monotonic()
        self._told = False
        board.store.set(f"process/{board.rank}", f"{self._node}:{os.getpid()}")
        for work in (self._exchange, self._enforce):
            threading.Thread(target=work, daemon=True).start()

    def _exchange(self) -> None:
        board = self._board
        try:
            while not board.failure:
                self._check_next()
                self._relay_stop()
                board.read_failure()
                time.sleep(_PULSE_SECONDS)
        except dist.DistError:
            board.failure = board.failure or lost("The launcher on the first node is gone")

    def _check_next(self) -> None:
        store = self._board.store
        store.add(f"pulse/{self._board.rank}", 1)
        pulse = store.add(f"pulse/{self._next}", 0)
        if pulse != self._next_pulse or not pulse or self._has_left():  # Before its first pulse, it is starting.
            self._next_pulse, self._heard = pulse, time.monotonic()
        if pulse and self._next_process is None:
            node, _, process = store.get(f"process/{self._next}").decode().rpartition(":")
            self._next_process = int(process) if node == self._node else 0
        if self._next_process and not is_running(self._next_process) and not self._has_left():
            self._board.post_failure(lost(f"Rank {self._next} died"))
        if has_lost_launcher():
            self._board.post_failure(lost(f"The launcher of rank {self._board.rank} died"))
        if time.monotonic() - self._heard > self._timeout:
            self._board.post_failure(lost(f"Rank {self._next} has been silent for {self._timeout:g} seconds"))

    def _has_left(self) -> bool:
        return self._board.store.check([f"left/{self._next}"])

    def _relay_stop(self) -> None:
        store = self._board.store
        if number := signals.requested():
            self._told = True
            store.compare_set("stop", "", str(number))
        elif store.check(["stop"]):
            self._tell(int(store.get("stop")))

    def _tell(self, number: int) -> None:
        """As a signal of its own, which the main thread acts on or holds back as its work requires."""
        if not self._told and not signals.requested():
            self._told = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _enforce(self) -> None:
        """This asks nothing of the board: a call to a frozen node never returns."""
        while not self._board.failure:
            if time.monotonic() - self._heard > self._timeout + 2:
                self._board.failure = lost(f"The first node has been silent for {self._timeout:g} seconds")
            time.sleep(_PULSE_SECONDS)
        self._tell(signal.SIGTERM)
        time.sleep(min(_LINGER_SECONDS, self._timeout))
        self._end(self._board.failure)


def is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True
