"""The memory and the cache that a model needs, from its structure alone."""

import torch
from torch import nn

from stillhouse.data.statistics import Statistics
from stillhouse.models.family import Family, Network
from stillhouse.models.senses import hearing, sight

_BYTES_TO_TRAIN = 18
"""For each trainable parameter: weight, gradient and two moments in float32, and a 16-bit copy."""


def state_bytes(network: Network, dtype: torch.dtype) -> int:
    return sum(p.numel() * (_BYTES_TO_TRAIN if p.requires_grad else dtype.itemsize) for p in network.parameters())


def activations_per_token(family: Family, decoder: nn.Module) -> int:
    """The values that a training pass keeps."""
    hidden, layers = family.text_config.hidden_size, family.layers(decoder)
    width = 20 * hidden + 4 * (getattr(family.text_config, "intermediate_size", None) or 4 * hidden)
    recomputed = sum(bool(layer.gradient_checkpointing) for layer in layers)
    return max(1, min(len(layers), len(layers) - recomputed + 2)) * width + recomputed * hidden


def cached_values(family: Family, network: Network, data: Statistics) -> int:
    pictures, clips = (sense(family, network).frozen[-1:] for sense in (sight, hearing))
    seen = sum(int(data.embeddings("picture").sum()) * stage.values_per_tile for stage in pictures)
    return seen // family.slots_per_tile + sum(int(data.embeddings("clip").sum()) * s.values_per_tile for s in clips)
