"""The arithmetic that training asks of a model, for MFU. Cached and recomputed work is not counted."""

from torch import nn

from stillhouse.models.features import is_trainable
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence


def training_flops(model: Model, sequences: list[Sequence], tiles_encoded: int) -> float:
    """Of one forward and backward pass, in which the frozen stages encoded `tiles_encoded` tiles."""
    config = model.renderer.family.config.get_text_config()
    total = _products(model.decoder, backward=True) * sum(map(len, sequences))
    total += _products(model.head, backward=True) * sum(len(sequence.scored) for sequence in sequences)
    # Two products over half of the square, and twice that going back.
    total += 6 * config.num_hidden_layers * config.hidden_size * sum(len(sequence) ** 2 for sequence in sequences)

    stages = [*model.features.frozen, *model.features.live]
    image_tokens = sum(len(slots.positions) for sequence in sequences for slots in sequence.slots)
    for stage in stages:
        live = stage in model.features.live
        attention = 4 * stage.attention_width * stage.tokens_per_tile * (3 if live else 1)
        tiles = image_tokens // stages[-1].tokens_per_tile if live else tiles_encoded
        total += tiles * stage.tokens_per_tile * (_products(stage.module, backward=live) + attention)
    return total


def _products(module: nn.Module, backward: bool) -> int:
    """For one position: once forward, once more for the input's gradient, once more for the weight's."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return sum(2 * layer.weight.numel() * (1 + backward + is_trainable(layer)) for layer in layers)
