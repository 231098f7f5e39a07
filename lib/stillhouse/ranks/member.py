"""The life of one rank among several: it joins, works, and exits with the job's one exit code."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from stillhouse.errors import InterruptionError, StillhouseError, gist
from stillhouse.ranks.board import Board, lost
from stillhouse.ranks.team import Team
from stillhouse.ranks.watch import Watch
from stillhouse.telemetry import log, set_rank, show_error

_SECONDS_TO_INFORM = 1.5
"""For the other ranks to read of a failure, before the board goes."""


def work_in_team(job: Callable[[Team], None], peer_timeout: float) -> NoReturn:
    try:
        board = Board()
    except dist.DistError as error:
        raise lost(f"The ranks did not meet ({gist(error)})") from None
    set_rank(board.rank)
    failure = None
    try:
        if board.store.add(f"joined/{board.rank}", 1) > 1:
            raise lost(f"Rank {board.rank} was restarted alone, so all ranks restart")
        Watch(board, peer_timeout, _exit)
        team = Team(board)
        team.meet()
        if _speaks_for_node():
            log(f"This node runs {team.local_size} of {team.size} ranks. Rank 0 reports progress.", on_any_rank=True)
        job(team)
        team.meet()
        _ignore_signals()
    except BaseException as error:
        _ignore_signals()
        failure = board.failure or board.post_failure(_explain(error, board.rank))
    with suppress(dist.DistError):
        _leave(board, failure)
    _exit(failure)


def _ignore_signals() -> None:
    """torchrun sends one to the remaining ranks as soon as the first has exited."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def _explain(error: BaseException, rank: int) -> StillhouseError:
    if isinstance(error, StillhouseError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return InterruptionError("Stopped by SIGINT. Run again to continue.", 128 + signal.SIGINT)
    # Gloo's errors have no class of their own.
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower()):
        return lost(f"Rank {rank} lost touch with another rank")
    log("".join(traceback.format_exception(error)), on_any_rank=True)
    return StillhouseError(f"Rank {rank} failed with {type(error).__name__}: {gist(error)}")


def _leave(board: Board, failure: StillhouseError | None) -> None:
    """Rank 0 goes last. Its node holds the board, and Kubeflow takes its success for the whole job's."""
    board.store.set(f"left/{board.rank}", "1")
    if board.rank == 0:
        deadline = time.monotonic() + _SECONDS_TO_INFORM
        everyone = [f"left/{rank}" for rank in range(board.size)]
        while not board.store.check(everyone) and (time.monotonic() < deadline or not (failure or board.failure)):
            time.sleep(0.02)
        time.sleep(0.1)


def _speaks_for_node() -> bool:
    return os.environ["LOCAL_RANK"] == "0"


def _exit(failure: StillhouseError | None) -> NoReturn:
    """Without Python's own shutdown, which would wait for threads that wait for ranks that have gone."""
    if failure and _speaks_for_node():
        show_error(failure)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(failure.exit_code if failure else 0)
