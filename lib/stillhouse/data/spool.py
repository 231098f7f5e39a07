"""A list that lives on the scratch disk."""

import os
import pickle
import tempfile
import weakref
from array import array


class Spool[T]:
    """The file has no name and ends with the process, so only this object ever reads its pickles."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, item: T) -> int:
        """Returns the item's index."""
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(item)))
        return len(self._offsets) - 2

    def __getitem__(self, index: int) -> T:
        start, stop = self._offsets[index], self._offsets[index + 1]
        self._file.flush()
        return pickle.loads(os.pread(self._file.fileno(), stop - start, start))
