"""A robot's actions by flow matching or as tokens, beside ordinary rows of text."""

from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stillhouse.data.sample import Sample
from stillhouse.digests import digest
from stillhouse.engine.objective import BySample, Key, Losses, Objective, Packs, Step, Term
from stillhouse.models.model import Model
from stillhouse.models.pack import Pack
from stillhouse.models.policy.routing import router_of
from stillhouse.models.policy.slots import (
    NO_TARGET,
    Suffix,
    followed_by,
    lesson,
    prompt_of,
    token_accuracies,
    token_hits,
)
from stillhouse.models.sequence import Sequence
from stillhouse.objectives.sft import cross_entropies


class ActionObjective(Objective):
    def __init__(self, model: Model, seed: int) -> None:
        super().__init__(model)
        self._seed, self._router = seed, router_of(model)
        self._design, self._settings = self._router.design, self._router.design.settings

    def reads(self, sample: Sample) -> list[Sequence]:
        """The slots' number does not depend on the noise, so the pictures can be loaded before that is drawn."""
        if not sample.motion:
            return super().reads(sample)
        shape = lesson(self._design, sample.motion, np.random.RandomState(0))
        return [followed_by(prompt_of(self._model.renderer, sample), shape)]

    def prepare(self, samples: list[Sample]) -> Step:
        robots, texts = (
            Packs(self._model, [self.reads(sample)[0] for sample in samples if bool(sample.motion) == moves])
            for moves in (True, False)
        )
        return Step.later(partial(self._step, samples, robots, texts))

    def _step(self, samples: list[Sample], robots: Packs, texts: Packs, keys: list[Key]) -> Step:
        model, router, suffixes = self._model, self._router, {}
        for number, (sample, key) in enumerate(zip(samples, keys, strict=True)):
            if sample.motion:
                numbers = np.random.RandomState(divmod(int(digest(self._seed, key)[:16], 16), 2**32))
                suffixes[number] = lesson(self._design, sample.motion, numbers)
        of_text = BySample(model, texts.sequences, [n for n in range(len(samples)) if n not in suffixes], len(samples))
        counts = {name: [0] * len(samples) for name in ("flow", "action_ce")}
        for number, suffix in suffixes.items():
            counts["flow"][number] = int(np.isfinite(suffix.noisy.velocities).sum()) if suffix.noisy else 0
            counts["action_ce"][number] = int((suffix.tokens.targets != NO_TARGET).sum())
        terms = {name: Term(counts[name], weight) for name, weight in self._settings.weights.items()}
        terms["ce"] = Term(of_text.counts, self._settings.ce_weight)
        slots = sum(len(sequence.scored) for sequence in robots.sequences)
        means = {"expert_flops": (float(slots * router.flops), int(model.placement.rank == 0))}

        def losses() -> Losses:
            waiting, hits = iter(suffixes.items()), np.zeros((2, getattr(router.expert, "levels", 0)))
            for pack in robots:
                yield self._sums(pack, dict(islice(waiting, len(pack.sequences))), len(samples), hits)
            yield from cross_entropies(model, texts, of_text)
            means.update(token_accuracies(hits))

        sequences, more = robots.sequences + texts.sequences, slots * (router.flops - router.flops_saved)
        return Step(terms, sequences, losses, means=means, more_flops=more)

    def _sums(self, pack: Pack, suffixes: dict[int, Suffix], samples: int, hits: np.ndarray) -> dict[str, Tensor]:
        put, outputs, sums = self._model.put, self._router.outputs(pack, list(suffixes.values())), {}

        def by_sample(values: Tensor, sizes: list[int]) -> Tensor:
            return values.new_zeros(samples).index_add(
                0, put(torch.from_numpy(np.repeat(list(suffixes), sizes))), values
            )

        if outputs.velocities is not None:
            wanted = [s.noisy.velocities.reshape(-1, outputs.velocities.shape[1]) for s in suffixes.values() if s.noisy]
            targets = put(torch.from_numpy(np.concatenate(wanted)))
            errors = (outputs.velocities - targets.nan_to_num()).square() * targets.isfinite()
            sums["flow"] = by_sample(errors.sum(-1), list(map(len, wanted)))
        if outputs.logits is not None:
            tokens = [suffix.tokens for suffix in suffixes.values()]
            targets = put(torch.from_numpy(np.concatenate([each.targets for each in tokens])))
            sums["action_ce"] = by_sample(
                cross_entropy(outputs.logits, targets, reduction="none"), [len(each.targets) for each in tokens]
            )
            hits += token_hits(outputs.logits, targets, hits.shape[1])
        return sums
