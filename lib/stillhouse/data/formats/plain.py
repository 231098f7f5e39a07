"""Rows of pictures, a question and an answer."""

from stillhouse.data.formats.cells import MARKER, Cells
from stillhouse.data.sample import Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.schema import Source


def read(cells: Cells, source: Source) -> list[Turn]:
    images, question = cells.images("image", "images"), cells.text("question", source.prompt)
    if cells.expects_pictures():
        question = _without_markers(question, len(images))
    return [
        Turn("user", (*images, Text(question), *cells.hints())),
        Turn("assistant", (Text(cells.text("answer")),)),
    ]


def _without_markers(question: str, pictures: int) -> str:
    """LLaVA's data marks a picture at the question's start, or on its last line. Anywhere else it is text."""
    for number in range(pictures + 1):
        if not question.startswith(MARKER) and not question.endswith(f"\n{MARKER}"):
            break
        if number == pictures:
            raise RowError(f"The question marks more places for images than the {pictures} that the row has.")
        if question.startswith(MARKER):
            question = question.removeprefix(MARKER).lstrip()
        else:
            question = question.removesuffix(f"\n{MARKER}")
    return question
