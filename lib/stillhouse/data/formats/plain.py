"""Rows of pictures, audio, a question and an answer."""

from stillhouse.data.formats.cells import Cells
from stillhouse.data.sample import Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source


def read(cells: Cells, source: Source) -> list[Turn]:
    question = cells.text("question", source.prompt)
    counts = {"<image>": len(cells.images("image", "images"))} if cells.expects_media() else {}
    counts |= {"<video>": len(videos)} if (videos := cells.videos(source)) else {}
    counts |= {"<audio>": len(cells.heard("audio", "audios"))} if cells.expects_audio() else {}
    question = _without_markers(question, tuple(counts), sum(counts.values()))
    return [
        Turn("user", (*cells.shown(source), Text(question), *cells.hints())),
        Turn("assistant", (Text(cells.answer()),)),
    ]


def _without_markers(question: str, markers: tuple[str, ...], media: int) -> str:
    """LLaVA's data marks a picture at the question's start, or on its last line. Anywhere else it is text."""
    for number in range(media + 1):
        if not question.startswith(markers) and not question.endswith(tuple(f"\n{marker}" for marker in markers)):
            break
        if number == media:
            raise RowError(f"The question marks more places for images or audio than the {media} that the row has.")
        question = question.partition(">")[2].lstrip() if question.startswith(markers) else question.rpartition("\n")[0]
    return question
