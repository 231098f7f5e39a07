"""The store as a folder on a file system."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from stillhouse.errors import InputError, MissingError, StillhouseError
from stillhouse.store.base import Entry, StorePath

_PARTIAL = ".partial"


@dataclass(frozen=True)
class LocalPath(StorePath):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, relative: str) -> "LocalPath":
        return LocalPath(self.path / relative)

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(self.path.parent)

    def stat(self) -> Entry | None:
        with suppress(MissingError), self._explained("read"):
            status = self.path.stat()
            if stat.S_ISREG(status.st_mode):
                # The change time also moves when a copy keeps the old modification time.
                return Entry(self, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")
        return None

    def list(self) -> Iterator[Entry]:
        for folder, _, names in os.walk(self.path, followlinks=True):
            for name in names:
                if not name.endswith(_PARTIAL) and (entry := LocalPath(Path(folder, name)).stat()):
                    yield entry

    def open(self) -> FileIO:
        with self._explained("read"):
            return FileIO(self.path)

    def read(self, span: tuple[int, int] | None = None) -> bytes:
        start, stop = span or (0, -1)
        with self._explained("read"), self.path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def write(self, data: bytes) -> None:
        with self._written(Path.replace) as target:
            target.write(data)

    def create(self, data: bytes) -> bool:
        with self._written(_link) as target:
            target.write(data)
        return self.read() == data

    def swap(self, old: bytes, new: bytes) -> bool:
        from filelock import FileLock

        with self._explained("write"), FileLock(self.path.with_name(f".lock{_PARTIAL}")):
            if self.read() == old:
                self.write(new)
            return self.read() == new

    def upload(self, file: Path, is_scratch: bool = False) -> None:
        with self._written(Path.replace) as target, file.open("rb") as source:
            if is_scratch and _stands_in(file, Path(target.name)):
                os.fsync(source.fileno())
            else:
                shutil.copyfileobj(source, target, 1 << 22)

    def download(self, file: Path) -> None:
        with self._explained("read"):
            shutil.copyfile(self.path, file)

    def delete(self) -> None:
        with self._explained("delete"):
            self.path.unlink(missing_ok=True)
        with suppress(OSError):  # As in a bucket, a prefix goes with its last object.
            self.path.parent.rmdir()

    def discard_unfinished(self, abandoned: Callable[[StorePath], bool]) -> None:
        for folder, _, names in os.walk(self.path, topdown=False):
            partial = [Path(folder, name) for name in names if name.endswith(_PARTIAL)]
            if (partial or not names) and abandoned(LocalPath(Path(folder))):
                with suppress(OSError):
                    for file in partial:
                        file.unlink()
                    Path(folder).rmdir()

    @contextmanager
    def _written(self, move: Callable[[Path, Path], object]) -> Iterator[BinaryIO]:
        partial = self.path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
        with self._explained("write"):
            try:
                with _begin(partial) as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                move(partial, self.path)
            finally:
                with suppress(OSError):
                    partial.unlink()

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if action == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise MissingError(f"{str(self)[:300]} does not exist.") from error
            if error.errno == errno.ENOSPC:
                raise StillhouseError(f"The disk of {self} is full. Free some space and run again.") from error
            raise InputError(
                f"Cannot {action} {self}: {error.strerror}. Check the path and its permissions."
            ) from error


def _begin(file: Path) -> BinaryIO:
    with suppress(FileNotFoundError):  # Another process's `delete` may take the folder while it is empty.
        file.parent.mkdir(parents=True, exist_ok=True)
        return file.open("wb")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file.open("wb")


def _stands_in(file: Path, empty: Path) -> bool:
    """Within one file system, it takes the place and the permissions of the empty one, and nothing is copied."""
    try:
        shutil.copystat(empty, file)
        shutil.chown(file, group=empty.stat().st_gid)
        os.link(file, twin := file.with_name(empty.name))
        twin.replace(empty)
    except OSError:
        return False
    return True


def _link(written: Path, target: Path) -> None:
    """A hard link fails if the target exists. Mounted buckets and FAT have none, and get the next best thing."""
    try:
        os.link(written, target)
    except OSError:
        if not target.exists():
            written.replace(target)
