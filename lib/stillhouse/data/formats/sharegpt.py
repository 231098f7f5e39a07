"""ShareGPT's and LLaVA's conversations: `from` and `value`, or pairs of `human` and `assistant`."""

import re

from stillhouse.data.formats.cells import Cells
from stillhouse.data.formats.chat import listed_messages, turns_of, with_tagged_media
from stillhouse.data.sample import Turn
from stillhouse.recipe.data import Source

_MARKER_ON_ITS_LINE = re.compile(r"\n?(<image>|<video>|<audio>)\n?")


def read(cells: Cells, source: Source) -> list[Turn]:
    messages = []
    for item in listed_messages(cells.get("conversations") or cells.get("conversation"), "conversations"):
        if (question := item.get("human", item.get("user"))) is None:
            messages.append(item)
        else:
            answer = item.get("assistant", item.get("gpt"))
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    has_markers = cells.expects_media() or cells.expects_audio()
    for message in messages:
        # LLaVA's line break belongs to its prompt format, and each model's template writes its own.
        if isinstance(message["content"], str) and message["role"] == "user" and has_markers:
            message["content"] = _MARKER_ON_ITS_LINE.sub(r"\1", message["content"])
    return turns_of(with_tagged_media(messages), cells, source)
