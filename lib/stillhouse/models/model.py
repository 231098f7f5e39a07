"""A loaded model, and the one forward path that every objective and the sampler share."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stillhouse.background import Waiting, ahead
from stillhouse.models.attention import Attend, PackedAttention
from stillhouse.models.cache import FeatureCache
from stillhouse.models.estimates import activations_per_token
from stillhouse.models.family import Network
from stillhouse.models.features import Features
from stillhouse.models.hardware import to_device
from stillhouse.models.norms import fuse_norms
from stillhouse.models.onednn import prepack
from stillhouse.models.pack import Filling, Pack, make_pack, split_evenly
from stillhouse.models.placement import Placement, local
from stillhouse.models.rendering import Renderer
from stillhouse.models.senses import hearing, sight
from stillhouse.models.sequence import Sequence

_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}

Carried = list[dict[str, Tensor]]
Route = tuple[Tensor, Tensor, Tensor] | Literal[True] | None
"""The positions that an expert takes: none, all, or as the others, its own, and the order that rejoins them."""


class Model:
    def __init__(
        self,
        renderer: Renderer,
        network: Network,
        dtype: torch.dtype,
        cache: FeatureCache,
        placement: Placement,
        adapters: Any = None,
        pack_tokens: int | None = None,
    ) -> None:
        """`dtype` is that of the arithmetic. `adapters` is peft's wrapper, if the network has any."""
        self.renderer, self.network, self.dtype, self.adapters = renderer, network, dtype, adapters
        self.placement, self.device = placement, placement.device
        family = renderer.family
        self.decoder, self.head = family.decoder(network), family.head(network)
        self.vocabulary_rows = sum(len(weight) for weight in self.head.parameters() if weight.ndim == 2)
        """Of the head, with those that only pad it."""
        self.stop_tokens = sorted({family.end_token, family.tokenizer.eos_token_id} - {None})
        self.banned_tokens = sorted(token for token in family.media_tokens if token < self.vocabulary_rows)
        self.senses = [Features(sense(family, network), dtype, self.device, cache) for sense in (sight, hearing)]
        self.sight, self.hearing = self.senses
        self.trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.filler = Sequence(np.full(2, family.end_token), np.zeros(1, np.int64), np.zeros(1, bool), 1, ())
        self.waiting = Waiting()
        self.route: Route = None
        self.router: Any = None
        """A policy's, once it has acted or learnt."""
        expert = [name for name in self.trainable if family.group_of(name) == "expert"]
        heads = {id(weight) for weight in self.head.parameters() if expert}
        self._seldom_used = expert + [name for name, weight in self.trainable.items() if id(weight) in heads]
        self.pack_tokens = pack_tokens or self._default_pack_tokens()
        self._autocast = any(p.dtype != dtype and "lora_" not in name for name, p in self.trainable.items())
        self._rest_frozen_stages()
        fuse_norms(network)
        if family.packs and not self.trainable:
            prepack(self.decoder, self.pack_tokens)
            prepack(self.head, 64)

    def packs(self, sequences: list[Sequence]) -> Iterator[Pack]:
        """The sequences in order. Their media start decoding now, and stay a pack ahead."""
        return self.packed(self.split(sequences))

    def split(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        return split_evenly(sequences, self.cost, self.pack_tokens)

    def pack(self, sequences: list[Sequence]) -> Pack:
        return make_pack(sequences, self.renderer.family, *self.senses)

    def hidden(
        self, pack: Pack, attend: Attend | None = None, carried: Carried | None = None, route: Route = None
    ) -> Tensor:
        """Final hidden states at the pack's scored positions. What later tokens need is added to `carried`."""
        return self.placement.run_pass(lambda: self._hidden(pack, attend, carried, route))

    def attention(self, pack: Pack) -> Attend:
        lengths, family = list(map(len, pack.sequences)), self.renderer.family
        return PackedAttention(lengths, self.device, self.dtype, pack.blocks, family.blocks_need_window)

    def idle_pass(self) -> None:
        """A pass and its backward pass that call every module and add nothing to any gradient."""
        for logits, _, _ in self.scored_logits([self.pack([self.filler])]):
            if logits.requires_grad:
                (0 * logits[0, 0]).backward()

    def _hidden(self, pack: Pack, attend: Attend | None, carried: Carried | None, route: Route) -> Tensor:
        family = self.renderer.family
        with self.arithmetic():
            inputs = family.inputs(self.network, pack, self._fillers(self.sight, pack.pictures), self.put)
            embeddings = self._touched(inputs["inputs_embeds"], self.sight, pack.pictures)
            embeddings = self._reaching(self._with_sounds(embeddings, pack.sounds), self._seldom_used)
            inputs["inputs_embeds"] = pack.fill(embeddings) if pack.fill else embeddings
        if carried is not None:
            carried.append(family.carried(inputs))
        return self.decode(inputs, attend or self.attention(pack), route)[0, self.put(pack.scored)]

    def _reaching(self, hidden: Tensor, weights: list[str]) -> Tensor:
        """In lockstep, every rank must have the same gradients to reduce."""
        if not (weights and self.placement.in_lockstep):
            return hidden
        return hidden + sum(0 * self.network.get_parameter(name).flatten()[0] for name in weights)

    def _with_sounds(self, embeddings: Tensor, sounds: Filling) -> Tensor:
        if (fillers := self._fillers(self.hearing, sounds)) is None:
            return self._touched(embeddings, self.hearing, sounds)
        return (
            embeddings.flatten(0, 1).index_copy(0, self.put(sounds.slots), fillers.to(embeddings)).view_as(embeddings)
        )

    def _fillers(self, sense: Features, filling: Filling) -> Tensor | None:
        return sense.embed(filling.media, self.placement.in_lockstep)[self.put(filling.rows)] if filling.media else None

    def _touched(self, embeddings: Tensor, sense: Features, filling: Filling) -> Tensor:
        """In lockstep, an encoder that has nothing to do is called all the same."""
        is_idle = self.placement.in_lockstep and sense.live and not filling.media
        return embeddings + sense.touch() if is_idle else embeddings

    def hidden_states(self, sequences: list[Sequence], first: int = 0) -> Iterator[Tensor]:
        """`hidden` for each sequence from `first` on, without gradients.

        Where it starts does not change the packs, and so not the rounding either.
        """
        groups = self.split(sequences)
        while groups and first >= len(groups[0]):
            first -= len(groups.pop(0))
        for pack in self.packed(groups):
            with torch.no_grad():
                hidden = self.hidden(pack)
            yield from hidden.split([len(sequence.scored) for sequence in pack.sequences])[first:]
            first = 0

    def decode(self, inputs: dict[str, Any], attend: Attend, route: Route = None) -> Tensor:
        self.route = route
        with self.arithmetic():
            return self.decoder(**inputs, use_cache=False, attend=attend).last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        with self.arithmetic():
            return self.head(hidden).float()

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Over the tokenizer's vocabulary, which is what two models can have in common."""
        return self.logits(hidden)[:, : self.renderer.vocabulary_size].log_softmax(-1)

    def chunks(self, rows: int) -> list[slice]:
        """Runs of positions whose logits may exist at the same time."""
        size = max(64, _LOGITS_AT_ONCE[self.device.type] // self.vocabulary_rows)
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def scored_logits(self, packs: Iterable[Pack]) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """Logits and targets a chunk at a time, with the chunk's place among all scored positions.

        In training, backpropagate each chunk's loss before asking for the next. That reaches only as far
        as the hidden states; the rest of the model gets one backward pass after a pack's last chunk.
        """
        done = 0
        for pack in packs:
            hidden, targets = self.hidden(pack), self.put(pack.targets)
            chunks = self.chunks(len(hidden))
            leaves = [hidden[chunk].detach().requires_grad_(hidden.requires_grad) for chunk in chunks]
            for leaf, chunk in zip(leaves, chunks, strict=True):
                yield self.logits(leaf), targets[chunk], slice(done + chunk.start, done + chunk.stop)
            if hidden.requires_grad:
                hidden.backward(torch.cat([leaf.grad for leaf in leaves]))  # type: ignore[misc]
            done += len(hidden)

    def put(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Without dropout or gradients, in the middle of training."""
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.network.train()
            self._rest_frozen_stages()

    def _rest_frozen_stages(self) -> None:
        for stage in (*self.sight.frozen, *self.hearing.frozen):
            stage.module.eval()

    def packed(self, groups: list[list[Sequence]]) -> Iterator[Pack]:
        return self.waiting.timed(ahead(self.pack, groups))

    def arithmetic(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self._autocast)

    def cost(self, sequence: Sequence) -> int:
        """Positions whose activations are kept, those of a trainable encoder included."""
        patches = sum(stage.tokens_per_tile for stage in self.sight.live if stage.attention_width)
        image_tokens = sum(len(slots.positions) for slots in sequence.slots)
        ears = self.renderer.family.ears if any(stage.attention_width for stage in self.hearing.live) else None
        heard = sum(ears.encoder_positions(len(slots.positions)) for slots in sequence.heard if ears)
        return len(sequence) + image_tokens * patches // self.renderer.family.slots_per_tile + heard

    def _default_pack_tokens(self) -> int:
        if self.device.type == "cpu":
            return 1024  # Larger packs gain no speed.
        if not self.trainable:
            return 16384
        per_token = activations_per_token(self.renderer.family, self.decoder) * self.dtype.itemsize
        optimizer = 14 * sum(local(weight).numel() for weight in self.trainable.values() if weight.is_cuda)
        room = torch.cuda.mem_get_info(self.device)[0] - optimizer
        return min(16384, max(512, room // 2 // per_token))
