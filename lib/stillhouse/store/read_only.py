"""Places elsewhere, which are read through a copy that is made when first needed."""

from abc import abstractmethod
from io import RawIOBase
from pathlib import Path
from typing import Any, NoReturn

from stillhouse.errors import InputError
from stillhouse.store.base import StorePath


class ReadOnlyPath(StorePath):
    @abstractmethod
    def fetched(self) -> StorePath:
        """The copy."""

    def open(self) -> RawIOBase:
        return self.fetched().open()

    def read(self, span: tuple[int, int] | None = None) -> bytes:
        return self.fetched().read(span)

    def download(self, file: Path) -> None:
        self.fetched().download(file)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"{self} can only be read.")

    write = create = swap = upload = delete = discard_unfinished = _refuse
