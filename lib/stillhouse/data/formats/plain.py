"""Rows of pictures, a question and an answer."""

from stillhouse.data.formats.cells import Cells
from stillhouse.data.sample import Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.schema import Source


def read(cells: Cells, source: Source) -> list[Turn]:
    question = cells.text("question", source.prompt)
    if cells.expects_media():
        pictures, videos = len(cells.images("image", "images")), len(cells.videos(source))
        question = _without_markers(question, ("<image>", "<video>") if videos else ("<image>",), pictures + videos)
    return [
        Turn("user", (*cells.shown(source), Text(question), *cells.hints())),
        Turn("assistant", (Text(cells.answer()),)),
    ]


def _without_markers(question: str, markers: tuple[str, ...], pictures: int) -> str:
    """LLaVA's data marks a picture at the question's start, or on its last line. Anywhere else it is text."""
    for number in range(pictures + 1):
        if not question.startswith(markers) and not question.endswith(tuple(f"\n{marker}" for marker in markers)):
            break
        if number == pictures:
            raise RowError(f"The question marks more places for images than the {pictures} that the row has.")
        question = question.partition(">")[2].lstrip() if question.startswith(markers) else question.rpartition("\n")[0]
    return question
