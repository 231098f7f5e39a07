"""How the ranks of a job agree, wait for each other and share out work."""

import heapq
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch.distributed as dist

from stillhouse.ranks.board import Board


class Team:
    """Without a board, a team of one.

    Every rank makes the same calls in the same order, from its main thread. No wait here has a time limit:
    each ends when the others arrive, or with an error once one of them has failed or gone.
    """

    def __init__(self, board: Board | None = None) -> None:
        self._board = board
        self.rank: int = board.rank if board else 0
        self.size: int = board.size if board else 1
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if board else 1
        self.leads = self.rank == 0
        self._rounds = count()
        self._counts = Counter[str]()

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, by way of JSON."""
        if not self._board:
            return [value]
        name = f"round/{next(self._rounds)}"
        self._board.store.set(f"{name}/{self.rank}", json.dumps(value))
        return list(map(json.loads, self._await([f"{name}/{rank}" for rank in range(self.size)])))

    def meet(self) -> None:
        self.gather(None)

    def decide[T](self, choose: Callable[[], T]) -> T:
        """Rank 0's answer, for all: the store may change between two ranks' looks. `choose` must not use the team."""
        answers: list[Any] = self.gather(choose() if self.leads else None)
        return answers[0]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """For work whose result is kept in the store: the others wait, and then find it there."""
        if not self.leads:
            self.meet()
        yield
        if self.leads:
            self.meet()

    def count(self, name: str, amount: int) -> int:
        """Add to a total over all ranks, at any time, and return it."""
        if self._board:
            return self._board.store.add(f"count/{name}", amount)
        self._counts[name] += amount
        return self._counts[name]

    def share(self, costs: Sequence[int]) -> list[int]:
        """The numbers of this rank's items. Each item in turn goes to the rank with the least so far."""
        loads, mine = [(0, rank) for rank in range(self.size)], []
        for number, cost in enumerate(costs):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            if rank == self.rank:
                mine.append(number)
        return mine

    @property
    def rendezvous(self) -> dist.Store:
        """Where torch's process groups form."""
        return dist.PrefixStore("groups", self._board.store) if self._board else dist.HashStore()

    def _await(self, keys: list[str]) -> list[Any]:
        assert self._board
        pause = 0.002
        while not self._board.store.check(keys):
            self._board.raise_failure()
            time.sleep(pause)
            pause = min(0.1, 1.5 * pause)
        return self._board.store.multi_get(keys)
