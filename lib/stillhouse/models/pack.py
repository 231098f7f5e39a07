"""Sequences laid end to end, so that no padding is computed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stillhouse.data.audio import Clip
from stillhouse.data.images import Picture
from stillhouse.models.attention import Block
from stillhouse.models.family import Family
from stillhouse.models.features import Features, Media
from stillhouse.models.sequence import Indices, Sequence, Slots


@dataclass(frozen=True)
class Filling:
    media: list[Media]
    """Each distinct picture or clip, once."""
    slots: Tensor
    """The positions that they fill."""
    rows: Tensor
    """For each slot, its row in the embeddings of `media`."""


@dataclass(frozen=True)
class Pack:
    """Its tensors are on the host."""

    sequences: list[Sequence]
    ids: Tensor
    offsets: Tensor
    """Each position's place in its sequence."""
    positions: Tensor
    """Rotary ones, along the last axis."""
    blocks: list[Block]
    scored: Tensor
    targets: Tensor
    pictures: Filling
    sounds: Filling
    fill: Callable[[Tensor], Tensor] | None = field(default=None, kw_only=True)
    """Puts further embeddings in, within the pass."""


def make_pack(sequences: list[Sequence], family: Family, sight: Features, hearing: Features) -> Pack:
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    return Pack(
        sequences,
        ids=_joined(sequence.ids[: len(sequence)] for sequence in sequences).clamp(min=0),
        offsets=_joined(np.arange(len(sequence)) for sequence in sequences),
        positions=torch.from_numpy(np.concatenate(list(map(family.positions, sequences)), axis=-1)),
        blocks=[
            (first, first + start, first + stop)
            for first, sequence in zip(starts.tolist(), sequences, strict=True)
            for start, stop in family.blocks(sequence)
        ],
        scored=_joined(start + sequence.scored for start, sequence in zip(starts, sequences, strict=True)),
        targets=_joined(sequence.targets for sequence in sequences),
        pictures=filling(starts, [sequence.slots for sequence in sequences], sight),
        sounds=filling(starts, [sequence.heard for sequence in sequences], hearing),
    )


def filling[Item: (Picture, Clip)](
    starts: Indices, of_sequences: list[tuple[Slots[Item], ...]], features: Features
) -> Filling:
    items, first_rows, slots, rows, count = [], dict[str, int](), [], [], 0
    for start, groups in zip(starts, of_sequences, strict=True):
        for group in groups:
            if group.item.digest not in first_rows:
                first_rows[group.item.digest] = count
                items.append(group.item)
                count += len(group.positions)
            slots.append(start + group.positions)
            rows.append(first_rows[group.item.digest] + np.arange(len(group.positions)))
    return Filling(features.load(items), _joined(slots), _joined(rows))


def _joined(arrays: Iterable[Indices]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))


def split_evenly[T](sequences: list[T], cost: Callable[[T], int], budget: int) -> list[list[T]]:
    """Groups of similar cost within the budget, in order. A sequence that exceeds it goes alone."""
    costs = list(map(cost, sequences))
    fair_share = sum(costs) / max(1, -(-sum(costs) // budget))
    groups: list[list[T]] = []
    spent = 0
    for sequence, price in zip(sequences, costs, strict=True):
        if not groups or spent >= fair_share or spent + price > budget:
            groups.append([])
            spent = 0
        groups[-1].append(sequence)
        spent += price
    return groups
