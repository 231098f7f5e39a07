"""The lines of metrics.jsonl so far. They wait on the scratch disk, so a long run needs no more memory."""

import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stillhouse.store.documents import FORMAT_VERSION

_CHUNK_BYTES = 1 << 20


class Journal:
    def __init__(self) -> None:
        self.last: dict[str, Any] = {}
        """The newest line, which may still be added to."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)

    def append(self, line: dict[str, Any]) -> None:
        self._file.write(self._encoded_last())
        self.last = line | {"format_version": FORMAT_VERSION}

    def restore(self, file: Path) -> None:
        self._file.seek(0)
        self._file.truncate()
        previous = b""
        with file.open("rb") as lines:
            for line in lines:
                self._file.write(previous)
                previous = line
        self.last = json.loads(previous)

    def snapshot(self) -> Callable[[Path], None]:
        """A function that writes today's lines to a file, from any thread, while more are appended."""
        self._file.flush()
        size, last = self._file.tell(), self._encoded_last()

        def write(target: Path) -> None:
            with target.open("wb") as file:
                for start in range(0, size, _CHUNK_BYTES):
                    file.write(os.pread(self._file.fileno(), min(_CHUNK_BYTES, size - start), start))
                file.write(last)

        return write

    def _encoded_last(self) -> bytes:
        return json.dumps(self.last).encode() + b"\n" if self.last else b""
