"""One step's loss and gradients, through the library."""

import torch

from stillhouse.engine.gradients import accumulate
from stillhouse_jobs.train import objective_for


def samples_of(run):
    return list(run.train_data.samples())


def load(run):
    model = run.student.load_trainable(run.precision, run.cache, run.recipe)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.trainable.items():
        if "lora_B" in name:  # While these are zero, the other half of each adapter has no gradient.
            weight.detach().copy_(torch.empty(weight.shape).normal_(std=0.02, generator=generator))
    return model


def one_step(run, model=None):
    model = model or load(run)
    model.network.zero_grad()
    step = objective_for(run, model).prepare(samples := samples_of(run))
    step = step.roll_out([(1, place) for place in range(len(samples))]) if step.roll_out else step
    counts = {name: max(1, sum(term.counts)) for name, term in step.terms.items()}
    losses = {name: sums.sum() / counts[name] for name, sums in accumulate(step, counts, torch.Tensor.backward).items()}
    losses["loss"] = sum(term.weight * losses[name] for name, term in step.terms.items())
    return losses, {name: weight.grad for name, weight in model.trainable.items()}


def gradients_of(network):
    return {name: weight.grad for name, weight in network.named_parameters() if weight.requires_grad}


def relative_error(ours, theirs):
    """Over all gradients together."""
    assert ours.keys() == theirs.keys()
    ours, theirs = (torch.cat([side[name].flatten() for name in sorted(side)]) for side in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def assert_same_gradients(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)
    assert relative_error(ours, theirs) < 2e-5
