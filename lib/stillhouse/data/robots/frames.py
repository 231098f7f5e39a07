"""A camera's frames, decoded a run at a time when the first of them is needed."""

import io
import threading
from typing import Any

from PIL import Image

from stillhouse.data.images import MAX_PIXELS, Picture
from stillhouse.data.tables.base import BUFFER_BYTES
from stillhouse.data.video import CONTAINERS
from stillhouse.errors import RowError
from stillhouse.store import StorePath


def as_picture(image: Image.Image) -> bytes:
    """Uncompressed, which is lossless and costs no time."""
    image.save(output := io.BytesIO(), "PPM")
    return output.getvalue()


class Run:
    """The frames at some rising times, from one seek."""

    def __init__(self, video: StorePath, seconds: list[float], fps: float) -> None:
        self._video, self._seconds, self._slack = video, seconds, 0.5 / fps
        self._lock, self._frames, self._fault = threading.Lock(), dict[int, bytes](), ""

    def frame(self, number: int) -> bytes:
        with self._lock:
            if not self._fault:
                self._fault = self._decode()
        if number not in self._frames:
            raise RowError(
                f"The video {self._video} has no frame at {self._seconds[number]:.3f} seconds: {self._fault}."
            )
        return self._frames[number]

    def _decode(self) -> str:
        """Returns why a frame might be missing."""
        import av

        reader: Any = io.BufferedReader(self._video.open(), BUFFER_BYTES)
        try:
            with reader, av.open(reader, "r", container_options=CONTAINERS) as container:
                stream: Any = container.streams.best("video")
                if not stream or stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                    return "it has no pictures, or too large ones"
                origin, number = stream.start_time or 0, 0
                container.seek(origin + int(self._seconds[0] / stream.time_base), stream=stream)
                for frame in container.decode(stream):
                    time = float((frame.pts - origin) * stream.time_base)
                    while self._seconds[number] < time + self._slack:
                        if self._seconds[number] >= time - self._slack:
                            self._frames[number] = as_picture(frame.to_image())
                        if (number := number + 1) == len(self._seconds):
                            return "it skips frames, or its rate is not the data set's"
        except av.FFmpegError as error:
            return f"it is unreadable ({error.strerror})"
        return "it is shorter than its episode"


class Frame(Picture):
    def __init__(self, run: Run, number: int) -> None:
        super().__init__(b"")
        self._run, self._number = run, number

    @property
    def data(self) -> bytes:
        return self._run.frame(self._number)

    def __reduce__(self) -> tuple[Any, ...]:
        """It goes to the scratch disk and to other ranks as a plain picture."""
        return Picture, (self.data,)
