"""Preflight: everything that can be known about a run without loading weights."""

import uuid
from itertools import groupby

from rich.filesize import decimal
from rich.text import Text

from stillhouse.data.mixing import Mixture
from stillhouse.data.statistics import Statistics
from stillhouse.engine.loop import plan_steps
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Sequence
from stillhouse.objectives.distill.teacher import teacher_sequence, temperatures
from stillhouse.runs.run import Run
from stillhouse.telemetry import printable
from stillhouse.traces.shard import estimated_bytes
from stillhouse_jobs.data_report import report_data
from stillhouse_jobs.output import console, say


def check(run: Run) -> None:
    probe = run.store / f"index/probe-{uuid.uuid4().hex}"
    probe.write(b"")
    probe.delete()
    say(f"Store: {run.store} can be written.")
    models = {"Model": run.origin} | ({"Teacher": run.teacher} if run.distill else {})
    for title, model in models.items():
        revision = f" at {model.files.revision}" if model.files.revision else ""
        say(f"{title}: {model.files.path}{revision}, for up to {model.renderer.context_length:,} tokens.")
        say(f"  Its {model.require_matching_weights():,} tensors match the model. {model}.")

    statistics = report_data(run)
    run.require_unchanged()
    _estimate(run, statistics)

    sample = next(run.train_data.read())[1][0]
    sequence = run.origin.renderer.render(sample.student_view())
    say(f"\n{sample.origin}. Supervised tokens are between ⟦ and ⟧.")
    _show("The student sees", run.origin.renderer, sequence)
    if run.distill and sample.has_hints:
        teacher = run.teacher.renderer
        _show("The teacher sees", teacher, teacher_sequence(teacher, run.distill, sample, sequence))
    say("Ready to run.")


def _estimate(run: Run, statistics: Statistics) -> None:
    plan, steps = plan_steps(run.recipe, run.train_data)
    say(f"\nPlan: {steps:,} steps, {plan.steps_per_epoch:,} to an epoch.")
    if isinstance(plan, Mixture):
        names = {segment.file.key: segment.source for segment in run.train_data.segments}.values()
        for name, quota in zip(names, plan.quotas, strict=True):
            say(f"  An epoch takes {quota:,} rows from {name} ({quota / sum(plan.quotas):.1%}).")
    if run.distill:
        tokens = sum(figures.supervised for figures in statistics.sources.values())
        shape = run.distill.top_k, len(temperatures(run.distill))
        size = estimated_bytes(len(run.train_data.blocks), len(run.train_data), tokens, *shape)
        say(f"Traces: up to about {decimal(size)}.")


def _show(title: str, renderer: Renderer, sequence: Sequence) -> None:
    targets, image = set(sequence.scored + 1), renderer.family.image_token
    text = Text()
    runs = groupby(enumerate(sequence.ids), lambda item: (item[0] in targets, item[1] == image))
    for (supervised, is_image), items in runs:
        ids = [token for _, token in items]
        words = printable(renderer.decode(ids[:1] if is_image else ids, special_tokens=True))
        if is_image:
            text.append(f"{words}*{len(ids)}", style="dim")
        else:
            text.append(f"⟦{words}⟧" if supervised else words, style="bold green" if supervised else None)
    say(f"\n{title} {len(sequence.ids):,} tokens:")
    console.print(text, soft_wrap=True)
