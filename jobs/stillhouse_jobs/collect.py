"""The collect job: the teacher scores every training row, one shard for each block."""

from stillhouse.background import prefetch
from stillhouse.data.index import Failure
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.objectives.distill.teacher import Collector
from stillhouse.runs.run import Run
from stillhouse.runs.skipped import is_over_budget
from stillhouse.telemetry import log, progress, warn


def collect(run: Run) -> None:
    if not run.distill:
        log(f"Nothing to collect: objective.kind {run.recipe.objective.kind} has no teacher.")
        return
    data, archive = run.usable(run.train_data), run.archive
    if run.teacher is run.student and not any(block.hinted for block in data.blocks):
        warn("No row has teacher_images or teacher_text, so the teacher is only the student before training.")

    finished = archive.finished(data)
    failures = archive.failures(finished)
    done = sum(block.usable for block in data.blocks if block.digest in finished)
    if done == len(data):
        log(f"Nothing to collect: all {done:,} rows are in {archive.place}.")
    else:
        log(f"Collecting {len(data) - done:,} of {len(data):,} rows into {archive.place}.")
        archive.describe()
        with out_of_memory_advice("The teacher needs a larger device."):
            teacher = run.teacher.load(run.precision, run.cache, run.recipe.train.micro_batch_tokens)
        collector = Collector(teacher, run.distill)
        with progress("Collecting", len(data), done) as advance:
            for block, samples in prefetch(data.read(lambda block: block.digest not in finished)):
                traces, failed = [], []
                for result in collector.collect(samples):
                    if isinstance(result, Failure):
                        failed.append(result)
                    else:
                        traces.append(result)
                    advance(1)
                if failed:
                    failures[block.digest] = failed
                    # Stopping before the write leaves these rows to be tried again.
                    if is_over_budget(data.without(failures), run.recipe.data.failure_budget):
                        break
                archive.write(block, traces, failed)
                done += len(samples)
                run.folder.note_progress("collect", done, len(data), traces=archive.place.below(run.store))

    run.usable(data.without(failures))
    run.folder.note_progress("collect", len(data), len(data), traces=archive.place.below(run.store))
