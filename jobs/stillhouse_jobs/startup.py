"""From a command to a running job: in this process, as a launcher of ranks, or as one of those ranks."""

import atexit
import gc
import os
import pkgutil
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

from stillhouse.ranks import signals
from stillhouse.ranks.environment import is_one_of_several, is_restarted_for_us, needs_launcher
from stillhouse.recipe import Recipe
from stillhouse.telemetry.exporter import exporting

if TYPE_CHECKING:
    from stillhouse.ranks.team import Team
    from stillhouse.runs.run import Run

_FUNCTIONS = {"run": "pipeline.run_all"}


def start(job: str, recipe: Recipe, nproc: str | None, *arguments: object) -> None:
    """The job's function takes a `Run` and the arguments."""

    def work(team: "Team | None" = None) -> None:
        run = open_run(recipe, team)
        from stillhouse.runs.restarts import counting_restarts

        with counting_restarts(run, job) if is_restarted_for_us() else nullcontext():
            pkgutil.resolve_name(f"{__package__}.{_FUNCTIONS.get(job, f'{job}.{job}')}")(run, *arguments)

    launching = needs_launcher(nproc)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Each lost connection would print a C++ stack.
    with exporting(recipe.name, job, for_ranks=launching), signals.handled(recipe.cluster.grace_seconds):
        if launching:
            with signals.deferred():
                from stillhouse.ranks.launch import launch

            sys.exit(launch(__package__, sys.argv[1:], nproc, recipe.cluster.grace_seconds))
        elif is_one_of_several():
            with signals.deferred():
                from stillhouse.ranks.member import work_in_team

            work_in_team(job, work, recipe.cluster.peer_timeout_seconds)
        else:
            work()


def load_libraries() -> None:
    """Import torch and transformers, and set them up for a process that is ours alone."""
    atexit.register(_close_the_log)  # Before the libraries register theirs, so it runs after them.
    gc.disable()  # What the imports make lives for good, so searching it for garbage only slows the start.
    with signals.deferred():  # An exception inside torch's import can abort the process.
        import stillhouse.runs.run  # noqa: F401
        from stillhouse.models.hardware import tune_process
        from stillhouse.models.loading import quieten_libraries

    gc.freeze()
    gc.enable()
    quieten_libraries()
    tune_process()


def _close_the_log() -> None:
    """As the interpreter ends, Triton would report its frozen objects as leaks. Collecting them takes seconds."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def open_run(recipe: Recipe, team: "Team | None" = None) -> "Run":
    load_libraries()
    from stillhouse.runs.run import Run

    return Run(recipe, team)
