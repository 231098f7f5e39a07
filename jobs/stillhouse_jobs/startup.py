"""From a command to a running job: in this process, as a launcher of ranks, or as one of those ranks."""

import gc
import pkgutil
import sys
from typing import TYPE_CHECKING

from stillhouse.ranks.environment import is_one_of_several, needs_launcher
from stillhouse.recipe import Recipe

if TYPE_CHECKING:
    from stillhouse.ranks.team import Team
    from stillhouse.runs.run import Run


def start(job: str, recipe: Recipe, nproc: str | None, *arguments: object) -> None:
    """`job` names a function in this package, which takes a `Run` and the arguments."""

    def work(team: "Team | None" = None) -> None:
        run = open_run(recipe, team)
        pkgutil.resolve_name(f"{__package__}.{job}")(run, *arguments)

    if needs_launcher(nproc):
        from stillhouse.ranks.launch import launch

        sys.exit(launch(__package__, sys.argv[1:], nproc, recipe.cluster.grace_seconds))
    elif is_one_of_several():
        from stillhouse.ranks.member import work_in_team

        work_in_team(work, recipe.cluster.peer_timeout_seconds)
    else:
        work()


def open_run(recipe: Recipe, team: "Team | None" = None) -> "Run":
    gc.disable()  # What the imports make lives for good, so searching it for garbage only slows the start.
    from stillhouse.models.hardware import tune_process
    from stillhouse.models.loading import quieten_libraries
    from stillhouse.runs.run import Run

    gc.freeze()
    gc.enable()
    quieten_libraries()
    tune_process()
    return Run(recipe, team)
