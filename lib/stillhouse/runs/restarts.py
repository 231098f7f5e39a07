"""The end of a restart loop. A controller recreates an interrupted pod without limit, even one that always dies."""

from collections.abc import Iterator
from contextlib import contextmanager

from stillhouse.engine.commits import committed_steps
from stillhouse.errors import StillhouseError
from stillhouse.runs.run import Run
from stillhouse.store import read_document, write_document
from stillhouse.telemetry import metrics


@contextmanager
def counting_restarts(run: Run, job: str) -> Iterator[None]:
    folder = run.folder
    if not run.team.leads:
        yield
        return
    place = folder.progress(f"{job}-attempts")
    collected = read_document(folder.progress("collect")) or {}
    mark = [collected.get("done"), committed_steps(folder.checkpoints)[-1:], sum(1 for _ in folder.results.list())]
    before = read_document(place) or {"attempts": 0, "idle": 0, "mark": None}
    attempts, idle = before["attempts"] + 1, before["idle"] + 1 if before["mark"] == mark else 0
    metrics.put("restarts", attempts - 1)
    write_document(place, {"attempts": attempts, "idle": idle, "mark": mark})
    try:
        if idle > run.recipe.cluster.max_idle_restarts:
            raise StillhouseError(
                f"{job} was interrupted {idle} times in a row without storing any progress. Look at the earlier "
                "pods' logs; if they ran out of memory, raise cluster.memory. Then submit it again."
            )
        yield
    except StillhouseError as error:
        if error.exit_code < 128:
            place.delete()
        raise
    place.delete()
