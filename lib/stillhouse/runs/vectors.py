"""Every block's vectors into the store, with the blocks shared out over the ranks."""

from collections.abc import Callable

from stillhouse.background import prefetch
from stillhouse.data.dataset import Dataset
from stillhouse.data.pool import Matrix, VectorsByKey
from stillhouse.data.sample import Sample
from stillhouse.models.embedding import Embedding, embed
from stillhouse.models.hardware import out_of_memory_advice
from stillhouse.models.model import Model
from stillhouse.ranks import signals
from stillhouse.ranks.team import Team
from stillhouse.runs.sharing import own_blocks, pending_blocks
from stillhouse.telemetry import progress
from stillhouse.traces.vectors import Vectors


def store_vectors(
    team: Team, title: str, load: Callable[[], Model], settings: Embedding, data: Dataset, vectors: Vectors
) -> None:
    """Returns when all ranks are done. A rank with nothing to do loads no model."""
    if not (pending := pending_blocks(team, data, vectors.finished)):
        return
    mine, done, candidates = own_blocks(team, data, pending), len(data) - data.rows_in(pending), dict[str, Matrix]()
    with out_of_memory_advice("Lower train.micro_batch_tokens."):
        model = load() if mine else None
        with signals.deferred(), progress(title, len(data), done) as advance:
            for block, samples in prefetch(data.read_once(mine)):
                assert model
                vectors.write(block.digest, _of_block(model, settings, samples, candidates))
                advance(0, at_least=done + team.count(title, len(samples)))
                if signals.requested():
                    break
            signals.stop_together(team, "Stopped, with every finished block stored.")
            advance(0, at_least=len(data))


def _of_block(model: Model, settings: Embedding, samples: list[Sample], candidates: dict[str, Matrix]) -> VectorsByKey:
    """Only candidates, which many rows list, are carried from block to block.

    Any other vector depends on its block alone, so its rounding is the same however the work is shared out.
    """
    items = [item for sample in samples for item in sample.turns]
    known = {item.key: candidates[item.key] for item in items if item.key in candidates}
    found = known | dict(embed(model, settings, (item for item in items if item.key not in known)))
    candidates |= {item.key: found[item.key] for item in items if item.role == "candidate"}
    return found
