"""Rows that hold a chat: a list of roles and contents."""

import json
from typing import Any

from stillhouse.data.formats.cells import MARKER, Cells, as_text
from stillhouse.data.sample import Image, Part, Role, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.schema import Source

_ROLES: tuple[Role, ...] = ("system", "user", "assistant")


def read(cells: Cells, source: Source) -> list[Turn]:
    images = cells.images("image", "images")
    chat = [_message(message, cells) for message in _listed(cells.get("messages"))]
    roles = [role for role, _ in chat]
    if "user" not in roles or roles[-1] != "assistant" or roles.index("assistant") < roles.index("user"):
        raise RowError("A chat needs a user turn before the first assistant turn, and must end with the assistant.")

    opening = chat[roles.index("user")][1]
    places = sum(parts.count(None) for _, parts in chat)
    if places == 0:
        opening[:0] = [None] * len(images)
    elif places != len(images):
        raise RowError(f"The chat marks {places} places for images, but the row has {len(images)}.")
    opening += cells.hints()

    unplaced = iter(images)
    turns = [Turn(role, tuple(part or next(unplaced) for part in parts)) for role, parts in chat]
    for number, turn in enumerate(turns, 1):
        if turn.role == "assistant" and not turn.text.strip():
            raise RowError(f"Message {number} is the assistant's and has no text.")
    return [turn for turn in turns if turn.role != "system" or turn.text]


def _listed(messages: Any) -> list[dict[str, Any]]:
    try:
        messages = json.loads(messages) if isinstance(messages, str) else messages
    except ValueError:
        messages = None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RowError("messages must be a list of {role, content}.")
    return messages


def _message(message: dict[str, Any], cells: Cells) -> tuple[Role, list[Part | None]]:
    """A role and its parts. None stands for the row's next image."""
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise RowError(f"A message has the role {role!r}. Use {', '.join(_ROLES)}.")
    if message.get("tool_calls"):
        raise RowError("A message has tool calls, which are not supported.")
    if isinstance(content, list):
        return role, [_part(item, cells) for item in content] or [Text("")]
    text = as_text("" if content is None else content, "content of a message")
    first, *rest = text.split(MARKER) if cells.expects_pictures() and role == "user" else [text]
    parts = [Text(first), *(part for piece in rest for part in (None, Text(piece)))]
    return role, [part for part in parts if part != Text("")] or [Text("")]


def _part(item: Any, cells: Cells) -> Part | None:
    kind = item.get("type") if isinstance(item, dict) else type(item).__name__
    if kind == "text":
        return Text(as_text(item.get("text"), "text of a message"))
    if kind not in ("image", "image_url"):
        raise RowError(f"A message has content of type {kind!r}. Use text or image.")
    inline = item.get("image") or item.get("image_url") or item.get("path") or item.get("url")
    return Image(cells.picture(inline)) if inline else None
