"""Whether a model can take a row of queries and targets."""

from stillhouse.data.facts import Size
from stillhouse.data.index import Inspector
from stillhouse.data.sample import Sample, Turn
from stillhouse.digests import digest
from stillhouse.models.embedding import embedding_of, render_item
from stillhouse.models.rendering import Renderer
from stillhouse.recipe.schema import Embedding

_REMEMBERED = 1 << 16


def pair_inspector(renderer: Renderer, settings: Embedding, limit: int | None) -> Inspector:
    """A row's length is that of its longest item."""
    candidates: dict[str, Size] = {}  # Many rows list the same ones.

    def size_of(item: Turn) -> Size:
        if (size := candidates.get(item.key)) is None:
            sequence = render_item(renderer, settings, item, limit)
            size = Size(len(sequence), 0, {slots.picture.digest: len(slots.positions) for slots in sequence.slots})
            if item.role == "candidate" and len(candidates) < _REMEMBERED:
                candidates[item.key] = size
        return size

    def inspect(sample: Sample) -> Size:
        sizes = list(map(size_of, sample.turns))
        pictures = {picture: tokens for size in sizes for picture, tokens in size.pictures.items()}
        return Size(max(size.tokens for size in sizes), 0, pictures)

    return Inspector(
        digest(renderer.fingerprint, renderer.context_length, limit, embedding_of(settings).model_dump()), inspect
    )
