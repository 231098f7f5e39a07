"""ThinkMorph's rows: reasoning in words, with visual thoughts that the teacher alone sees."""

from stillhouse.data.formats.cells import Cells
from stillhouse.data.sample import Part, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

SIGNS = ("problem_image_0", "resoning_thought_0", "reasoning_thought_0", "full_text_only_thought")
FIELDS = r"pid|full_text_only_thought|(problem_image|reasoning_image|rea?soning_thought)_[0-7]"
_SUFFIXES = range(8)


def read(cells: Cells, source: Source) -> list[Turn]:
    problem = [*cells.shown(source), *cells.images(*(f"problem_image_{i}" for i in _SUFFIXES))]
    question = Text(cells.text("question", source.prompt))
    answer = Text(cells.answer() and f"<answer>{cells.answer()}</answer>")
    # The published files spell it "resoning".
    thoughts = [cells.text(f"resoning_thought_{i}", cells.text(f"reasoning_thought_{i}", "")) for i in _SUFFIXES]
    visuals = [cells.images(f"reasoning_image_{i}", privileged=True) for i in _SUFFIXES]
    hints = cells.hints()

    reasoning: list[Part] = []
    if source.interleaved:
        for thought, images in zip(thoughts, visuals, strict=True):
            reasoning += [*_thinking(thought), *images]
    else:
        reasoning += _thinking(cells.text("full_text_only_thought", " ".join(filter(None, thoughts))))
        hints[:0] = [image for images in visuals for image in images]
    if cells.needs_answer and not any(isinstance(part, Text) for part in reasoning):
        raise RowError("The row has no thought.")
    return [Turn("user", (*problem, question, *hints)), Turn("assistant", (*reasoning, answer))]


def _thinking(thought: str) -> list[Text]:
    # The newline ends a token, so the text splits the same way with and without a picture after it.
    return [Text(f"<think>{thought}</think>\n")] if thought else []
