"""Encoded pictures, and the one way to turn them into pixels."""

import io
import struct
import threading
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stillhouse.data.encoded import Encoded
from stillhouse.errors import RowError, gist

DECODING_VERSION = 1
"""Raise it when the same bytes would give other pixels: features and traces are keyed by it."""

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class Picture(Encoded):
    _size: tuple[int, int] | None = None

    @property
    def file_digest(self) -> str:
        """The same for all frames of a video."""
        return self.digest

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, upright."""
        self._size = self._size or _size_of(self)
        return self._size

    def verify(self) -> None:
        """Raises what `decode` would."""
        self._size = _size_of(self)

    def decode(self) -> Image.Image:
        """Upright 8-bit RGB, with transparency composited on white."""
        return _on_white(self._upright())

    def _upright(self) -> Image.Image:
        too_large = f"{self} has more than {MAX_PIXELS:,} pixels. Scale it down."
        try:
            image: Image.Image = Image.open(io.BytesIO(self.data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise RowError(too_large)
            _scale_colour_key(image, self.data)
            ImageOps.exif_transpose(image, in_place=True)
            self._size = image.size
            image = _eight_bit(image)
            _on_white(image.crop((0, 0, 1, 1)))  # Fails for a mode that has no conversion.
            return image
        except Image.DecompressionBombError as error:
            raise RowError(too_large) from error
        except UnidentifiedImageError as error:
            raise RowError(f"{self} is unreadable: it is none of {', '.join(_FORMATS)}.") from error
        except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
            raise RowError(f"{self} is unreadable: {gist(error)}.") from error


class Noise(Picture):
    """Of another picture's size, and the same at each use. An encoder is given standard normal values for it."""

    def __init__(self, like: Picture) -> None:
        super().__init__(f"noise for {like.digest}".encode())
        self._size, self.seed = like.size, int(self.digest[:8], 16)

    def decode(self) -> Image.Image:
        values = np.random.RandomState(self.seed).standard_normal((*self.size[::-1], 3))
        return Image.fromarray((127.5 * (1 + values)).clip(0, 255).astype(np.uint8))


@dataclass
class _Remembered:
    size: tuple[int, int] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(1 << 14)
def _remembered(digest: str) -> _Remembered:
    return _Remembered()


def _size_of(picture: Picture) -> tuple[int, int]:
    """Neighbouring rows often share a picture, and one thread decodes it for all of them."""
    known = _remembered(picture.digest)
    with known.lock:
        known.size = known.size or picture._upright().size
        return known.size


def _scale_colour_key(image: Image.Image, data: bytes) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that stands for transparency."""
    if image.format != "PNG" or (key := image.info.get("transparency")) is None:
        return
    depth = data[24]
    if image.mode == "L" and depth < 8:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(channel >> 8 for channel in key)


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
