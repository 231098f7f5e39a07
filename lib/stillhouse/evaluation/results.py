"""What each model gave for each row, stored block by block so that an interrupted evaluation continues."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from stillhouse.data.index import Block
from stillhouse.errors import MissingError
from stillhouse.store import StorePath, read_document, write_document


@dataclass(frozen=True)
class Result:
    """Losses and divergences are sums over the row's target tokens."""

    output: str
    finished: bool
    tokens: int
    answer_tokens: int
    loss: float
    kl: float | None
    answer_kl: float | None


@dataclass(frozen=True)
class Acted:
    actions: list[list[float]]
    mean: list[float]
    """The robot's mean action in training."""
    sums: dict[str, tuple[float, int]]


def restored(fields: dict[str, Any]) -> Result | Acted:
    return Acted(**fields) if "actions" in fields else Result(**fields)


class Results:
    def __init__(self, place: StorePath) -> None:
        """`place` is named by a digest of everything that decides a result."""
        self.place = place
        self.done = {entry.path.name.removesuffix(".json") for entry in place.list()}

    def lacks(self, block: Block) -> bool:
        return block.usable > 0 and block.digest not in self.done

    def write(self, block: Block, results: Iterable[Result | Acted]) -> None:
        write_document(self.place / f"{block.digest}.json", {"results": list(map(asdict, results))}, indent=None)
        self.done.add(block.digest)

    def read(self, block: Block) -> list[Result | Acted]:
        if not (document := read_document(self.place / f"{block.digest}.json")):
            raise MissingError(f"Results have gone from {self.place}. Run again.")
        return list(map(restored, document["results"]))
