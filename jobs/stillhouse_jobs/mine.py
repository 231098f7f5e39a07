"""The collect job for retrieval: the starting model embeds every row, and each query gets its nearest wrong targets."""

from functools import partial

import torch

from stillhouse.data.dataset import Dataset
from stillhouse.data.pool import Pool
from stillhouse.models.hardware import out_of_memory_advice, pick_device
from stillhouse.objectives.contrastive.mining import mine
from stillhouse.recipe.objectives import Contrastive
from stillhouse.runs.run import Run
from stillhouse.runs.sharing import own_blocks, pending_blocks
from stillhouse.runs.vectors import store_vectors
from stillhouse.telemetry import counted, log, progress, warn
from stillhouse.traces.vectors import Vectors


def mine_negatives(run: Run, settings: Contrastive) -> None:
    data, negatives, team = run.usable(run.train_data), run.negatives, run.team
    if not (pending := pending_blocks(team, data, negatives.finished)):
        log(f"Nothing to collect: the negatives of all {len(data):,} rows are in {negatives.place}.")
    else:
        vectors, load = run.vectors(run.student, run.embedding), partial(run.load, run.student)
        store_vectors(team, "Embedding", load, run.embedding, data, vectors)
        with out_of_memory_advice("A source's targets must fit on the device as vectors. Split the source."):
            counts = _mine_share(run, settings, data, own_blocks(team, data, pending), vectors)
        rows, found = map(sum, zip(*team.gather(counts), strict=True))
        log(f"Mined {counted(found, 'negative')} for {counted(rows, 'row')} into {negatives.place}.")
        if not found:
            warn("No wrong target scored low enough to be mined. Lower objective.mine.margin.")
    if team.leads:
        run.folder.note_progress("collect", len(data), len(data), traces=negatives.place.below(run.store))


def _mine_share(run: Run, settings: Contrastive, data: Dataset, blocks: set[str], vectors: Vectors) -> tuple[int, int]:
    """Returns the numbers of rows and of negatives. A block that several sources have is mined in the first."""
    assert settings.mine
    rows = found = 0
    with progress("Mining", len(data)) as advance:
        for source in data.by_source():
            if not (here := blocks & {block.digest for block in source.blocks}):
                continue
            pool, blocks = Pool(source.samples()), blocks - here
            matrix = torch.from_numpy(pool.matrix(vectors.read(b.digest) for b in source.blocks)).to(pick_device())
            for block, samples in source.read_once(here):
                mined = mine(samples, vectors.read(block.digest), pool, matrix, settings.mine)
                run.negatives.write(block.digest, dict(zip(block.positions, mined, strict=True)))
                rows, found = rows + len(samples), found + sum(map(len, mined))
                advance(0, at_least=run.team.count("mined", len(samples)))
        run.team.meet()
        advance(0, at_least=len(data))
    return rows, found
