"""Which way to spread a model over the ranks."""

import torch

from stillhouse.engine.spread import Replicated, Spread
from stillhouse.errors import InputError
from stillhouse.models.estimates import state_bytes
from stillhouse.models.family import Network
from stillhouse.models.hardware import memory_for_each, pick_device
from stillhouse.ranks.group import Group, start_collectives
from stillhouse.ranks.team import Team
from stillhouse.recipe.train import Parallelism, Train

_SHARE_FOR_STATE = 0.6
"""Of a device's memory. Activations need the rest."""


def by_size(state_bytes: int, memory: int, node_ranks: int, ranks: int) -> Parallelism:
    """The least sharding that fits. Within a node, its traffic stays on the fast links."""
    room = _SHARE_FOR_STATE * memory
    if state_bytes <= room:
        return "replicated"
    return "hybrid" if node_ranks < ranks and state_bytes <= room * node_ranks else "sharded"


def choose_spread(team: Team, settings: Train, network: Network, dtype: torch.dtype) -> Spread:
    device, on_host = pick_device(), settings.optimizer == "host_adamw"
    if team.size > 1 or on_host:
        start_collectives(team, device)
    group = Group(team)
    node_sizes = set(team.gather(team.local_size))
    node_ranks = team.local_size if len(node_sizes) == 1 else team.size

    kind = settings.parallelism
    if kind == "hybrid" and len(node_sizes) > 1:
        raise InputError("train.parallelism: hybrid needs the same number of ranks on every node.")
    if kind == "auto":
        memory = min(team.gather(memory_for_each(device, team.local_size)))
        kind = "sharded" if on_host else by_size(state_bytes(network, dtype), memory, node_ranks, team.size)
    shards = {"replicated": 1, "hybrid": node_ranks, "sharded": team.size}[kind]
    if shards > 1 or on_host:
        from stillhouse.engine.sharding import Sharded

        return Sharded(device, group, shards, on_host)
    return Replicated(device, group) if team.size > 1 else Spread(device, group)
