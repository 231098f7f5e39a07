"""The path for models that cannot be packed: the stock forward pass and `generate`, on rows of similar length."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig

from stillhouse.errors import InputError
from stillhouse.models.families.generic import Generic, depends_on_longest
from stillhouse.models.model import Model
from stillhouse.models.pack import Filling, Pack, filling, make_pack
from stillhouse.models.sequence import Sequence
from stillhouse.models.writing import Writer

_MOST_PADDING = 1.25
"""A batch's longest row, over its shortest."""


@dataclass(frozen=True)
class _PaddedPack(Pack):
    batches: list[tuple[list[int], dict[str, Any], Filling]]
    """The numbers of each batch's sequences, the model's inputs, and the sounds."""


class _Head(nn.Module):
    """The stock head, and the scale or soft cap that some models apply after it."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear, self._scale, self._cap, self.is_fitted = linear, 1.0, 0.0, False

    def forward(self, hidden: Tensor) -> Tensor:
        return self._finish(self.linear(hidden).float())

    def probe(self, logits: Tensor) -> Tensor:
        """Stands in for the head's output, to see what becomes of it."""
        values = torch.linspace(-60, 60, logits.shape[-1], device=logits.device)
        values[:2] = torch.tensor([2**-10, 2**40])
        return values.expand(logits.shape).clone()

    def fit(self, result: Tensor) -> bool:
        slope, far = float(result[0]) * 2**10, float(result[1])
        self._scale, self._cap, self.is_fitted = slope, far if far < 2**20 else 0, True
        return torch.allclose(self._finish(self.probe(result)), result.float(), rtol=1e-4, atol=1e-4)

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self._scale == 1 else logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


class PaddedModel(Model):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        assert isinstance(self.renderer.family, Generic)
        self._family = self.renderer.family
        self.head: _Head = _Head(self.head)
        self._one_at_a_time = depends_on_longest(self._family.text_config)
        beside_text = (name for name in self.trainable if self._family.group_of(name) != "language")
        self._beside_text = [name for name in beside_text if self._family.medium_of(name) != "audio"]

    def split(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Under sharding a pass is one batch, so its padding counts."""
        if not self.placement.in_lockstep:
            return super().split(sequences)
        groups: list[list[Sequence]] = []
        for sequence in sequences:
            joined = [*groups[-1], sequence] if groups and not self._one_at_a_time else []
            if joined and len(joined) * max(map(len, joined)) <= self.pack_tokens:
                groups[-1] = joined
            else:
                groups.append([sequence])
        return groups

    def pack(self, sequences: list[Sequence]) -> Pack:
        text = make_pack([replace(each, slots=(), heard=()) for each in sequences], self._family, *self.senses)
        groups = [list(range(len(sequences)))] if self.placement.in_lockstep else self._by_length(sequences)
        batches = [(rows, *self._batch([sequences[row] for row in rows], on_left=False)) for rows in groups]
        return _PaddedPack(**vars(replace(text, sequences=sequences)), batches=batches)

    def complete(self, prompts: list[Sequence], writer: Writer) -> None:
        """The stock `generate` keeps the cache, and the writer chooses. A batch's rows all have the same room."""
        for limit in set(writer.limits):
            numbers = [number for number, other in enumerate(writer.limits) if other == limit]
            for batch in self._by_length([prompts[number] for number in numbers]):
                self._generate(prompts, writer, [numbers[place] for place in batch], limit)

    def _generate(self, prompts: list[Sequence], writer: Writer, rows: list[int], limit: int) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            tokens = self.placement.run_pass(lambda: writer.write(logits, rows))
            return torch.zeros_like(logits).scatter(1, tokens[:, None], 1)

        inputs, sounds = self._batch([prompts[row] for row in rows], on_left=True)
        own = self.network.generation_config  # It may sample or penalise, and would fill in what is left unset.
        self.network.generation_config = GenerationConfig(
            max_new_tokens=limit, eos_token_id=self.stop_tokens, pad_token_id=self._family.end_token
        )
        try:
            with self.arithmetic(), self._listening(sounds):
                self.network.generate(**self._on_device(inputs), logits_processor=[choose], synced_gpus=False)
        finally:
            self.network.generation_config = own

    def _hidden(self, pack: Pack, *_: Any) -> Tensor:
        assert isinstance(pack, _PaddedPack)
        scored = {}
        for rows, inputs, sounds in pack.batches:
            with self._listening(sounds):
                of_batch = self._before_head(self._on_device(inputs))
            for row, states in zip(rows, of_batch, strict=True):
                scored[row] = states[self.put(torch.from_numpy(pack.sequences[row].scored))]
        return self._reaching(torch.cat([scored[row] for row in sorted(scored)]), self._beside_text)

    def _listening(self, sounds: Filling) -> RemovableHandle:
        """The sounds go into the first embeddings that the network looks up."""

        def fill(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
            handle.remove()
            return self._with_sounds(embeddings, sounds)

        return (handle := self.network.get_input_embeddings().register_forward_hook(fill))

    def _before_head(self, inputs: dict[str, Any]) -> Tensor:
        """The head is given one position, and its own input is kept."""
        head, seen = self.head, []

        def keep(_: nn.Module, given: tuple[Tensor]) -> Tensor:
            seen.append(given[0])
            return given[0][:1, :1].detach()

        with ExitStack() as hooks, self.arithmetic():
            hooks.enter_context(head.linear.register_forward_pre_hook(keep))
            if not head.is_fitted:
                hooks.enter_context(head.linear.register_forward_hook(lambda _, __, logits: head.probe(logits)))
            logits = self.network(**inputs, use_cache=False).logits
        if len(seen) != 1 or not (head.is_fitted or head.fit(logits[0, 0].detach())):
            raise InputError(f"The model type {self._family.config.model_type!r} makes its logits in a way of its own.")
        return seen[0]

    def _by_length(self, sequences: list[Sequence]) -> Iterator[list[int]]:
        batch: list[int] = []
        for row in sorted(range(len(sequences)), key=lambda row: len(sequences[row])):
            if batch and (self._one_at_a_time or len(sequences[row]) > _MOST_PADDING * len(sequences[batch[0]])):
                yield batch
                batch = []
            batch.append(row)
        yield batch

    def _batch(self, sequences: list[Sequence], on_left: bool) -> tuple[dict[str, Any], Filling]:
        longest = max(map(len, sequences))
        ids, mask = np.full((len(sequences), longest), self._family.end_token), np.zeros((len(sequences), longest), int)
        for row, sequence in enumerate(sequences):
            place = slice(longest - len(sequence), None) if on_left else slice(len(sequence))
            ids[row, place], mask[row, place] = sequence.ids[: len(sequence)].clip(0), 1
        images = [[slots.item.decode() for slots in sequence.slots] for sequence in sequences]
        text = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
        starts = np.arange(len(sequences)) * longest + mask.argmax(axis=1)
        sounds = filling(starts, [sequence.heard for sequence in sequences], self.hearing)
        return text | self._family.media_inputs(text["input_ids"], images), sounds

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        tensors = {key: self.put(value) for key, value in inputs.items() if isinstance(value, Tensor)}
        return inputs | {
            key: value.to(self.dtype) if value.is_floating_point() else value for key, value in tensors.items()
        }
