"""A run's sources as a data set, with every row judged by the models that will read it."""

from operator import or_
from typing import TYPE_CHECKING

from stillhouse.data.dataset import Dataset
from stillhouse.data.facts import Size
from stillhouse.data.files import Reading
from stillhouse.data.index import Inspector, Shelf
from stillhouse.data.sample import Sample
from stillhouse.data.web import Web
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.models.loading import Pretrained
from stillhouse.models.policy.slots import prompt_of
from stillhouse.recipe.data import TRACKS, Source
from stillhouse.recipe.objectives import OnPolicy, Taught
from stillhouse.runs.pairs import pair_inspector

if TYPE_CHECKING:
    from stillhouse.runs.run import Run


def scan(run: "Run", key: str, sources: tuple[Source, ...], model: Pretrained, taught: Taught | None) -> Dataset:
    data = run.recipe.data
    sources = tuple(_completed(run, source, f"{key}.{number}", model) for number, source in enumerate(sources))
    if run.contrastive:
        inspector = pair_inspector(model.renderer, run.embedding_from(model), data.max_length)
    else:
        inspector = _inspector(run, model, taught)
    shelf, web = Shelf(run.store / "index/data", is_fresh=not run.team.leads), Web(data.web_hosts, run.store / "web")
    # On-policy training needs no answers, but held-out rows do.
    answers = key != "data.train" or bool(data.eval_share) or not isinstance(taught, OnPolicy)
    horizon = run.action.longest_horizon if run.action else 0
    reading = Reading(taught is not None, web, answers, model.channels, horizon)
    with run.team.leader_first():
        return Dataset.scan(key, sources, reading, inspector, shelf)


def _completed(run: "Run", source: Source, key: str, model: Pretrained) -> Source:
    """With what the rest of the recipe says about it."""
    settings = {name: getattr(source, name) or getattr(run.recipe.data, name) for name in ("track", "audio_seconds")}
    if TRACKS.index(track := settings["track"] or "vision_only") > model.channels:
        raise InputError(
            f"{key} has the track {track}, and the model has only {TRACKS[model.channels]}. "
            "For a model without ears of its own, model.audio.channels chooses mono or stereo."
        )
    return source.model_copy(update=settings | ({"format": "pairs"} if run.contrastive else {}))


def _inspector(run: "Run", model: Pretrained, taught: Taught | None) -> Inspector:
    limit, teacher = run.recipe.data.max_length, run.teacher.renderer if taught else None

    def inspect(sample: Sample) -> Size:
        if sample.motion:
            prompt = prompt_of(model.renderer, sample, limit)
            return Size(len(prompt), 0, *prompt.embeddings)
        sequence = model.renderer.render(sample.student_view(), limit)
        hinted = run.as_teacher_sees(sample, sequence) if taught else sequence
        return Size(len(sequence.ids), len(sequence.scored), *map(or_, hinted.embeddings, sequence.embeddings))

    limits = [(r.fingerprint, r.context_length) for r in (model.renderer, teacher) if r]
    wording = taught and (run.distill is None, taught.intro, taught.transition)
    return Inspector(digest(limits, limit, wording), inspect)
