"""The arithmetic that training asks of a model, for MFU. Cached and recomputed work is not counted."""

from torch import nn

from stillhouse.models.family import Stage
from stillhouse.models.features import is_trainable
from stillhouse.models.model import Model
from stillhouse.models.sequence import Sequence


class Flops:
    def __init__(self, model: Model) -> None:
        config = model.renderer.family.config.get_text_config()
        self._token = _products(model.decoder, backward=True)
        self._scored = _products(model.head, backward=True)
        # Two products over half of the square, and twice that going back.
        self._pair = 6 * config.num_hidden_layers * config.hidden_size
        self._frozen_tile = sum(_tile(stage, backward=False) for stage in model.features.frozen)
        self._live_tile = sum(_tile(stage, backward=True) for stage in model.features.live)

    def of(self, sequences: list[Sequence], tiles_encoded: int, tiles_live: int) -> int:
        """One forward and backward pass, with the tiles that went through the frozen and the other stages."""
        text = sum(len(s) * (self._token + len(s) * self._pair) + len(s.scored) * self._scored for s in sequences)
        return text + tiles_encoded * self._frozen_tile + tiles_live * self._live_tile


def _tile(stage: Stage, backward: bool) -> int:
    attention = 4 * stage.attention_width * stage.tokens_per_tile * (3 if backward else 1)
    return stage.tokens_per_tile * (_products(stage.module, backward) + attention)


def _products(module: nn.Module, backward: bool) -> int:
    """For one position: once forward, once more for the input's gradient, once more for the weight's."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return sum(2 * layer.weight.numel() * (1 + backward + is_trainable(layer)) for layer in layers)
