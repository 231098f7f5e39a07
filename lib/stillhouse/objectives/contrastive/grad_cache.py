"""Vectors with gradients for more sequences than one pass holds (Gao and others, 2021)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stillhouse.models.embedding import pooled
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence


@contextmanager
def cached_vectors(model: Model, groups: list[list[Sequence]]) -> Iterator[Tensor]:
    """A leaf with a row for each sequence. When the block ends, its gradient is carried into the weights.

    The last group's pass is kept, and each of the others runs again with the same dropout. So a step that fits
    in one group costs one pass. All ranks enter together, also those without a group.
    """
    *earlier, last = groups or [[]]
    seeds = torch.randint(1 << 62, (len(earlier) + 1,)).tolist()

    def first_pass() -> list[Tensor]:
        packs, vectors = model.packed([*earlier, last or [model.filler]]), []
        with torch.no_grad():
            for seed, pack in zip(seeds[:-1], packs, strict=False):
                torch.manual_seed(seed)
                vectors.append(pooled(model, pack))
            model.placement.even_out(model)
        torch.manual_seed(seeds[-1])
        return [*vectors, pooled(model, next(packs))[: len(last)]]

    with model.sight.kept(bool(earlier)), model.hearing.kept(bool(earlier)):
        *detached, live = model.placement.apart(first_pass, gathered=False)
        leaf = torch.cat([*detached, live.detach()]).requires_grad_()
        again = model.packed(earlier)
        yield leaf
        assert leaf.grad is not None
        *gradients, of_last = leaf.grad.split([*map(len, earlier), len(last)])
        _backward(live, of_last)
        for seed, pack, gradient in zip(seeds, again, gradients, strict=False):
            torch.manual_seed(seed)
            _backward(pooled(model, pack), gradient)


def _backward(vectors: Tensor, gradient: Tensor) -> None:
    if vectors.requires_grad:  # They do not for text alone, when only the image side trains.
        vectors.backward(gradient)
