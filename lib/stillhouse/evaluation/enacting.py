"""A policy on held-out rows of robot data."""

import numpy as np
import torch

from stillhouse.data.sample import Sample
from stillhouse.evaluation.results import Acted
from stillhouse.models.model import Model
from stillhouse.models.policy.acting import act
from stillhouse.models.policy.routing import router_of
from stillhouse.models.policy.slots import followed_by, lesson, prompt_of, token_accuracies, token_hits


def enact(model: Model, samples: list[Sample], batch_size: int) -> list[Acted]:
    fleet, batches = router_of(model).design.fleet, range(0, len(samples), batch_size)
    chunks = [chunk for start in batches for chunk in act(model, samples[start : start + batch_size])]
    means = [fleet.member(sample.motion.robot).action.mean for sample in samples if sample.motion]
    rows = zip(chunks, means, _accuracies(model, samples), strict=True)
    return [Acted(chunk.astype(str).astype(float).tolist(), mean, sums) for chunk, mean, sums in rows]


def _accuracies(model: Model, samples: list[Sample]) -> list[dict[str, tuple[float, int]]]:
    """FAST's tokens each after the true ones before it, and codes with all of them hidden."""
    router, accuracies = router_of(model), list[dict[str, tuple[float, int]]]()
    if "action_ce" not in router.design.settings.weights:
        return [{} for _ in samples]
    suffixes = [lesson(router.design, sample.motion, None) for sample in samples if sample.motion]
    prompts = (prompt_of(model.renderer, sample) for sample in samples)
    for pack in model.packs(list(map(followed_by, prompts, suffixes))):
        own = suffixes[len(accuracies) :][: len(pack.sequences)]
        logits, start = router.outputs(pack, own).logits, 0
        for targets in (model.put(torch.from_numpy(suffix.tokens.targets)) for suffix in own):
            hits = np.zeros((2, 0), np.int64)
            if logits is not None and len(targets):
                hits = token_hits(logits[start : (start := start + len(targets))], targets, router.expert.levels)
            accuracies.append(token_accuracies(hits))
    return accuracies
