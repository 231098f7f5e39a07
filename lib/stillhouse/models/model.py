"""A loaded model, and the one forward path that every objective and the sampler share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.background import Waiting, ahead
from stillhouse.models.attention import Attend, PackedAttention
from stillhouse.models.cache import FeatureCache
from stillhouse.models.family import Network
from stillhouse.models.features import Features
from stillhouse.models.hardware import to_device
from stillhouse.models.onednn import prepack
from stillhouse.models.pack import Pack, make_pack, split_evenly
from stillhouse.models.placement import Placement, local
from stillhouse.models.rendering import Renderer
from stillhouse.models.sequence import Sequence

_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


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
        self.decoder = renderer.family.decoder(network)
        self.head = network.get_output_embeddings()
        self.features = Features(renderer.family, network, dtype, self.device, cache)
        self.trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.waiting = Waiting()
        self.pack_tokens = pack_tokens or self._default_pack_tokens()
        self._autocast = any(p.dtype != dtype and "lora_" not in name for name, p in self.trainable.items())
        self._rest_frozen_stages()
        if not self.trainable:
            prepack(self.decoder, self.pack_tokens)
            prepack(self.head, 64)

    def packs(self, sequences: list[Sequence]) -> Iterator[Pack]:
        """The sequences in order. Their pictures start decoding now, and stay a pack ahead."""
        return self._packed(self.split(sequences))

    def split(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        return split_evenly(sequences, self.cost, self.pack_tokens)

    def hidden(self, pack: Pack, attend: Attend | None = None) -> Tensor:
        """Final hidden states at the pack's scored positions."""
        return self.placement.run_pass(lambda: self._hidden(pack, attend))

    def idle_pass(self) -> None:
        """A pass and its backward pass that call every module and add nothing to any gradient."""
        filler = Sequence(np.zeros(2, np.int64), np.zeros(1, np.int64), np.zeros(1, bool), 1, ())
        for logits, _, _ in self.scored_logits(iter([make_pack([filler], self.features)])):
            if logits.requires_grad:
                (0 * logits[0, 0]).backward()

    def _hidden(self, pack: Pack, attend: Attend | None) -> Tensor:
        ids, positions, scored = (self.put(tensor) for tensor in (pack.ids, pack.positions, pack.scored))
        embeddings = self.network.get_input_embeddings()(ids)
        if pack.media:
            with self._arithmetic():
                fillers = self.features.embed(pack.media, self.placement.in_lockstep)[self.put(pack.fillers)]
            embeddings = embeddings.index_copy(0, self.put(pack.slots), fillers.to(embeddings.dtype))
        elif self.placement.in_lockstep and self.features.live:
            with self._arithmetic():
                embeddings = embeddings + self.features.touch()
        attend = attend or PackedAttention(list(map(len, pack.sequences)), self.device, self.dtype)
        return self.decode(embeddings[None], positions[None], attend)[0, scored]

    def hidden_states(self, sequences: list[Sequence], first: int = 0) -> Iterator[Tensor]:
        """`hidden` for each sequence from `first` on, without gradients.

        Where it starts does not change the packs, and so not the rounding either.
        """
        groups = self.split(sequences)
        while groups and first >= len(groups[0]):
            first -= len(groups.pop(0))
        for pack in self._packed(groups):
            with torch.no_grad():
                hidden = self.hidden(pack)
            yield from hidden.split([len(sequence.scored) for sequence in pack.sequences])[first:]
            first = 0

    def decode(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        with self._arithmetic():
            output = self.decoder(inputs_embeds=embeddings, position_ids=positions, use_cache=False, attend=attend)
        return output.last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        with self._arithmetic():
            return self.head(hidden).float()

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Over the tokenizer's vocabulary, which is what two models can have in common."""
        return self.logits(hidden)[:, : self.renderer.vocabulary_size].log_softmax(-1)

    def chunks(self, rows: int) -> list[slice]:
        """Runs of positions whose logits may exist at the same time."""
        size = max(64, _LOGITS_AT_ONCE[self.device.type] // self.head.out_features)
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def scored_logits(self, packs: Iterator[Pack]) -> Iterator[tuple[Tensor, Tensor, slice]]:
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
        for stage in self.features.frozen:
            stage.module.eval()

    def _packed(self, groups: list[list[Sequence]]) -> Iterator[Pack]:
        return self.waiting.timed(ahead(lambda group: make_pack(group, self.features), groups))

    def _arithmetic(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self._autocast)

    def cost(self, sequence: Sequence) -> int:
        """Positions whose activations are kept, those of a trainable encoder included."""
        stages = self.features.live
        patches = sum(stage.tokens_per_tile for stage in stages if stage.attention_width)
        image_tokens = sum(len(slots.positions) for slots in sequence.slots)
        return len(sequence) + (patches and image_tokens * patches // stages[-1].tokens_per_tile)

    def _default_pack_tokens(self) -> int:
        if self.device.type == "cpu":
            return 1024  # Larger packs gain no speed.
        if not self.trainable:
            return 16384
        config = self.renderer.family.config.get_text_config()
        width = 20 * config.hidden_size + 4 * config.intermediate_size
        layers = self.renderer.family.layers(self.decoder)
        recomputed = sum(bool(layer.gradient_checkpointing) for layer in layers)
        kept = min(len(layers), len(layers) - recomputed + 2)
        per_token = (kept * width + recomputed * config.hidden_size) * self.dtype.itemsize
        optimizer = 14 * sum(local(weight).numel() for weight in self.trainable.values() if weight.is_cuda)
        room = torch.cuda.mem_get_info(self.device)[0] - optimizer
        return min(16384, max(512, room // 2 // per_token))
