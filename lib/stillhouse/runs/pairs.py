"""Whether rows of queries and targets can be used: each by a model, and all together."""

from stillhouse.data.dataset import Dataset
from stillhouse.data.facts import Size
from stillhouse.data.index import Inspector
from stillhouse.data.sample import Sample, Turn
from stillhouse.digests import digest
from stillhouse.errors import InputError, RowError
from stillhouse.models.embedding import Embedding, render_item
from stillhouse.models.rendering import Renderer

_REMEMBERED = 1 << 16


def pair_inspector(renderer: Renderer, settings: Embedding, limit: int | None) -> Inspector:
    """A row's length is that of its longest item."""
    candidates: dict[str, Size] = {}  # Many rows list the same ones.

    def size_of(item: Turn) -> Size:
        if (size := candidates.get(item.key)) is None:
            sequence = render_item(renderer, settings, item, limit)
            size = Size(len(sequence), 0, *sequence.embeddings)
            if item.role == "candidate" and len(candidates) < _REMEMBERED:
                candidates[item.key] = size
        return size

    def inspect(sample: Sample) -> Size:
        sizes = list(map(size_of, sample.turns))
        if (
            sample.turns[-1].role == "candidate"
            and len({item.key for item in sample.turns if item.role != "query"}) < 2
        ):
            raise RowError("The row has no candidate but its own target.")
        pictures = {picture: tokens for size in sizes for picture, tokens in size.pictures.items()}
        clips = {clip: tokens for size in sizes for clip, tokens in size.clips.items()}
        return Size(max(size.tokens for size in sizes), 0, pictures, clips)

    return Inspector(digest(renderer.fingerprint, renderer.context_length, limit, settings.model_dump()), inspect)


def require_wrong_targets(data: Dataset) -> None:
    """Without any, a model learns nothing and scores 100%. It reads only until it has seen one."""
    queries, targets = set[str](), set[str]()
    for query, target, *others in (sample.turns for sample in data.samples()):
        queries.add(query.key)
        targets.add(target.key)
        if min(len(queries), len(targets)) > 1 or any(item.key != target.key for item in others):
            return
    raise InputError(
        f"{data.key}, {', '.join(data.sources)}: the {len(data):,} usable rows have one query or one target between "
        "them and no negatives, so no target is ever wrong. Add rows or negatives."
    )
