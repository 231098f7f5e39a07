"""A row's cells under our field names, read as text, pictures or audio."""

import ast
import io
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from tokenize import STRING, TokenError, generate_tokens
from typing import Any

from stillhouse.data.audio import Clip, encode_sound
from stillhouse.data.images import Picture
from stillhouse.data.media import (
    PICTURE_NAME,
    Places,
)
from stillhouse.data.sample import Audio, Image, Part, Text
from stillhouse.data.video import Video, evenly_spaced
from stillhouse.errors import RowError
from stillhouse.recipe.data import Source, Track

MEDIA_FIELDS = (
    *("image", "images", "video", "videos", "teacher_image", "teacher_images"),
    *("audio", "audios", "audio_path", "teacher_audio", "teacher_audios"),
)
_FRAMES = 8
_LONGEST_LITERAL = 1 << 20
"""Python's parser needs hundreds of times its input in memory."""


@dataclass(frozen=True)
class Hearing:
    channels: int = 2
    """That the model takes."""
    track: Track | None = None
    seconds: float | None = None


class Cells:
    def __init__(
        self,
        row: dict[str, Any],
        columns: dict[str, str | None],
        places: Places,
        hints: bool,
        answers: bool,
        hearing: Hearing,
    ) -> None:
        self._row = row
        self._cells = {column.strip().lower(): value for column, value in row.items()} | row
        self._columns = columns
        self._taken = {column.strip().lower() for column in columns.values() if column}
        self._places, self.hearing = places, hearing
        self._read = {field.lower() for field, column in columns.items() if column is None}
        self.passed_over: list[str] = []
        self.wants_hints, self.needs_answer = hints, answers

    def of(self, row: dict[str, Any]) -> "Cells":
        """Another row of the same file."""
        return Cells(row, self._columns, self._places, self.wants_hints, True, self.hearing)

    def has(self, field: str) -> bool:
        """Whether the cell holds something. Unlike `get`, it does not count as a use."""
        return not is_empty(self._cells.get(self.column(field)))

    def has_column(self, field: str) -> bool:
        return self.column(field) in self._cells

    def expects_media(self) -> bool:
        return self.has_column("image") or self.has_column("images") or self.has("video") or self.has("videos")

    def get(self, field: str, default: Any = None) -> Any:
        """The cell, or the default where it is absent, null, NaN or empty."""
        column = self.column(field)
        self._read.add(column.strip().lower())
        value = self._cells.get(column)
        return default if is_empty(value) else value

    def unread(self) -> dict[str, Any]:
        """Cells that hold something that nothing asked for, and that the source does not ignore on purpose."""
        unread = ((name, value) for name, value in self._row.items() if name.strip().lower() not in self._read)
        return {name: value for name, value in unread if not is_empty(value)}

    def text(self, field: str, default: str | None = None) -> str:
        """Without a default, the cell is required."""
        value = self.get(field, default)
        if value is None:
            raise RowError(f"The row has no {field}.")
        return as_text(value, field)

    def answer(self, field: str = "answer") -> str:
        return self.text(field, None if self.needs_answer else "")

    def images(self, *fields: str, privileged: bool = False) -> list[Image]:
        values = self._media(*fields)
        if privileged and not self.wants_hints:
            return []
        return [Image(self.picture(value), privileged) for value in values]

    def shown(self, source: Source) -> list[Part]:
        """The student's pictures, then the frames of its videos, then its audio."""
        frames = [frame for frames in self.videos(source) for frame in frames]
        return [*self.images("image", "images"), *frames, *self.clips("audio", "audios")]

    def expects_audio(self) -> bool:
        return self.has_column("audio") or self.has_column("audios")

    def clips(self, *fields: str, optional: bool = False) -> list[Audio]:
        """If they are `optional`, a model without ears does without them."""
        clips = [part for each in self.heard(*fields) for part in each]
        if clips and optional and not self.hearing.channels:
            self.passed_over += [f"{self.column(field)} (the model has no ears)" for field in fields if self.has(field)]
            return []
        return clips

    def heard(self, *fields: str) -> list[list[Audio]]:
        """What the track leaves of each clip."""
        return list(map(self.audio, self._media(*fields)))

    def audio(self, value: Any) -> list[Audio]:
        is_mono = self.hearing.channels == 1 or self.hearing.track == "vision_mono"
        return [] if self.hearing.track == "vision_only" else [Audio(self._clip(value, is_mono))]

    def videos(self, source: Source) -> list[list[Image]]:
        """The frames of each."""
        values = list(filter(None, self._media("video", "videos")))
        if values and all(isinstance(value, str) and PICTURE_NAME.search(value) for value in values):
            values = values if all(value.lower().endswith(".gif") for value in values) else [values]
        return [self.frames(value, source) for value in values]

    def frames(self, value: Any, source: Source) -> list[Image]:
        """Of a video file, or of a list of pictures that were taken from one."""
        count = source.frames or _FRAMES
        if isinstance(value, list):
            return [Image(self.picture(item)) for item in evenly_spaced(value, min(count, len(value)))]
        return list(map(Image, Video(self._places.content(value), count).frames()))

    def hints(self) -> list[Part]:
        text = self.text("teacher_text", "")
        images = self.images("teacher_image", "teacher_images", privileged=True)
        clips = [Audio(self._clip(v), True) for v in self._media("teacher_audio", "teacher_audios") if self.wants_hints]
        return [*images, *clips, *([Text(text, True)] if text else [])]

    def picture(self, value: Any) -> Picture:
        return Picture(self._places.content(value))

    def _clip(self, value: Any, is_mono: bool = False) -> Clip:
        if isinstance(value, dict) and any(value.get(key) is not None for key in ("start", "end", "offset")):
            raise RowError("The audio names a start or an end, and only whole files are read. Cut it into clips.")
        if isinstance(value, dict) and value.get("array") is not None:
            value = encode_sound(value["array"], value.get("sampling_rate"))
        elif isinstance(value, dict):
            value = value.get("data") or value
        return Clip(self._places.content(value), self.hearing.seconds, is_mono)

    def _media(self, *fields: str) -> list[Any]:
        values = (value for field in fields for value in as_list(self.get(field, []), "[{"))
        return [value for value in values if not is_empty(value)]

    def column(self, field: str) -> str:
        column = self._columns.get(field, field)
        # With {teacher_images: images}, the student must not get that column under its own name.
        taken = field in MEDIA_FIELDS and field not in self._columns and field in self._taken
        if column is None or taken:
            return "\0"
        return column if column in self._cells else column.strip().lower()


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {"bytes": None, "path": None}) or (isinstance(value, float) and math.isnan(value))


def as_list(value: Any, openings: str = "[") -> list[Any]:
    """A list, also where CSV has made text of it: JSON, or what pandas writes. Anything else is a list of one."""
    if isinstance(value, str) and value.lstrip().startswith(tuple(openings)):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            with suppress(ValueError, SyntaxError, TokenError, TypeError, RecursionError, MemoryError):
                value = ast.literal_eval(_with_commas(value.strip())) if len(value) < _LONGEST_LITERAL else value
    return value if isinstance(value, list) else [value]


def _with_commas(literal: str) -> str:
    """NumPy prints an array without them, and Python would join its texts into one."""
    tokens = [token for token in generate_tokens(io.StringIO(literal).readline) if token.string.strip()]
    ends = (before.type == STRING or before.string == "}" for before in tokens)
    starts = [after.type == STRING or after.string == "{" for after in tokens[1:]] + [False]
    return " ".join(t.string + "," * (end and start) for t, end, start in zip(tokens, ends, starts, strict=True))


def as_text(value: Any, field: str) -> str:
    if not isinstance(value, str | int | float | Decimal):
        raise RowError(f"The {field} must be text or a number, not {type(value).__name__}.")
    text = str(value)
    if re.search("[\ud800-\udfff]", text):
        raise RowError(f"The {field} holds half of a Unicode surrogate pair.")
    return text
