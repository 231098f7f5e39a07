"""The bytes of a picture, a video or a sound."""

from stillhouse.digests import bytes_digest
from stillhouse.errors import MissingError, RowError
from stillhouse.store import StorePath

MAX_BYTES = 256 << 20


class Encoded:
    """Embedded bytes, or a file that is read when first needed."""

    kind = "image"

    def __init__(self, content: bytes | StorePath) -> None:
        self.path = None if isinstance(content, bytes) else content
        self._content = content
        self._digest: str | None = None

    def __str__(self) -> str:
        return f"The {self.kind} {str(self.path)[:300]}" if self.path else f"An embedded {self.kind}"

    @property
    def data(self) -> bytes:
        content = self._content
        if not isinstance(content, bytes):
            self._content = content = self._read(content)
        return content

    @property
    def digest(self) -> str:
        self._digest = self._digest or bytes_digest(self.data)
        return self._digest

    def _read(self, path: StorePath) -> bytes:
        try:
            entry = path.stat()
            if entry is None:
                raise MissingError
            refuse_large(entry.size, self)
            return path.read()
        except MissingError as error:
            raise RowError(
                f"{self} does not exist. Relative paths start at the data file's folder, or at the source's media_root."
            ) from error


def refuse_large(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise RowError(f"{name} is larger than {MAX_BYTES >> 20} MiB. Scale it down.")
