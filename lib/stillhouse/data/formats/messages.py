"""Rows that hold a list of roles and contents, as TRL, ms-swift, LLaMA-Factory and OpenAI write it."""

from stillhouse.data.formats.cells import Cells
from stillhouse.data.formats.chat import listed_messages, turns_of
from stillhouse.data.sample import Turn
from stillhouse.recipe.data import Source


def read(cells: Cells, source: Source) -> list[Turn]:
    return turns_of(listed_messages(cells.get("messages"), "messages"), cells, source)
