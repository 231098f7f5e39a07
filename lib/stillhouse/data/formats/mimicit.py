"""MIMIC-IT's instructions, each after the examples that are its context. `tables/mimicit.py` looks those up."""

from stillhouse.data.formats.cells import Cells
from stillhouse.data.sample import Text, Turn
from stillhouse.digests import digest
from stillhouse.errors import RowError
from stillhouse.recipe.data import MimicIt, Source


def read(cells: Cells, source: Source) -> list[Turn]:
    settings = source.mimicit or MimicIt()
    cells.get("rel_ins_ids")
    if cells.get("image_ids") and not settings.images_path and settings.group != "TEXT_ONLY":
        raise RowError("The row names its images by id. On the source, set mimicit.images_path to their file.")
    chain = [*map(cells.of, cells.get("in_context", []) if source.mimicit else ()), cells]
    images = [example.shown(source) for example in chain]
    ids = [example.get("image_ids") for example in chain]
    # Unless a group says otherwise, an example about other pictures than the row's shows its own.
    if settings.group != "IMAGE_TEXT_IN_CONTEXT" and (settings.group or all(each == ids[-1] for each in ids)):
        images = [images[-1], *[[]] * (len(chain) - 1)]

    turns = []
    if descriptions := list(filter(None, settings.task_description)):
        chosen = int(digest(str(cells.get("id"))), 16) % len(descriptions)
        turns.append(Turn("system", (Text(descriptions[chosen]),)))
    for example, shown in zip(chain, images, strict=True):
        hints = cells.hints() if example is cells else []
        turns.append(Turn("user", (*shown, Text(example.text("instruction")), *hints)))
        turns.append(Turn("assistant", (Text(example.answer()),)))
    return turns
