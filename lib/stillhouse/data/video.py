"""A video as evenly spaced frames, each a picture like any other."""

import io
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from PIL import Image

from stillhouse.background import READERS
from stillhouse.data.encoded import Encoded
from stillhouse.data.images import MAX_PIXELS, Picture
from stillhouse.digests import bytes_digest
from stillhouse.errors import RowError
from stillhouse.store import StorePath

MAX_SECONDS = 3600
MAX_FRAME_PIXELS = 4 * MAX_PIXELS
"""Of all frames that are taken from one video."""
# FFmpeg also knows playlists, which would make it open other files and addresses.
CONTAINERS = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}


def evenly_spaced[T](items: Sequence[T], count: int) -> list[T]:
    """From the first to the last, with repeats if there are too few. A single one is the middle one."""
    if count == 1 or not items:
        return list(items[len(items) // 2 :][:1])
    return [items[number * (len(items) - 1) // (count - 1)] for number in range(count)]


class Video(Encoded):
    kind = "video"

    def __init__(self, content: bytes | StorePath, count: int) -> None:
        super().__init__(content)
        self.count = count

    def frames(self) -> list[Picture]:
        return [_Frame(self, number) for number in range(self.count)]


class _Frame(Picture):
    """Named after its video, so that one whose features are cached need not be decoded."""

    def __init__(self, video: Video, number: int) -> None:
        super().__init__(video.path or b"")
        self._video, self._number = video, number

    @property
    def data(self) -> bytes:
        output = io.BytesIO()
        self.decode().save(output, "PNG", compress_level=1)
        return output.getvalue()

    @property
    def digest(self) -> str:
        return bytes_digest(f"{self._video.digest}, frame {self._number} of {self._video.count}".encode())

    @property
    def file_digest(self) -> str:
        return self._video.digest

    @property
    def size(self) -> tuple[int, int]:
        return _reel(self._video).frames()[self._number].size

    def verify(self) -> None:
        _reel(self._video).frames()

    def decode(self) -> Image.Image:
        return _reel(self._video).frames()[self._number].copy()


class _Reel:
    """One pass decodes a video's frames for all threads that want one of them."""

    def __init__(self, video: Video) -> None:
        self._video, self._lock = video, threading.Lock()
        self._frames: list[Image.Image] = []

    def frames(self) -> list[Image.Image]:
        with self._lock:
            self._frames = self._frames or _decode(self._video)
            return self._frames


_reel = lru_cache(READERS)(_Reel)


def _decode(video: Video) -> list[Image.Image]:
    import av

    try:
        with av.open(io.BytesIO(video.data), "r", container_options=CONTAINERS) as container:
            stream: Any = container.streams.best("video")
            if not stream or not stream.codec_context:
                raise RowError(f"{video} has no pictures that can be decoded.")
            width, height = stream.codec_context.width, stream.codec_context.height
            if width * height > min(MAX_PIXELS, MAX_FRAME_PIXELS // video.count):
                raise RowError(
                    f"{video} has frames of {width:,} by {height:,} pixels, and {video.count} of them "
                    "are too many. Scale it down, or lower the source's frames."
                )
            times, keys = _timeline(video, container, stream, (container.duration or 0) / av.time_base)
            wanted = evenly_spaced(times, video.count)
            found = dict(_frames_at(container, stream, sorted(set(wanted)), keys))
    except av.FFmpegError as error:
        raise RowError(
            f"{video} is unreadable ({error.strerror}). MP4, MOV, MKV, WebM, AVI and GIF are read."
        ) from error
    if not wanted or len(found) < len(set(wanted)):
        raise RowError(f"{video} is unreadable: frames are missing. Copy or encode it again.")
    return [found[time] for time in wanted]


def _refuse_long(video: Video, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RowError(f"{video} lasts more than {MAX_SECONDS:,} seconds. Cut it into clips.")


def _timeline(video: Video, container: Any, stream: Any, seconds: float) -> tuple[list[int], list[int]]:
    """The times of all frames and of the key frames, and none if the file was cut off. It decodes nothing."""
    _refuse_long(video, seconds)
    times, keys, end = [], [], 0.0
    for packet in container.demux():
        if packet.size and (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and packet.is_keyframe:
                keys.append(time)
            if packet.stream is stream and not packet.is_discard:
                times.append(time)
                _refuse_long(video, float((time - times[0]) * packet.time_base))  # A header may lack the duration.
    return (sorted(times), sorted(keys)) if end >= 0.95 * seconds - 0.5 else ([], [])


def _frames_at(container: Any, stream: Any, wanted: list[int], keys: list[int]) -> Iterator[tuple[int, Image.Image]]:
    """Skips ahead wherever a key frame lies before the next wanted one."""
    frames: Iterator[Any] = iter(())
    group = None
    for time in wanted:
        if group != (group := max(bisect_right(keys, time) - 1, 0)):
            container.seek(keys[group] if keys else 0, stream=stream)
            frames = container.decode(stream)
        for frame in frames:
            if frame.pts is None or frame.pts >= time:
                yield time, frame.to_image().rotate(frame.rotation, expand=True)
                break
