"""One step's gradient. Counts span the whole step on all ranks, so its split cannot change the result."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from stillhouse.engine.objective import Step
from stillhouse.engine.optimizer import Optimizer
from stillhouse.engine.spread import AbandonedError, Spread
from stillhouse.models.model import Model
from stillhouse.ranks import signals
from stillhouse.telemetry import warn

Sums = dict[str, NDArray[np.float64]]
"""Of each term, for each of this rank's samples."""


def accumulate(step: Step, counts: dict[str, float], backward: Callable[[torch.Tensor], None]) -> Sums:
    totals: dict[str, torch.Tensor] = {}
    for sums in step.losses():
        loss = torch.stack([step.terms[name].weight * sums[name].sum() / max(1, counts[name]) for name in sums]).sum()
        if loss.requires_grad:  # It does not for text alone, when only the image side trains.
            backward(loss)
        totals |= {name: totals.get(name, 0) + values.detach() for name, values in sums.items()}
    nothing = {name: torch.zeros(len(term.counts)) for name, term in step.terms.items()}
    return {name: values.cpu().double().numpy() for name, values in (nothing | totals).items()}


class Gradients:
    def __init__(self, model: Model, spread: Spread, optimizer: Optimizer) -> None:
        self._model, self._spread, self._optimizer = model, spread, optimizer

    def compute(self, step: Step) -> Sums:
        """Leaves the gradient over all ranks on the weights, or raises `AbandonedError` on all ranks."""
        group, terms = self._spread.group, step.terms
        *totals, stopping = group.table([*(sum(term.counts) for term in terms.values()), signals.requested()]).sum(0)
        if stopping:
            raise AbandonedError
        try:
            sums = self._within_memory(step, dict(zip(terms, map(float, totals), strict=True)))
            self._spread.even_out(self._model)
        except AbandonedError:
            sums = None
        if group.any(sums is None) or sums is None:
            raise AbandonedError
        self._spread.sum_gradients()
        return sums

    def _within_memory(self, step: Step, counts: dict[str, float]) -> Sums:
        """Starting over in smaller packs is safe unless other ranks are waiting inside the same pass."""
        model = self._model
        while True:
            try:
                return accumulate(step, counts, self._optimizer.backward)
            except torch.OutOfMemoryError:
                costs = list(map(model.cost, step.sequences))
                is_awaited = self._spread.in_lockstep or (step.is_collective and self._spread.group.size > 1)
                if is_awaited or len(costs) < 2 or model.pack_tokens < 2 * min(costs):
                    raise
            # Outside the handler, the tensors that the traceback held are free.
            self._spread.clear_gradients(model)
            model.pack_tokens = min(model.pack_tokens, sum(costs)) // 2
            warn(f"Out of memory. Going on with train.micro_batch_tokens at {model.pack_tokens:,}.", on_any_rank=True)
