"""The collect job: the teacher scores every training row, one shard for each block."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import takewhile

from stillhouse.background import prefetch
from stillhouse.data.index import Block, Failure
from stillhouse.data.sample import Sample
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.objectives.distill.teacher import Collector
from stillhouse.ranks import signals
from stillhouse.runs.run import Run
from stillhouse.runs.sharing import own_blocks, pending_blocks
from stillhouse.runs.skipped import is_over_budget
from stillhouse.telemetry import log, progress, warn
from stillhouse.traces.archive import Archive
from stillhouse.traces.shard import Trace
from stillhouse_jobs.fit import fit_robots
from stillhouse_jobs.mine import mine_negatives


def collect(run: Run) -> None:
    if run.distill:
        _collect_traces(run)
    elif run.action:
        fit_robots(run)
    elif run.contrastive and run.contrastive.mine:
        mine_negatives(run, run.contrastive)
    elif run.contrastive:
        log("Nothing to collect: objective.mine asks for no hard negatives.")
    else:
        log(f"Nothing to collect: objective.kind {run.recipe.objective.kind} uses no traces.")


def _collect_traces(run: Run) -> None:
    data, archive, team = run.usable(run.train_data), run.archive, run.team
    if run.teacher is run.origin and not any(block.hinted for block in data.blocks):
        warn("No row has teacher_images or teacher_text, so the teacher is only the student before training.")

    blocks = {block.digest for block in data.blocks}
    pending = pending_blocks(team, data, archive.finished)
    failures = archive.failures(blocks - pending)
    if not pending:
        log(f"Nothing to collect: all {len(data):,} rows are in {archive.place}.")
    else:
        log(f"Collecting {data.rows_in(pending):,} of {len(data):,} rows into {archive.place}.")
        team.decide(archive.describe)
        failures |= _collect_share(run, own_blocks(team, data, pending), len(data) - data.rows_in(pending), failures)

    run.usable(data.without(failures))
    if team.leads:
        archive.drop_parts(blocks)
        run.folder.note_progress("collect", len(data), len(data), traces=archive.place.below(run.store))


def _collect_share(run: Run, mine: set[str], done: int, known: dict[str, list[Failure]]) -> dict[str, list[Failure]]:
    """Returns when every rank has done its share, with the rows that failed on any of them."""
    data, archive, team, failures = run.train_data, run.archive, run.team, dict[str, list[Failure]]()
    collector = _load_teacher(run) if mine else None
    with signals.deferred(), progress("Collecting", len(data), done) as advance:
        for block, samples in prefetch(data.read_once(mine)):
            assert collector
            traces, failed = _collect_block(collector, archive, block, samples, advance)
            if len(traces) + len(failed) < len(samples):
                archive.write_part(block, traces)
                break
            if failed:
                failures[block.digest] = failed
                # Stopping before the write leaves these rows to be tried again.
                if is_over_budget(data.without(known | failures), run.recipe.data.failure_budget):
                    run.usable(data.without(known | failures), alone=True)
            archive.write(block, traces, failed)
            total = done + team.count("collected", len(samples))
            advance(0, at_least=total)
            run.folder.note_progress("collect", total, len(data), traces=archive.place.below(run.store))
        signals.stop_together(team, "Stopped, with every finished row stored.")
        advance(0, at_least=len(data))
    listed = team.gather({block: list(map(asdict, failed)) for block, failed in failures.items()})
    return {block: [Failure(**each) for each in failed] for of_rank in listed for block, failed in of_rank.items()}


def _load_teacher(run: Run) -> Collector:
    assert run.distill
    with out_of_memory_advice("The teacher needs a larger device."):
        return Collector(run.load(run.teacher), run.distill)


def _collect_block(
    collector: Collector, archive: Archive, block: Block, samples: list[Sample], advance: Callable[[int], None]
) -> tuple[list[Trace], list[Failure]]:
    """From where an earlier attempt stopped, until the block ends or this one is asked to stop."""
    stored = archive.read_part(block)
    traces = [stored[s.origin.position] for s in takewhile(lambda s: s.origin.position in stored, samples)]
    failed = []
    advance(len(traces))
    for result in collector.collect(samples, len(traces)):
        if isinstance(result, Failure):
            failed.append(result)
        else:
            traces.append(result)
        advance(1)
        if signals.requested():
            break
    return traces, failed
