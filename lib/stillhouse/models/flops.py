"""The arithmetic that training asks of a model, for MFU. Cached and recomputed work is not counted."""

from collections import Counter

from torch import nn
from transformers.pytorch_utils import Conv1D

from stillhouse.models.family import Family, Stage, is_trainable
from stillhouse.models.sequence import Sequence


class TextFlops:
    def __init__(self, family: Family, decoder: nn.Module, head: nn.Module, backward: bool = True) -> None:
        config = family.text_config
        self._token, self._scored = _products(decoder, backward), _products(head, backward)
        heads = getattr(config, "num_attention_heads", 0)
        # Two products for each pair of positions, and twice that going back.
        self._pair = (
            (12 if backward else 4) * heads * (getattr(config, "head_dim", None) or config.hidden_size // max(1, heads))
        )
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        self._windows = Counter(window if "sliding" in kind else None for kind in kinds if "linear" not in kind)

    def of(self, sequences: list[Sequence]) -> int:
        return sum(
            len(s) * self._token + self._pairs(len(s)) * self._pair // 2 + len(s.answer) * self._scored
            for s in sequences
        )

    def _pairs(self, length: int) -> int:
        """Twice their number, over all layers."""
        unseen = {window: max(0, length - window) if window else 0 for window in self._windows}
        return sum(layers * (length**2 - unseen[window] ** 2) for window, layers in self._windows.items())


class StageFlops:
    def __init__(self, stage: Stage, backward: bool) -> None:
        self._stage, self._token = stage, _products(stage.module, backward)
        self._pair = 4 * stage.attention_width * (3 if backward else 1)

    def of(self, tiles: int) -> int:
        """For one picture."""
        tokens = tiles * self._stage.tokens_per_tile
        return tokens * (self._token + self._pair * (tokens if self._stage.whole_pictures else tokens // tiles))


def _products(module: nn.Module, backward: bool) -> int:
    """For one position: once forward, once more for the input's gradient, once more for the weight's."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d | Conv1D)]
    return sum(2 * layer.weight.numel() * (1 + backward * (1 + is_trainable(layer))) for layer in layers)
