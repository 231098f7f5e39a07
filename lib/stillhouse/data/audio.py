"""Encoded sound, and the one way to turn it into samples."""

import io
import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stillhouse.data.encoded import Encoded
from stillhouse.digests import bytes_digest
from stillhouse.errors import RowError
from stillhouse.store import StorePath

HEARING_VERSION = 1
"""Raise it when the same bytes would give other samples: features and traces are keyed by it."""

MAX_SECONDS = 3600
_MAX_VALUES = 1 << 29
_SHORTEST = 0.1
"""Seconds. Silence is added up to it, so that every clip fills a token."""
# libsndfile reads what there is of a cut-off WAV, and says so only in its log.
_CUT_OFF = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_LENGTH_OF_A_STREAM = 0x7FFF0000
"""A header that was written to a pipe claims at least this."""

Wave = NDArray[np.float32]
"""Channels by samples."""


@dataclass
class _Shape:
    frames: int = 0
    rate: int = 0
    channels: int = 0


@lru_cache(1 << 16)
def _remembered(digest: str) -> _Shape:
    return _Shape()


class Clip(Encoded):
    kind = "audio"

    def __init__(self, content: bytes | StorePath, window: float | None = None, is_mono: bool = False) -> None:
        """Only the first `window` seconds are heard. With `is_mono`, the channels are averaged."""
        super().__init__(content)
        self.window, self.is_mono = window, is_mono

    @property
    def file_digest(self) -> str:
        return super().digest

    @property
    def digest(self) -> str:
        return bytes_digest(f"{self.file_digest} {self.window} {self.is_mono} {HEARING_VERSION}".encode())

    @property
    def channels(self) -> int:
        return self._shape().channels

    def length(self, rate: int) -> int:
        """The samples that `decode` gives."""
        shape = self._shape()
        return max(-(-shape.frames * rate // shape.rate), round(_SHORTEST * rate))

    def verify(self) -> None:
        """Raises what `decode` would."""
        self._shape()

    def decode(self, rate: int) -> Wave:
        import soxr

        frames, own_rate = self._frames()
        wave = (frames if rate == own_rate else soxr.resample(frames, own_rate, rate))[: self.length(rate)].T
        return np.pad(wave, ((0, 0), (0, self.length(rate) - wave.shape[1])))

    def _shape(self) -> _Shape:
        if not (shape := _remembered(self.digest)).frames:
            frames, shape.rate = self._frames()
            shape.channels, shape.frames = frames.shape[::-1]
        return shape

    def _frames(self) -> tuple[NDArray[np.float32], int]:
        import soundfile

        try:
            with soundfile.SoundFile(io.BytesIO(self.data)) as file:
                rate = file.samplerate
                wanted = min(file.frames, max(1, round(self.window * rate))) if self.window else file.frames
                if file.channels > 2:
                    raise RowError(f"{self} has {file.channels} channels. Mix it down to mono or stereo.")
                if wanted > min(MAX_SECONDS * rate, _MAX_VALUES // file.channels):
                    raise RowError(
                        f"{self} is cut off, or has more than {MAX_SECONDS:,} seconds or {_MAX_VALUES:,} samples. "
                        "Cut it into clips, or set data.audio_seconds."
                    )
                frames, lacking = file.read(wanted, "float32", always_2d=True), _CUT_OFF.search(file.extra_info)
        except soundfile.LibsndfileError as error:
            raise RowError(f"{self} is unreadable: {error.error_string} WAV, FLAC, MP3 and Ogg are read.") from error
        if lacking and int(lacking[2]) + 1 < int(lacking[1]) < _LENGTH_OF_A_STREAM:
            raise RowError(f"{self} is cut off. Copy or encode it again.")
        if not len(frames) or not np.isfinite(frames).all():
            raise RowError(f"{self} has no samples, or some that are not finite.")
        return frames.mean(axis=1, keepdims=True) if self.is_mono else frames, rate


def encode_sound(frames: object, rate: object, kind: str = "WAV", subtype: str | None = "FLOAT") -> bytes:
    """`frames` is a list of samples, or a table of them that is longer in time than in channels."""
    import soundfile

    try:
        values = np.asarray(frames, np.float32)
        values = values.T if values.ndim == 2 and len(values) < values.shape[1] else values
        soundfile.write(output := io.BytesIO(), values, rate, subtype, format=kind)
    except (TypeError, ValueError, IndexError, OverflowError, soundfile.SoundFileError) as error:
        raise RowError("Audio as an array must be numbers, with a whole sampling_rate beside it.") from error
    # A float WAV's header holds the time at which it was written, which would change the clip's name.
    return re.sub(rb"(?s)(?<=PEAK....\x01\0\0\0)....", bytes(4), output.getvalue(), count=1)
