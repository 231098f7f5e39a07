"""The ways in which a cell holds a picture, a video or a sound, or says where it is."""

import base64
import binascii
import re
from dataclasses import dataclass
from typing import Any

from stillhouse.data.web import Web, web_path
from stillhouse.errors import InputError, RowError
from stillhouse.store import StorePath, locate

PICTURE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
VIDEO_NAME = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi)$", re.IGNORECASE)
AUDIO_NAME = re.compile(r"\.(wav|flac|mp3|ogg|oga|opus|m4a)$", re.IGNORECASE)
AUDIO_SIGNATURE = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.S)
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF|GIF8|BM....\0\0|II\*\0|MM\0\*|....ftyp|\x1aE\xdf\xa3|P[1-6]\s|"
    + AUDIO_SIGNATURE.pattern,
    re.S,
)
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{32}")


@dataclass(frozen=True)
class Places:
    """Where a file's rows may point."""

    folder: StorePath
    """Where relative paths start."""
    web: Web | None = None

    def content(self, value: Any) -> bytes | StorePath:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value[:5000]):
            raise RowError(
                "An image, a video or audio must be bytes, {bytes, path}, base64, a path or an address. "
                "Audio may also be {array, sampling_rate}."
            )
        if value.startswith("data:"):
            return from_base64(value.partition(",")[2])
        if is_bare_base64(value):
            return from_base64(value)
        if value[:20].lstrip().lower().startswith(("http://", "https://")):
            return web_path(value.strip(), self.web)
        try:
            if "://" in (value := value.strip().removeprefix("file://")) or value.startswith("/"):
                return locate(value)
        except InputError as error:
            raise RowError(f"A file cannot be loaded: {error}") from error
        return self.folder / value.replace("\\", "/")


def from_base64(text: str) -> bytes:
    """In either alphabet, with or without its padding."""
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except (binascii.Error, ValueError) as error:
        raise RowError(f"A cell's base64 is damaged: {error}. A spreadsheet cuts cells that are long.") from error


def is_bare_base64(text: str) -> bool:
    """A JPEG's starts with a slash, as a path does, so only its first bytes tell the two apart."""
    return bool(_BASE64.match(text) and _SIGNATURE.match(from_base64(text[:16])) and "." not in text)
