"""Blocks of rows, shared out so that the ranks of one attempt do each exactly once."""

from collections.abc import Callable, Collection, Iterator

from stillhouse.data.dataset import Dataset
from stillhouse.ranks.team import Team


def pending_blocks(team: Team, data: Dataset, finished: Callable[[list[str]], Collection[str]]) -> set[str]:
    """The same on every rank. Each asks `finished` about its own part of the digests."""
    digests = list(dict.fromkeys(block.digest for block in data.blocks))
    found = finished(mine := digests[team.rank :: team.size])
    flags = team.gather("".join("01"[digest in found] for digest in mine))
    return set(_unflagged(digests, flags))


def own_blocks(team: Team, data: Dataset, pending: Collection[str]) -> set[str]:
    lots = data.portions(pending, team.size)
    numbers = team.share([sum(block.usable for block in lot) for lot in lots])
    return {block.digest for number in numbers for block in lots[number]}


def _unflagged(digests: list[str], flags: list[str]) -> Iterator[str]:
    for rank, of_rank in enumerate(flags):
        yield from (digest for digest, flag in zip(digests[rank :: len(flags)], of_rank, strict=True) if flag == "0")
