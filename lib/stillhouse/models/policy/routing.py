"""A policy's passes. Each slot takes the expert's twin of a module, and every other position the model's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.errors import InputError
from stillhouse.models.attention import Attend, grouped_attention
from stillhouse.models.flops import products
from stillhouse.models.model import Carried, Model
from stillhouse.models.pack import Pack
from stillhouse.models.policy.expert import Expert, PolicyAddition, routed_modules
from stillhouse.models.policy.slots import Suffix


@dataclass(frozen=True)
class Outputs:
    """For a pack's slots of each kind, in order."""

    velocities: Tensor | None
    logits: Tensor | None


class Router:
    """There is one for a model. The route stays as it is after a pass, for layers that are recomputed."""

    def __init__(self, model: Model) -> None:
        family = model.renderer.family
        [self.design] = [each.design for each in family.additions if isinstance(each, PolicyAddition)]
        self.model = model
        self.expert: Expert = model.network.policy
        modules = routed_modules(family, model.network, self.design.settings)
        for module, twin in zip(modules, self.expert.twins, strict=True):
            module.forward = partial(self._routed, module.forward, twin)
        self.flops = products(self.expert.twins, backward=True)
        """Of the twins, for one slot."""
        self.flops_saved = products(nn.ModuleList(modules), backward=True)

    def outputs(self, pack: Pack, suffixes: list[Suffix]) -> Outputs:
        hidden, kinds = self.hidden(pack, suffixes, self._attention(pack, suffixes)), _kinds(suffixes)
        noisy, tokens = (hidden[self._tensor(np.flatnonzero(kinds == kind))] for kind in (1, 2))
        places = self._tensor(np.concatenate([suffix.tokens.places for suffix in suffixes]))
        return Outputs(
            self.expert.velocities(noisy, *self._noisy(suffixes)[:2]) if len(noisy) else None,
            self.expert.logits(tokens, places) if len(tokens) else None,
        )

    def hidden(self, pack: Pack, suffixes: list[Suffix], attend: Attend, carried: Carried | None = None) -> Tensor:
        """At every slot."""
        model, positions = self.model, pack.positions.clone()
        back = np.concatenate([np.arange(len(suffix.offsets)) - suffix.offsets for suffix in suffixes])
        positions[..., pack.scored] -= torch.from_numpy(back)
        is_slot = torch.zeros(len(pack.ids), dtype=torch.bool).index_fill(0, pack.scored, True)
        order = torch.argsort(is_slot, stable=True)
        text, slots = model.put(order).tensor_split([len(order) - len(pack.scored)])
        route = text, slots, model.put(order.argsort())

        def fill(embeddings: Tensor) -> Tensor:
            return embeddings.index_copy(1, slots, self._embedded(suffixes).to(embeddings)[None])

        return model.hidden(replace(pack, positions=positions, fill=fill), attend, carried, route)

    def _routed(self, stock: Callable[[Tensor], Tensor], twin: nn.Module, hidden: Tensor) -> Tensor:
        if (route := self.model.route) is None:
            return stock(hidden)
        if route is True:
            return twin(hidden)
        text, slots, back = route
        theirs = stock(hidden.index_select(1, text))
        return torch.cat([theirs, twin(hidden.index_select(1, slots)).to(theirs)], dim=1).index_select(1, back)

    def _embedded(self, suffixes: list[Suffix]) -> Tensor:
        expert, kinds = self.expert, _kinds(suffixes)
        parts = [expert.embed_state(self._tensor(np.stack([suffix.state for suffix in suffixes])))]
        if (kinds == 1).any():
            parts.append(expert.embed_noisy(*self._noisy(suffixes)))
        if (kinds == 2).any():
            columns = ([getattr(suffix.tokens, name) for suffix in suffixes] for name in ("inputs", "places"))
            parts.append(expert.embed_tokens(*(self._tensor(np.concatenate(column)) for column in columns)))
        return torch.cat([part.float() for part in parts])[self._tensor(kinds.argsort(kind="stable").argsort())]

    def _noisy(self, suffixes: list[Suffix]) -> list[Tensor]:
        """Each flow slot's actions, time and step."""
        noisy = [suffix.noisy for suffix in suffixes if suffix.noisy]
        actions = [each.actions.reshape(-1, each.actions.shape[2]) for each in noisy]
        times = [each.times.repeat(each.actions.shape[1]) for each in noisy]
        steps = [np.tile(np.arange(each.actions.shape[1]), len(each.times)) for each in noisy]
        return [self._tensor(np.concatenate(column)) for column in (actions, times, steps)]

    def _attention(self, pack: Pack, suffixes: list[Suffix]) -> Attend:
        """The slots' rows of causal attention are done again, under their own mask."""
        causal, rows = self.model.attention(pack), self.model.put(pack.scored)
        lengths = [(len(each), len(each.scored)) for each in pack.sequences]

        @cache
        def masks(window: int | None) -> list[Tensor]:
            return [
                self._tensor(_mask(suffix, whole - own, window))
                for suffix, (whole, own) in zip(suffixes, lengths, strict=True)
            ]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            queries = query.index_select(2, rows).split([own for _, own in lengths], dim=2)
            keys, values = (each.split([whole for whole, _ in lengths], dim=2) for each in (key, value))
            again = [
                grouped_attention(q, k, v, scale, attn_mask=mask)
                for q, k, v, mask in zip(queries, keys, values, masks(window), strict=True)
            ]
            return causal(layer, query, key, value, scale, window).index_copy(1, rows, torch.cat(again, dim=1))

        return attend

    def _tensor(self, array: Any) -> Tensor:
        return self.model.put(torch.from_numpy(array))


def router_of(model: Model) -> Router:
    if not hasattr(model.network, "policy"):
        raise InputError("The model is no policy. Train it with objective.kind action.")
    model.router = model.router or Router(model)
    return model.router


def _kinds(suffixes: list[Suffix]) -> np.ndarray:
    """For each slot: 0 for a state, 1 for a noisy action and 2 for a token."""
    return np.concatenate([np.repeat([0, 1, 2], [1, sum(s.lengths[1:-1]), s.lengths[-1]]) for s in suffixes])


def _mask(suffix: Suffix, prompt: int, window: int | None) -> np.ndarray:
    places = np.append(np.arange(prompt), prompt + suffix.offsets)
    visible = np.pad(suffix.visible(), ((0, 0), (prompt, 0)), constant_values=True)
    return visible & (places[prompt:, None] - places < window) if window else visible
