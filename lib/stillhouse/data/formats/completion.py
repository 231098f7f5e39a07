"""A prompt and its completion: TRL's, ms-swift's `query` and `response`, and Alpaca's `instruction` and `output`."""

from typing import Any

from stillhouse.data.formats.cells import Cells, as_list
from stillhouse.data.formats.chat import listed_messages, turns_of, with_tagged_media
from stillhouse.data.sample import Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

PAIRS = (("prompt", "completion"), ("query", "response"), ("prompt", "response"), ("instruction", "output"))


def read(cells: Cells, source: Source) -> list[Turn]:
    prompt, completion = max(PAIRS, key=lambda pair: sum(map(cells.has, pair)))
    asked = [message | {"loss": False} for message in _messages(cells, prompt, "user", source.prompt)]
    if prompt == "instruction" and (addition := cells.text("input", "")):
        asked[-1]["content"] = f"{cells.text(prompt, source.prompt)}\n{addition}"
    messages = [
        *_history(cells),
        *asked,
        *_messages(cells, completion, "assistant", None if cells.needs_answer else ""),
    ]
    return turns_of(with_tagged_media(messages), cells, source)


def _messages(cells: Cells, field: str, role: str, default: str | None = None) -> list[dict[str, Any]]:
    value = cells.get(field)
    items = as_list(value)
    # Text may look like a list too, so only a list of messages counts as one.
    is_chat = items and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
    if isinstance(value, list) or is_chat:
        return listed_messages(items, field)
    return [{"role": role, "content": cells.text(field, default)}]


def _history(cells: Cells) -> list[dict[str, Any]]:
    pairs = as_list(cells.get("history", []))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise RowError("history must be a list of [query, response] pairs.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
