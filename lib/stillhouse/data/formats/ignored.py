"""Cells that hold pictures or audio, and that no field reads."""

import re
from typing import Any

from stillhouse.data.formats.cells import Cells, as_list
from stillhouse.data.media import AUDIO_NAME, AUDIO_SIGNATURE, PICTURE_NAME, VIDEO_NAME, from_base64, is_bare_base64
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source

_ANOTHER_PICTURE = re.compile(r"\d$|teacher")


def refuse_ignored_media(cells: Cells, source: Source) -> None:
    """Training without them, because their column has another name, would be a silent wrong result."""
    _refuse_ignored_audio(cells, source)
    _refuse_ignored_pictures(cells, source)


def _refuse_ignored_audio(cells: Cells, source: Source) -> None:
    if None in (source.columns.get("audio", ""), source.columns.get("audios", "")):
        return
    for column, value in cells.unread().items():
        if looks_like_audio(value, by_name=not cells.expects_audio()):
            raise RowError(
                f"Column {column!r} holds audio that would be ignored. On the source, set columns: {{audio: {column}}} "
                f"to play it to the student, {{teacher_audio: {column}}} for the teacher alone, "
                f"or {{{column}: null}} to ignore it."
            )


def _refuse_ignored_pictures(cells: Cells, source: Source) -> None:
    if None in (source.columns.get("image", ""), source.columns.get("images", "")):
        return
    has_its_own = cells.expects_media() or cells.has_column("problem_image_0")
    for column, value in cells.unread().items():
        # Beside a picture, a file name such as `image_path` only says where that picture came from.
        by_name = not has_its_own or bool(_ANOTHER_PICTURE.search(column))
        if looks_like_picture(value, by_name) and not looks_like_audio(value, by_name=False):
            is_video = any(VIDEO_NAME.search(item) for item in as_list(value) if isinstance(item, str))
            field = "video" if is_video else "images" if has_its_own else "image"
            raise RowError(
                f"Column {column!r} holds pictures that would be ignored. On the source, set columns: "
                f"{{{field}: {column}}} to show them to the student, "
                f"{{teacher_images: {column}}} for the teacher alone, or {{{column}: null}} to ignore them."
            )


def looks_like_audio(value: Any, by_name: bool) -> bool:
    """`by_name` also counts text that ends like the name of a sound file."""
    if isinstance(value, dict):
        is_array = {"array", "sampling_rate"} <= value.keys()
        return is_array or looks_like_audio(value.get("bytes") or value.get("path"), by_name=True)
    if isinstance(value, list) or (isinstance(value, str) and by_name and as_list(value) != [value]):
        return any(looks_like_audio(item, by_name) for item in as_list(value))
    if isinstance(value, str):
        is_encoded = is_bare_base64(value) and AUDIO_SIGNATURE.match(from_base64(value[:16]))
        return value.startswith("data:audio/") or bool(is_encoded or (by_name and AUDIO_NAME.search(value)))
    return isinstance(value, bytes) and bool(AUDIO_SIGNATURE.match(value))


def looks_like_picture(value: Any, by_name: bool) -> bool:
    """`by_name` also counts text that ends like the name of a picture or a video, and bare base64."""
    if isinstance(value, list):
        return any(looks_like_picture(item, by_name) for item in value)
    if isinstance(value, str) and by_name and (items := as_list(value)) != [value]:
        return looks_like_picture(items, by_name)
    if isinstance(value, dict):
        return "bytes" in value and looks_like_picture(value["bytes"] or value.get("path"), by_name=True)
    if isinstance(value, str):
        is_named = by_name and (PICTURE_NAME.search(value) or VIDEO_NAME.search(value) or is_bare_base64(value))
        return value.startswith("data:image/") or bool(is_named)
    return isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8", b"RIFF", b"GIF8", b"BM", b"II*"))
