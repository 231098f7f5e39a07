"""Rows of pictures, a question and an answer."""

from stillhouse.data.formats.cells import Cells
from stillhouse.data.sample import Text, Turn
from stillhouse.recipe.schema import Source


def read(cells: Cells, source: Source) -> list[Turn]:
    question = Text(cells.text("question", source.prompt))
    return [
        Turn("user", (*cells.images("image", "images"), question, *cells.hints())),
        Turn("assistant", (Text(cells.text("answer")),)),
    ]
