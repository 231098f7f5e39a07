"""Encoded sound, and the one way to turn it into samples."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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
_STREAM = re.compile(rb"ID3|\xff[\xe0-\xff]|OggS.*?OggS\0\x02", re.DOTALL)
"""MP3, or Ogg with a second beginning."""
_STREAMS = {"format_whitelist": "mp3,ogg,flac", "protocol_whitelist": "none"}
_LOUDEST = 16
"""In an array. Beyond it, the samples are integers of a width that is not known."""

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
        import av
        import soundfile

        try:
            frames, rate = self._of_stream() if _STREAM.match(self.data) else self._of_file()
        except (soundfile.LibsndfileError, av.FFmpegError, ValueError) as error:
            raise RowError(f"{self} is unreadable or cut off. WAV, FLAC, MP3 and Ogg are read.") from error
        if not len(frames) or not np.isfinite(frames).all():
            raise RowError(f"{self} has no samples, or some that are not finite.")
        return frames.mean(axis=1, keepdims=True) if self.is_mono else frames, rate

    def _of_file(self) -> tuple[NDArray[np.float32], int]:
        import soundfile

        with soundfile.SoundFile(io.BytesIO(self.data)) as file:
            if file.frames > 1 << 62:  # Its header has no length.
                return self._of_stream()
            lacking = _CUT_OFF.search(file.extra_info)
            if lacking and int(lacking[2]) + 1 < int(lacking[1]) < _LENGTH_OF_A_STREAM:
                raise RowError(f"{self} is cut off. Copy or encode it again.")
            wanted = self._wanted(file.frames, file.samplerate, file.channels)
            return file.read(wanted, "float32", always_2d=True), file.samplerate

    def _of_stream(self) -> tuple[NDArray[np.float32], int]:
        """libsndfile would stop at the length that it guesses from the start, without a word."""
        import av

        pieces, count, rate, floats = [], 0, 0, av.AudioResampler("fltp")
        with av.open(io.BytesIO(self.data), "r", container_options=_STREAMS) as container:
            for packet in container.demux(container.streams.audio[:1]) if container.streams.audio else ():
                with suppress(av.InvalidDataError):  # Such as the tag between two files that were joined.
                    for frame in (each for decoded in packet.decode() for each in floats.resample(decoded)):
                        pieces.append(frame.to_ndarray().T)
                        count, rate = count + frame.samples, frame.sample_rate
                if pieces and (wanted := self._wanted(count, rate, pieces[0].shape[1])) < count:
                    return np.concatenate(pieces, dtype=np.float32)[:wanted], rate
        return np.concatenate(pieces, dtype=np.float32), rate

    def _wanted(self, frames: int, rate: int, channels: int) -> int:
        wanted = min(frames, max(1, round(self.window * rate))) if self.window else frames
        if channels > 2:
            raise RowError(f"{self} has {channels} channels. Mix it down to mono or stereo.")
        if wanted > min(MAX_SECONDS * rate, _MAX_VALUES // channels):
            raise RowError(
                f"{self} has more than {MAX_SECONDS:,} seconds or {_MAX_VALUES:,} samples. "
                "Cut it into clips, or set data.audio_seconds."
            )
        return wanted


def encode_sound(frames: Any, rate: Any, kind: str = "WAV", subtype: str | None = "FLOAT") -> bytes:
    """`frames` is a list of samples, or a table of them that is longer in time than in channels."""
    import soundfile

    try:
        values = np.asarray(frames, np.float32)
        values = values.T if values.ndim == 2 and len(values) < values.shape[1] else values
        if np.abs(values).max(initial=0) > _LOUDEST:
            raise RowError("Audio as an array must lie within -1 and 1. Divide 16-bit samples by 32,768.")
        soundfile.write(output := io.BytesIO(), values, round(float(rate)), subtype, format=kind)
    except (TypeError, ValueError, IndexError, OverflowError, soundfile.SoundFileError) as error:
        raise RowError("Audio as an array must be numbers, with a sampling_rate beside it.") from error
    # A float WAV's header holds the time at which it was written, which would change the clip's name.
    return re.sub(rb"(?s)(?<=PEAK....\x01\0\0\0)....", bytes(4), output.getvalue(), count=1)
