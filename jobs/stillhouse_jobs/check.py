"""Preflight: everything that can be known about a run without loading weights."""

import uuid
from itertools import groupby

from rich.text import Text

from stillhouse.data.sample import Sample
from stillhouse.models.embedding import render_item
from stillhouse.models.policy.expert import Design
from stillhouse.models.policy.slots import prompt_of
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Indices
from stillhouse.runs.run import Run
from stillhouse.telemetry import printable
from stillhouse_jobs.data_report import report_data
from stillhouse_jobs.estimates import report_estimates
from stillhouse_jobs.output import console, say


def check(run: Run) -> None:
    probe = run.store / f"index/probe-{uuid.uuid4().hex}"
    probe.write(b"")
    probe.delete()
    say(f"Store: {run.store} can be written.")
    models = {"Model": run.origin} | ({"Teacher": run.teacher} if run.taught else {})
    for title, model in models.items():
        revision = f" at {model.files.revision}" if model.files.revision else ""
        say(f"{title}: {model.files.path}{revision}, for up to {model.renderer.context_length:,} tokens.")
        say(f"  Its {model.require_matching_weights():,} tensors match the model. {model}.")

    statistics = report_data(run)
    run.history.require_unchanged()
    run.require_something_to_learn()
    design = Design(settings=run.action, fleet=run.robots.fit()) if run.action else None
    report_estimates(run, run.as_policy(design) if design else run.origin, statistics)

    sample, renderer = next(run.train_data.samples()), run.origin.renderer
    if run.contrastive:
        say(f"\n{sample.origin}. Pooled tokens are between ⟦ and ⟧.")
        for item in sample.turns[:3]:
            sequence = render_item(renderer, run.embedding, item)
            _show(f"The {item.role} is", renderer, sequence.ids[:-1], sequence.scored)
    elif design and sample.motion:
        _show_robots(run, design, sample)
    else:
        _show_conversation(run, sample)
    say("Ready to run.")


def _show_robots(run: Run, design: Design, sample: Sample) -> None:
    for name, member in design.fleet.robots.items():
        say(f"\n{name} has {member.body}.")
    prompt = prompt_of(run.origin.renderer, sample)
    _show(
        f"{sample.origin}. Before its state and its slots, the policy sees",
        run.origin.renderer,
        prompt.ids[:-1],
        prompt.scored[:0],
    )


def _show_conversation(run: Run, sample: Sample) -> None:
    sequence = run.origin.renderer.render(sample.student_view())
    say(f"\n{sample.origin}. Supervised tokens are between ⟦ and ⟧.")
    if run.recipe.objective.kind == "on_policy":
        say("On-policy, what the student draws takes their place.")
    _show("The student sees", run.origin.renderer, sequence.ids, sequence.scored + 1)
    if run.taught and sample.has_hints:
        hinted = run.as_teacher_sees(sample, sequence)
        _show("The teacher sees", run.teacher.renderer, hinted.ids, hinted.scored + 1)


def _show(title: str, renderer: Renderer, tokens: Indices, marked: Indices) -> None:
    targets, slots = set(marked), renderer.slot_names
    text = Text()
    runs = groupby(enumerate(tokens), lambda item: (item[0] in targets, slots.get(item[1])))
    for (supervised, slot), items in runs:
        ids = [token for _, token in items]
        if slot:
            text.append(f"{printable(slot)}*{len(ids)}", style="dim")
        else:
            words = printable(renderer.decode(ids, special_tokens=True))
            text.append(f"⟦{words}⟧" if supervised else words, style="bold green" if supervised else None)
    say(f"\n{title} {len(tokens):,} tokens:")
    console.print(text, soft_wrap=True)
