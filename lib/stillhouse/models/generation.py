"""Batched greedy generation: packed prefill, a key-value cache, and finished rows dropped."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from stillhouse.models.attention import Attend, grouped_attention
from stillhouse.models.model import Carried, Model
from stillhouse.models.pack import Pack
from stillhouse.models.padded import PaddedModel
from stillhouse.models.sequence import Sequence

_GROWTH = 32


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """Without the end token."""
    finished: bool
    """False if a length limit cut it off."""


class KeyValueCache:
    """For each layer, keys and values as [2, rows, heads, length, width]. It grows as rows do."""

    def __init__(self, model: Model, lengths: list[int]) -> None:
        self._model = model
        self._layers: dict[int, Tensor] = {}
        self._longest = max(lengths)
        self.lengths = model.put(torch.tensor(lengths))

    def prefill(self, pack: Pack, first_row: int) -> Attend:
        packed = self._model.attention(pack)
        rows = self._model.put(first_row + (pack.offsets == 0).cumsum(0) - 1)
        positions = self._model.put(pack.offsets)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            self._store(layer, rows, positions, key[0].transpose(0, 1), value[0].transpose(0, 1))
            return packed(layer, query, key, value, scale, window)

        return attend

    def extend(self) -> Attend:
        """For a pass over one new token in each row."""
        positions, self.lengths = self.lengths, self.lengths + 1
        self._longest += 1
        rows = torch.arange(len(positions), device=positions.device)
        age = (positions[:, None] - torch.arange(self._longest, device=positions.device))[:, None, None]
        visible = cache(lambda window: (age >= 0) & (age < (window or self._longest)))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._store(layer, rows, positions, key[:, :, 0], value[:, :, 0])[..., : self._longest, :]
            # The query heads that share a key head act as its positions, so no key is repeated.
            grouped = query.reshape(len(rows), key.shape[1], -1, query.shape[-1])
            output = grouped_attention(grouped, keys, values, scale, attn_mask=visible(window))
            return output.transpose(1, 2).reshape(len(rows), 1, -1, query.shape[-1])

        return attend

    def keep(self, rows: Tensor) -> None:
        self.lengths = self.lengths[rows]
        for layer, stored in self._layers.items():
            self._layers[layer] = stored[:, rows]

    def _store(self, layer: int, rows: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer not in self._layers:
            # A CPU attends in float32, and widening the whole cache for every token would dominate.
            dtype = torch.float32 if key.device.type == "cpu" else key.dtype
            self._layers[layer] = key.new_zeros(2, len(self.lengths), key.shape[1], 0, key.shape[2], dtype=dtype)
        stored = self._layers[layer]
        if stored.shape[3] < self._longest:
            self._layers[layer] = stored = pad(stored, (0, 0, 0, self._longest + _GROWTH - stored.shape[3]))
        stored[0][rows, :, positions] = key.to(stored.dtype)
        stored[1][rows, :, positions] = value.to(stored.dtype)
        return stored


@torch.no_grad()
def generate(model: Model, prompts: list[Sequence], max_new_tokens: int, min_new_tokens: int = 0) -> list[Completion]:
    """Complete prompts made by `Sequence.prompt`, all in one batch. No media placeholder is ever chosen."""
    limits = [min(max_new_tokens, model.renderer.context_length - len(prompt)) for prompt in prompts]
    if isinstance(model, PaddedModel):
        written = model.complete(prompts, limits, min_new_tokens)
    else:
        written = _complete(model, prompts, limits, min_new_tokens)
    return [Completion(ids[:-1], True) if ids[-1] in model.stop_tokens else Completion(ids, False) for ids in written]


def _complete(model: Model, prompts: list[Sequence], limits: list[int], min_new_tokens: int) -> list[list[int]]:
    stored, states, carried = KeyValueCache(model, list(map(len, prompts))), list[Tensor](), Carried()
    for pack in model.packs(prompts):
        states.append(model.hidden(pack, stored.prefill(pack, first_row=sum(map(len, states))), carried))
    hidden, inputs = torch.cat(states), {key: torch.cat([each[key] for each in carried]) for key in carried[0]}
    inputs["position_ids"] = model.put(torch.tensor([[model.renderer.family.positions(p).max()] for p in prompts]))

    written: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    while True:
        logits = model.logits(hidden)[:, : model.renderer.vocabulary_size]
        for token in model.banned_tokens + model.stop_tokens * (len(written[active[0]]) < min_new_tokens):
            logits[:, token] = -torch.inf
        tokens = logits.argmax(-1)
        going_on = []
        for place, (row, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            written[row].append(token)
            if token not in model.stop_tokens and len(written[row]) < limits[row]:
                going_on.append(place)
        if not going_on:
            return written
        if len(going_on) < len(active):
            kept = model.put(torch.tensor(going_on))
            active, tokens = [active[place] for place in going_on], tokens[kept]
            inputs = {key: value[kept] for key, value in inputs.items()}
            stored.keep(kept)
        inputs["position_ids"] = inputs["position_ids"] + 1
        embeddings = model.network.get_input_embeddings()(tokens)[:, None]
        hidden = model.decode(inputs | {"inputs_embeds": embeddings}, stored.extend())[:, 0]
