"""Sequences laid end to end, so that no padding is computed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from stillhouse.models.attention import Block
from stillhouse.models.family import Family
from stillhouse.models.features import Features, Media
from stillhouse.models.sequence import Indices, Sequence

T = TypeVar("T")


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
    media: list[Media]
    """Each distinct picture, once."""
    slots: Tensor
    """The positions that pictures fill."""
    fillers: Tensor
    """For each slot, its row in the embeddings of `media`."""


def make_pack(sequences: list[Sequence], family: Family, features: Features) -> Pack:
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    pictures, first_rows, slots, fillers, rows = [], dict[str, int](), [], [], 0
    for start, sequence in zip(starts, sequences, strict=True):
        for group in sequence.slots:
            if group.picture.digest not in first_rows:
                first_rows[group.picture.digest] = rows
                pictures.append(group.picture)
                rows += len(group.positions)
            slots.append(start + group.positions)
            fillers.append(first_rows[group.picture.digest] + np.arange(len(group.positions)))
    return Pack(
        sequences,
        ids=_joined(sequence.ids[: len(sequence)] for sequence in sequences),
        offsets=_joined(np.arange(len(sequence)) for sequence in sequences),
        positions=torch.from_numpy(np.concatenate(list(map(family.positions, sequences)), axis=-1)),
        blocks=[
            (first, first + start, first + stop)
            for first, sequence in zip(starts.tolist(), sequences, strict=True)
            for start, stop in family.blocks(sequence)
        ],
        scored=_joined(start + sequence.scored for start, sequence in zip(starts, sequences, strict=True)),
        targets=_joined(sequence.targets for sequence in sequences),
        media=features.load(pictures),
        slots=_joined(slots),
        fillers=_joined(fillers),
    )


def _joined(arrays: Iterable[Indices]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))


def split_evenly(sequences: list[T], cost: Callable[[T], int], budget: int) -> list[list[T]]:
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
