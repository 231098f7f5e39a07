"""A share of the training rows, held out by what each row is about and by nothing else.

So a held-out row stays held out however the data grows, moves or is reordered, and a larger share keeps it too.
"""

from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from stillhouse.data.dataset import Dataset
from stillhouse.data.index import Block
from stillhouse.digests import digest
from stillhouse.errors import InputError
from stillhouse.telemetry import counted, warn


def split_off(data: Dataset, share: float | None) -> tuple[Dataset, Dataset]:
    """The rows to train on, with all failed rows, and those that are held out."""
    if not share or not len(data):
        return data, Dataset("data.eval", [])
    facts = data.facts()
    held = facts["subject"].to_numpy() < np.uint64(share * 2**64)
    touching = shares_media(facts, facts.filter(held)) & ~held
    kept = ~held & ~touching
    if not kept.any() or not held.any():
        raise InputError(
            f"data.eval: a share of {share:g} holds out {held.sum():,} of {len(data):,} usable rows and leaves "
            f"{kept.sum():,} to train on. Rows with a picture or audio in common stay together, so a logo in every row "
            "prevents a split. Change the share, add rows or name a source."
        )
    if touching.any():
        warn(f"Not training on {counted(touching.sum(), 'row')} with a picture or a clip that a held-out row also has.")
    return _only(data, facts, kept, failures=True), replace(_only(data, facts, held, failures=False), key="data.eval")


def shares_media(facts: Any, others: Any) -> NDArray[np.bool_]:
    """Which rows have a picture, a video or a sound that one of the others has too."""
    shared = pc.is_in(pc.list_flatten(facts["media"]), pc.list_flatten(others["media"]).combine_chunks())
    found = np.zeros(len(facts), bool)
    found[pc.list_parent_indices(facts["media"]).filter(shared).to_numpy()] = True
    return found


def _only(data: Dataset, facts: Any, wanted: NDArray[np.bool_], failures: bool) -> Dataset:
    contents = facts["content"].combine_chunks()
    pictured, hinted = (facts[flag].to_numpy() for flag in ("pictured", "hinted"))
    numbers = count()

    def part(block: Block) -> Block:
        chosen = {
            position: number for position, number in zip(block.positions, numbers, strict=False) if wanted[number]
        }
        name = digest([contents[chosen[p]].as_py().hex() if p in chosen else None for p in range(block.rows)])
        failed = block.failures if failures else ()
        aside = set(range(block.rows)) - chosen.keys() - {failure.position for failure in failed}
        counts = (int(flags[list(chosen.values())].sum()) for flags in (pictured, hinted))
        return Block(name, block.rows, next(counts), next(counts), failed, sum(1 << position for position in aside))

    return replace(data, segments=[replace(s, blocks=list(map(part, s.blocks))) for s in data.segments])
