"""The interface that every kind of store implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    path: StorePath
    size: int
    version: str
    """Changes whenever the content does."""


class StorePath(ABC):
    """An object, or the prefix of some. A write is seen whole or not at all.

    Reading what is absent raises `MissingError`. Every other failure is a `StillhouseError` too.
    """

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def __truediv__(self, relative: str) -> StorePath: ...

    @abstractmethod
    def stat(self) -> Entry | None:
        """None unless this is an object."""

    @abstractmethod
    def list(self) -> Iterator[Entry]:
        """Every object below this prefix, at any depth and in no promised order."""

    @abstractmethod
    def open(self) -> RawIOBase:
        """A seekable, unbuffered reader."""

    @abstractmethod
    def read(self, span: tuple[int, int] | None = None) -> bytes:
        """The whole object, or the bytes from `span[0]` up to `span[1]`."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def create(self, data: bytes) -> bool:
        """Write unless the object exists. True if it now holds `data`: of racing writers, one wins."""

    @abstractmethod
    def swap(self, old: bytes, new: bytes) -> bool:
        """Write only if the object still holds `old`. True if it now holds `new`."""

    @abstractmethod
    def upload(self, file: Path, is_scratch: bool = False) -> None:
        """A file that `is_scratch` is ours and never changes again, so the object may share its bytes."""

    @abstractmethod
    def download(self, file: Path) -> None: ...

    @abstractmethod
    def delete(self) -> None:
        """Remove the object if it exists."""

    @abstractmethod
    def discard_unfinished(self, abandoned: Callable[[StorePath], bool]) -> None:
        """Remove what killed writers left below this prefix, unseen by `list`. It is chosen by its folder."""

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> StorePath:
        return self / ".."

    def exists(self) -> bool:
        return self.stat() is not None

    def below(self, prefix: StorePath) -> str:
        """This path as seen from `prefix`."""
        return str(self).removeprefix(str(prefix)).lstrip("/")
