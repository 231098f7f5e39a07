"""What `check` expects a run to need: steps, storage and memory."""

import torch
from rich.filesize import decimal

from stillhouse.data.mixing import Mixture
from stillhouse.data.statistics import Statistics
from stillhouse.engine.loop import plan_steps
from stillhouse.models.estimates import activations_per_token, cached_values, state_bytes
from stillhouse.models.loading import Pretrained
from stillhouse.objectives.distill.teacher import temperatures
from stillhouse.runs.run import Run
from stillhouse.telemetry import counted
from stillhouse.traces.shard import estimated_bytes
from stillhouse_jobs.output import say


def report_estimates(run: Run, model: Pretrained, statistics: Statistics) -> None:
    plan, steps = plan_steps(run.recipe, run.train_data)
    say(f"\nPlan: {counted(steps, 'step')}, {plan.steps_per_epoch:,} to an epoch.")
    if isinstance(plan, Mixture):
        names = {segment.file.key: segment.source for segment in run.train_data.segments}.values()
        for name, quota in zip(names, plan.quotas, strict=True):
            say(f"  An epoch takes {counted(quota, 'row')} from {name} ({quota / sum(plan.quotas):.1%}).")
    if run.distill:
        tokens = sum(figures.supervised for figures in statistics.sources.values())
        shape = run.distill.top_k, len(temperatures(run.distill))
        size = estimated_bytes(len(run.train_data.blocks), len(run.train_data), tokens, *shape)
        say(f"Traces: up to about {decimal(size)}.")
    _report_memory(run, model, statistics)


def _report_memory(run: Run, model: Pretrained, statistics: Statistics) -> None:
    """`auto` counts as bfloat16: this machine is seldom the one that trains."""
    recipe, family = run.recipe, model.family
    dtype = getattr(torch, precision := recipe.model.dtype.replace("auto", "bfloat16"))
    network = model.outline()
    model.prepare(network, recipe)
    if size := cached_values(family, network, statistics) * dtype.itemsize:
        budget = recipe.cache.gigabytes
        excess = f", of which cache.gigabytes admits {budget:g} GB" if size > budget * 1e9 else ""
        say(f"Feature cache: about {decimal(size)}{excess}.")

    state, tokens = state_bytes(network, dtype), max(statistics.longest, recipe.train.micro_batch_tokens or 0)
    activations = tokens * activations_per_token(family, family.decoder(network)) * dtype.itemsize
    say(f"Memory on a device in {precision}: about {decimal(state + activations)}.")
    say(f"  Weights and optimiser take {decimal(state)}, and a pass over {tokens:,} tokens {decimal(activations)}.")
    if (devices := recipe.cluster.nodes * recipe.cluster.gpus_per_node) > 1:
        say(f"  Sharded over {devices:,} devices, each needs about {decimal(state // devices + activations)}.")
