"""The memory and the cache that a model needs, from its structure alone."""

import torch
from torch import nn

from stillhouse.models.family import Family, Network
from stillhouse.models.features import split_stages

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


def cached_values(family: Family, network: Network, image_tokens: int) -> int:
    """For pictures with that many tokens together."""
    frozen, _ = split_stages(family, network)
    return image_tokens * frozen[-1].values_per_tile // family.slots_per_tile if frozen else 0
