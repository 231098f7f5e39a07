"""The arithmetic that training asks of a model, for MFU. Cached and recomputed work is not counted."""

from collections import Counter

from torch import nn
from transformers.pytorch_utils import Conv1D

from stillhouse.models.family import Family, Stage, is_trainable
from stillhouse.models.sequence import Sequence


class TextFlops:
    def __init__(self, family: Family, decoder: nn.Module, head: nn.Module, backward: bool = True) -> None:
        config = family.text_config
        self._token, self._scored = products(decoder, backward), products(head, backward)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        self._widths = Counter[int | None]()
        """Of all heads in all layers, by their window."""
        for layer, kind in zip(config.per_layer_config, kinds, strict=False):
            heads = getattr(layer, "num_attention_heads", 0) * ("linear" not in kind)
            width = heads and heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
            self._widths[getattr(layer, "sliding_window", None) if "sliding" in kind else None] += width
        self._pair = 12 if backward else 4  # Two products for each pair of positions, and twice that going back.

    def of(self, sequences: list[Sequence]) -> int:
        return sum(
            len(s) * self._token + self._pairs(len(s)) * self._pair // 2 + len(s.answer) * self._scored
            for s in sequences
        )

    def _pairs(self, length: int) -> int:
        """Twice their number, times the width of all heads."""
        unseen = {window: max(0, length - window) if window else 0 for window in self._widths}
        return sum(width * (length**2 - unseen[window] ** 2) for window, width in self._widths.items())


class StageFlops:
    def __init__(self, stage: Stage, backward: bool) -> None:
        self._stage, self._token = stage, products(stage.module, backward)
        self._pair = 4 * stage.attention_width * (3 if backward else 1)

    def of(self, tiles: int) -> int:
        """For one picture."""
        tokens = tiles * self._stage.tokens_per_tile
        return tokens * (self._token + self._pair * (tokens if self._stage.whole_pictures else tokens // tiles))


def products(module: nn.Module, backward: bool) -> int:
    """For one position: once forward, once more for the input's gradient, once more for the weight's."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d | Conv1D)]
    return sum(2 * layer.weight.numel() * (1 + backward * (1 + is_trainable(layer))) for layer in layers)
