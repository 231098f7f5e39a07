"""From messages to turns, with the row's pictures, videos and audio in the places that the messages mark."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from stillhouse.data.formats.cells import Cells, as_list, as_text
from stillhouse.data.formats.grounding import grounded
from stillhouse.data.media import AUDIO_NAME, PICTURE_NAME
from stillhouse.data.sample import Audio, Image, Part, Role, Text, Turn
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

_ROLES: tuple[Role, ...] = ("system", "user", "assistant")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "developer": "system"}
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
_Piece = Part | str
"""`image`, `video` or `audio` stands for the row's next one."""


def listed_messages(value: Any, field: str) -> list[dict[str, Any]]:
    """Each with a `role` and a `content`, whatever their names and their case were."""
    items = as_list(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        # The `datasets` library stores a sequence of structures as a structure of lists.
        items = [dict(zip(value, cells, strict=True)) for cells in zip_longest(*value.values())]
    if not all(isinstance(item, dict) for item in items):
        raise RowError(f"{field} must be a list of {{role, content}} or of {{from, value}}.")
    messages = [{str(key).lower(): cell for key, cell in item.items() if cell is not None} for item in items]
    for message in messages:
        role = str(message.get("role", message.get("from", ""))).strip().lower()
        message |= {"role": _OTHER_NAMES.get(role, role), "content": message.get("content", message.get("value"))}
    return messages


def with_tagged_media(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Qwen-VL's and Qwen-Audio's data name a file inside the text, as `<img>a.png</img>` or `<audio>a.wav</audio>`."""

    def content(text: str) -> list[dict[str, str]] | str:
        first, *rest = re.split(r"<(img|audio)>([^<>]+)</\1>", text)
        pieces = [("text", first)]
        for tag, name, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if "://" not in name and not (PICTURE_NAME if tag == "img" else AUDIO_NAME).search(name):
                return text
            pieces += [("image" if tag == "img" else tag, name), ("text", following)]
        return [{"type": kind, kind: piece} for kind, piece in pieces if piece] if rest else text

    tagged = (m["role"] == "user" and isinstance(m["content"], str) for m in messages)
    return [m | {"content": content(m["content"])} if may else m for m, may in zip(messages, tagged, strict=True)]


def turns_of(messages: list[dict[str, Any]], cells: Cells, source: Source) -> list[Turn]:
    media: dict[str, Sequence[Sequence[Part]]] = {
        "audio": cells.heard("audio", "audios"),
        "video": cells.videos(source),
        "image": [[image] for image in cells.images("image", "images")],
    }
    # LLaVA marks a video as it marks a picture.
    markers = {"<image>": "image" if media["image"] or not media["video"] else "video"} if cells.expects_media() else {}
    markers |= {"<video>": "video"} if media["video"] else {}
    markers |= {"<audio>": "audio"} if cells.expects_audio() else {}
    if len(messages) == 1 and messages[0]["role"] == "assistant" and any(media.values()):
        chat = _interleaved(_pieces(messages[0]["content"], markers, cells, source))
    else:
        chat = [_message(message, markers, cells, source) for message in messages]
    if not cells.needs_answer and chat and chat[-1][0] == "user":
        chat.append(("assistant", [Text("")]))
    roles = [role for role, _ in chat]
    if "user" not in roles or roles[-1] != "assistant" or roles.index("assistant") < roles.index("user"):
        raise RowError("A chat needs a user turn before the first assistant turn, and must end with the assistant.")

    opening = chat[roles.index("user")][1]
    for kind, items in media.items():
        places = sum(pieces.count(kind) for _, pieces in chat)
        if places == 0:
            opening[:0] = [kind] * len(items)
        elif places != len(items):
            raise RowError(
                f"The chat marks {places} places for {kind}{'s' * (kind != 'audio')}, but the row has {len(items)}."
            )
    opening += cells.hints()

    context = {n for n, message in enumerate(messages) if message["role"] == "assistant" and _is_left_out(message)}
    unplaced = {kind: iter(items) for kind, items in media.items()}
    turns = [
        Turn(
            role,
            tuple(part for p in pieces for part in (next(unplaced[p]) if isinstance(p, str) else [p])) or (Text(""),),
            n in context,
        )
        for n, (role, pieces) in enumerate(chat)
    ]
    for number, turn in enumerate(turns, 1):
        if turn.role == "assistant" and not turn.text.strip() and (cells.needs_answer or number < len(turns)):
            raise RowError(f"Message {number} is the assistant's and has no text.")
        is_medium = turn.text.strip() in markers and any(media.values())
        if turn.role == "assistant" and (is_medium or any(isinstance(part, Audio) for part in turn.parts)):
            raise RowError(f"Message {number} answers with a picture or audio, and only text can be trained on.")
    turns = grounded([turn for turn in turns if turn.role != "system" or turn.text], cells, source)
    while turns and (turns[-1].role != "assistant" or turns[-1].is_context):
        turns.pop()
    if not turns:
        raise RowError("Every assistant's message is left out of the loss by its weight or loss. Remove the row.")
    return turns


def _is_left_out(message: dict[str, Any]) -> bool:
    return any(message.get(key) in (0, "0.0") for key in ("weight", "loss", "train"))


def _message(
    message: dict[str, Any], markers: dict[str, str], cells: Cells, source: Source
) -> tuple[Role, list[_Piece]]:
    role = message["role"]
    if role not in _ROLES:
        found = f"the role {role[:40]!r}" if role else "no role"
        raise RowError(f"A message has {found}. Use {', '.join(_ROLES)}.")
    if message.get("tool_calls") or message.get("function_call"):
        raise RowError("A message has tool calls, which are not supported.")
    return role, _pieces(message["content"], markers if role == "user" else {}, cells, source)


def _pieces(content: Any, markers: dict[str, str], cells: Cells, source: Source) -> list[_Piece]:
    if isinstance(content, list):
        return [piece for item in content for piece in _listed_part(item, cells, source)] or [Text("")]
    text = as_text("" if content is None else content, "content of a message")
    pieces = re.split(f"({'|'.join(markers)})", text) if markers else [text]
    return [markers.get(piece) or Text(piece) for piece in pieces if piece] or [Text("")]


def _listed_part(item: Any, cells: Cells, source: Source) -> list[_Piece]:
    name = item.get("type") if isinstance(item, dict) else type(item).__name__
    if not (kind := _KINDS.get(str(name))):
        raise RowError(f"A message has content of type {name!r}. Use text, image, video or audio.")
    if kind == "text":
        return [Text(as_text(item.get("text"), "text of a message"))]
    if not (inline := next(filter(None, map(item.get, (kind, f"{kind}_url", name, "path", "url", "base64"))), None)):
        return [kind]
    if kind == "audio":
        return [*cells.audio(inline)]
    return [*cells.frames(inline, source)] if kind == "video" else [Image(cells.picture(inline))]


def _interleaved(pieces: list[_Piece]) -> list[tuple[Role, list[_Piece]]]:
    """ms-swift's rows for pre-training are one text with pictures in it. The text after each is its answer."""
    chat: list[tuple[Role, list[_Piece]]] = [("user", [])]
    for piece in pieces:
        has_picture = len(chat) > 1 or any(not isinstance(each, Text) for each in chat[0][1])
        is_answer = isinstance(piece, Text) and piece.text.strip() and (has_picture or len(pieces) == 1)
        role: Role = "assistant" if is_answer else "user"
        if chat[-1][0] != role:
            chat.append((role, []))
        chat[-1][1].append(piece)
    return chat
