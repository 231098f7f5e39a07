"""A packed prefill, and then one token a row at a time over a key-value cache."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from stillhouse.errors import gist
from stillhouse.models.attention import Attend, grouped_attention
from stillhouse.models.model import Carried, Model
from stillhouse.models.pack import Pack
from stillhouse.models.sequence import Sequence
from stillhouse.models.writing import Writer
from stillhouse.telemetry import warn

_FEWEST_TOKENS_FOR_A_GRAPH = 16


class KeyValueCache:
    """For each layer, keys and values as [2, rows, heads, length, width]. It grows as rows do.

    A static one is attended to whole, so that a step's shapes change only when it grows.
    """

    def __init__(self, model: Model, lengths: list[int], static: bool = False, room: int = 0) -> None:
        self._model, self._static, self._growth = model, static, 256 if static else 32
        self._layers: dict[int, Tensor] = {}
        self._longest, self._capacity = max(lengths), max(lengths) + max(room, self._growth)
        self.newest = model.put(torch.tensor(lengths) - 1)
        """The place of each row's last token."""

    def prefill(self, pack: Pack, first_row: int) -> Attend:
        packed = self._model.attention(pack)
        rows = self._model.put(first_row + (pack.offsets == 0).cumsum(0) - 1)
        places = self._model.put(pack.offsets)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            self._store(layer, rows, places, key[0].transpose(0, 1), value[0].transpose(0, 1))
            return packed(layer, query, key, value, scale, window)

        return attend

    def advance(self) -> bool:
        """Make room for one more token in each row. True if the tensors had to be replaced for that."""
        self.newest += 1
        self._longest += 1
        if self._longest <= self._capacity:
            return False
        self._capacity += self._growth
        for layer, stored in self._layers.items():
            self._layers[layer] = pad(stored, (0, 0, 0, self._growth))
        return True

    def extend(self) -> Attend:
        """For a pass over those tokens."""
        places, span = self.newest, self._capacity if self._static else self._longest
        rows = torch.arange(len(places), device=places.device)
        age = (places[:, None] - torch.arange(span, device=places.device))[:, None, None]
        visible = cache(lambda window: (age >= 0) & (age < (window or span)))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._store(layer, rows, places, key[:, :, 0], value[:, :, 0])[..., :span, :]
            # The query heads that share a key head act as its positions, so no key is repeated.
            grouped = query.reshape(len(rows), key.shape[1], -1, query.shape[-1])
            output = grouped_attention(grouped, keys, values, scale, attn_mask=visible(window))
            return output.transpose(1, 2).reshape(len(rows), 1, -1, query.shape[-1])

        return attend

    def over_block(self, size: int) -> Attend:
        """For passes over that many positions after each row, which see each other and are not kept."""
        places, span = self.newest[:, None] + 1 + torch.arange(size, device=self.newest.device), self._longest + size
        rows = torch.arange(len(places), device=places.device)[:, None]
        age = (places[..., None] - torch.arange(span, device=places.device))[:, None]
        visible = cache(lambda window: (age[:, :, -1:] >= 0) & (age < (window or span)))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._store(layer, rows, places, key.transpose(1, 2), value.transpose(1, 2))[..., :span, :]
            return grouped_attention(query, keys, values, scale, attn_mask=visible(window))

        return attend

    def keep(self, rows: Tensor) -> None:
        self.newest = self.newest[rows]
        for layer, stored in self._layers.items():
            self._layers[layer] = stored[:, rows]

    def _store(self, layer: int, rows: Tensor, places: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer not in self._layers:
            # A CPU attends in float32, and widening the whole cache for every token would dominate.
            dtype = torch.float32 if key.device.type == "cpu" else key.dtype
            self._layers[layer] = key.new_zeros(
                2, len(self.newest), key.shape[1], self._capacity, key.shape[2], dtype=dtype
            )
        stored = self._layers[layer]
        stored[0][rows, :, places] = key.to(stored.dtype)
        stored[1][rows, :, places] = value.to(stored.dtype)
        return stored


class Prefill:
    """Prompts in a cache, and the decoder's inputs for what follows them."""

    def __init__(
        self,
        model: Model,
        prompts: list[Sequence],
        hidden: Callable[[Pack, Attend, Carried], Tensor],
        static: bool = False,
        room: int = 0,
    ) -> None:
        self._model, self.cache = model, KeyValueCache(model, list(map(len, prompts)), static, room)
        states, carried = list[Tensor](), Carried()
        for pack in model.packs(prompts):
            states.append(hidden(pack, self.cache.prefill(pack, first_row=sum(map(len, states))), carried))
        self.hidden = torch.cat(states)
        self._carried = {key: torch.cat([each[key] for each in carried]) for key in carried[0]}
        ahead = [model.renderer.family.positions(prompt).max() + 1 - len(prompt) for prompt in prompts]
        self._shift = model.put(torch.tensor(ahead))
        """Of rotary positions from places in the cache."""

    def keep(self, rows: Tensor) -> None:
        self._shift, self._carried = self._shift[rows], {key: value[rows] for key, value in self._carried.items()}
        self.cache.keep(rows)

    def inputs(self, embeddings: Tensor, ids: Tensor, ahead: int = 0) -> dict[str, Any]:
        """They start that far `ahead` of each row's newest place."""
        model, offsets = self._model, ahead + torch.arange(ids.shape[1], device=ids.device)
        inputs = {"inputs_embeds": embeddings, "position_ids": (self.cache.newest + self._shift)[:, None] + offsets}
        return inputs | self._carried | model.renderer.family.beside_embeddings(model.network, ids)


class _Decoder:
    def __init__(self, model: Model, prompts: list[Sequence], static: bool) -> None:
        self._model, self._static, self._prefill = model, static, Prefill(model, prompts, model.hidden, static)
        self.logits = model.logits(self._prefill.hidden)
        self._tokens = torch.zeros_like(self._prefill.cache.newest)
        self._step: Callable[[], Tensor] | None = None

    def keep(self, places: list[int]) -> None:
        """A row that is named several times shares its prefill."""
        rows = self._model.put(torch.tensor(places))
        self.logits, self._tokens, self._step = self.logits[rows], self._tokens[rows], None
        self._prefill.keep(rows)

    def read(self, tokens: Tensor) -> None:
        self._tokens.copy_(tokens)
        if self._prefill.cache.advance() or not self._step:
            self._step = recorded(self._next_logits) if self._static else self._next_logits
        self.logits = self._model.placement.run_pass(self._step)

    def _next_logits(self) -> Tensor:
        """It keeps no state on the host, and may be repeated, so a graph can record it."""
        model, ids = self._model, self._tokens[:, None]
        inputs = self._prefill.inputs(model.network.get_input_embeddings()(ids), ids)
        return model.logits(model.decode(inputs, self._prefill.cache.extend())[:, 0])


def decode(model: Model, prompts: list[Sequence], writer: Writer) -> None:
    """The writer has the same number of rows for each prompt, one after the other."""
    rows, static = list(range(len(writer.limits))), uses_graphs(model, max(writer.limits))
    decoder = _Decoder(model, prompts, static)
    if len(rows) > len(prompts):
        decoder.keep([row * len(prompts) // len(rows) for row in rows])
    while True:
        tokens = writer.write(decoder.logits, rows)
        going_on = [place for place, row in enumerate(rows) if not writer.is_done(row)]
        if not going_on:
            return
        # Each new shape costs a new graph, so there finished rows go only once they are half.
        if len(going_on) <= (len(rows) // 2 if static else len(rows) - 1):
            rows, tokens = [rows[place] for place in going_on], tokens[going_on]
            decoder.keep(going_on)
        decoder.read(tokens)


def uses_graphs(model: Model, tokens: int) -> bool:
    return model.device.type == "cuda" and model.placement.allows_graphs and tokens >= _FEWEST_TOKENS_FOR_A_GRAPH


def recorded(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """As a CUDA graph. A model whose forward pass waits for the device cannot be one."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Libraries set themselves up at a first call, which a graph must not record.
    torch.cuda.current_stream().wait_stream(stream)
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step()
    except RuntimeError as error:
        warn(f"Generating without a CUDA graph: {gist(error)}", on_any_rank=True)
        return step

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
