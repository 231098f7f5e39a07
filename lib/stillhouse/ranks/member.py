"""The life of one rank among several: it joins, works, and exits with the job's one exit code."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from stillhouse.errors import InputError, InterruptionError, StillhouseError, gist
from stillhouse.ranks import signals
from stillhouse.ranks.board import Board, lost
from stillhouse.ranks.environment import has_lost_launcher
from stillhouse.ranks.team import Team
from stillhouse.ranks.watch import Watch
from stillhouse.telemetry import log, set_rank, show_error

_SECONDS_TO_INFORM = 1.5
"""For the other ranks to read of a failure, before the board goes."""


def work_in_team(name: str, job: Callable[[Team], None], peer_timeout: float) -> NoReturn:
    board = _join()
    set_rank(board.rank)
    failure = None
    try:
        if board.store.add(f"joined/{board.rank}", 1) > 1:
            raise lost(f"Rank {board.rank} was restarted alone, so all ranks restart")
        Watch(board, peer_timeout, _exit)
        team = Team(board)
        if len(names := sorted(set(team.gather(name)))) > 1:
            raise InputError(f"The nodes run different commands: {' and '.join(names)}. Give them all the same.")
        if _speaks_for_node():
            log(f"This node runs {team.local_size} of {team.size} ranks. Rank 0 reports progress.", on_any_rank=True)
        job(team)
        team.meet()
        signals.ignore()  # torchrun sends one to the remaining ranks as soon as the first has exited.
    except BaseException as error:
        signals.ignore()
        failure = board.failure or board.post_failure(_explain(error, board.rank))
    with suppress(dist.DistError):
        _leave(board, failure)
    _exit(failure)


def _join() -> Board:
    """In a thread, because torch would wait for minutes through a signal or the death of the launcher."""
    joining = ThreadPoolExecutor(1).submit(Board)
    try:
        while not wait([joining], 0.1).done:
            if has_lost_launcher():
                raise lost("The launcher died")
        return joining.result()
    except dist.DistError as error:
        _exit(lost(f"The ranks did not meet ({gist(error)})"))
    except BaseException as error:
        _exit(_explain(error, int(os.environ["RANK"])))


def _explain(error: BaseException, rank: int) -> StillhouseError:
    if signals.requested() and not isinstance(error, InterruptionError):
        return signals.interruption()
    if isinstance(error, StillhouseError):
        return error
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
