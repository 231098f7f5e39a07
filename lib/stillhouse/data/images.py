"""Encoded pictures, and the one way to turn them into pixels."""

import io
import struct

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stillhouse.digests import bytes_digest
from stillhouse.errors import MissingError, RowError, gist
from stillhouse.store import StorePath

DECODING_VERSION = 1
"""Raise it when the same bytes would give other pixels: features and traces are keyed by it."""

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class Picture:
    """Embedded bytes, or a file that is read when first needed."""

    def __init__(self, content: bytes | StorePath) -> None:
        self.path = None if isinstance(content, bytes) else content
        self._content = content
        self._digest: str | None = None
        self._size: tuple[int, int] | None = None

    @property
    def data(self) -> bytes:
        content = self._content
        if not isinstance(content, bytes):
            self._content = content = _read(content)
        return content

    @property
    def digest(self) -> str:
        self._digest = self._digest or bytes_digest(self.data)
        return self._digest

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, upright."""
        return self._size or self.decode().size

    def decode(self) -> Image.Image:
        """Upright 8-bit RGB, with transparency composited on white."""
        name = f"The image {self.path}" if self.path else "An image"
        too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down."
        try:
            image = Image.open(io.BytesIO(self.data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise RowError(too_large)
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _on_white(_eight_bit(image))
        except Image.DecompressionBombError as error:
            raise RowError(too_large) from error
        except UnidentifiedImageError as error:
            raise RowError(f"{name} is unreadable: it is none of {', '.join(_FORMATS)}.") from error
        except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
            raise RowError(f"{name} is unreadable: {gist(error)}.") from error
        self._size = pixels.size
        return pixels


def _read(path: StorePath) -> bytes:
    try:
        entry = path.stat()
        if entry is None:
            raise MissingError
        if entry.size > MAX_BYTES:
            raise RowError(f"The image {path} is larger than {MAX_BYTES >> 20} MiB. Scale it down.")
        return path.read()
    except MissingError as error:
        raise RowError(
            f"The image {str(path)[:300]} does not exist. Relative paths start at the data file's folder."
        ) from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255 instead of scaling it."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    deep = np.asarray(image)
    if deep.min() < 0 or deep.max() > 65535:
        raise ValueError("its values do not fit 16 bits")
    grey = ((deep.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):  # Most charts have an alpha channel and no use for it.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
