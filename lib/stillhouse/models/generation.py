"""The one sampler, for evaluation and for on-policy training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from stillhouse.models.decoding import decode
from stillhouse.models.model import Model
from stillhouse.models.pack import split_evenly
from stillhouse.models.padded import PaddedModel
from stillhouse.models.sequence import Sequence
from stillhouse.models.writing import Completion, Sampling, Writer

_PACKS_IN_A_BATCH = 16
"""Bounds the key-value cache when prompts are long."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence
    """From `Sequence.prompt`."""
    max_new_tokens: int
    seeds: tuple[int, ...] = (0,)
    """One for each completion, below 2**63. All requests of a call have equally many."""


def generate(model: Model, prompts: list[Sequence], max_new_tokens: int, min_new_tokens: int = 0) -> list[Completion]:
    """Greedily."""
    return sample(model, [Request(prompt, max_new_tokens) for prompt in prompts], Sampling(min_new_tokens))


@torch.no_grad()
def sample(model: Model, requests: list[Request], sampling: Sampling) -> list[Completion]:
    """Each request's completions, one after the other. What is drawn does not depend on the other requests."""
    completions = list(_in_batches(model, requests, sampling))
    singles = (replace(request, seeds=(seed,)) for request in requests for seed in request.seeds)
    reopened = {
        number: sequel
        for number, (request, completion) in enumerate(zip(singles, completions, strict=True))
        if (sequel := _sequel(model, request, completion))
    }
    rests = _in_batches(model, list(reopened.values()), replace(sampling, min_new_tokens=0, attempts=1))
    for number, rest in zip(reopened, rests, strict=True):
        first = completions[number]
        completions[number] = Completion(first.ids + rest.ids, rest.end, first.entropy + rest.entropy)
    return completions


def _in_batches(model: Model, requests: list[Request], sampling: Sampling) -> Iterator[Completion]:
    for batch in split_evenly(requests, lambda r: len(r.prompt) * len(r.seeds), _PACKS_IN_A_BATCH * model.pack_tokens):
        room = [min(r.max_new_tokens, model.renderer.context_length - len(r.prompt)) for r in batch for _ in r.seeds]
        writer = Writer(model, sampling, room, [seed for request in batch for seed in request.seeds])
        if isinstance(model, PaddedModel):
            model.complete([request.prompt for request in batch for _ in request.seeds], writer)
        else:
            decode(model, [request.prompt for request in batch], writer)
        yield from writer.completions


def _sequel(model: Model, request: Request, completion: Completion) -> Request | None:
    opening = completion.finished and model.renderer.family.reopening(model.renderer.decode(completion.ids, True))
    if not opening:
        return None
    prompt, left = request.prompt.followed_by(completion.tokens + opening), request.max_new_tokens - len(completion.ids)
    return Request(prompt, left, (request.seeds[0] + 2**63,)) if len(prompt) < model.renderer.context_length else None
