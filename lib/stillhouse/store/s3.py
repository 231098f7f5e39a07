"""The store as a bucket on any S3-compatible server."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import SEEK_SET, RawIOBase
from pathlib import Path
from typing import Any

from stillhouse.errors import InputError, MissingError
from stillhouse.store.base import Entry, StorePath
from stillhouse.store.s3_client import CREDENTIALS, ConditionError, request


@dataclass(frozen=True)
class S3Path(StorePath):
    bucket: str
    key: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.bucket):
            raise InputError(f"An S3 address is s3://bucket/key and holds no credentials. {CREDENTIALS}")

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, relative: str) -> "S3Path":
        return S3Path(self.bucket, posixpath.normpath(f"/{self.key}/{relative}").strip("/"))

    def stat(self) -> Entry | None:
        if not self.key:
            return None
        try:
            head = self._call("head_object", Key=self.key)
        except MissingError:
            return None
        except InputError:
            next(self.list(), None)  # A refused HEAD has no body; a refused listing says why.
            raise
        return Entry(self, head["ContentLength"], head["ETag"])

    def list(self) -> Iterator[Entry]:
        cursor = {"ContinuationToken": "NextContinuationToken"}
        for page in self._pages("list_objects_v2", cursor, Prefix=self._prefix):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Entry(S3Path(self.bucket, item["Key"]), item["Size"], item["ETag"])

    def open(self) -> RawIOBase:
        if entry := self.stat():
            return _RangeReader(entry)
        raise MissingError(f"{self} does not exist.")

    def read(self, span: tuple[int, int] | None = None) -> bytes:
        part = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        return request(self, lambda client: client.get_object(Bucket=self.bucket, Key=self.key, **part)["Body"].read())

    def write(self, data: bytes) -> None:
        self._call("put_object", Key=self.key, Body=data)

    def create(self, data: bytes) -> bool:
        return self._write_if(data, IfNoneMatch="*")

    def swap(self, old: bytes, new: bytes) -> bool:
        entry = self.stat()  # Before the read: should the object change between the two, the write fails.
        return self.read() == old and entry is not None and self._write_if(new, IfMatch=entry.version)

    def upload(self, file: Path, is_scratch: bool = False) -> None:
        """Above 8 MB, boto3 sends ten parts at a time."""

        def send(client: Any) -> None:
            with file.open("rb") as source:
                client.upload_fileobj(source, self.bucket, self.key)

        request(self, send)

    def download(self, file: Path) -> None:
        request(self, lambda client: client.download_file(self.bucket, self.key, str(file)))

    def delete(self) -> None:
        with suppress(MissingError):
            self._call("delete_object", Key=self.key)

    def discard_unfinished(self, abandoned: Callable[[StorePath], bool]) -> None:
        # The whole bucket's, because MinIO takes a prefix here for a complete key.
        cursor = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        for page in self._pages("list_multipart_uploads", cursor):
            for upload in page.get("Uploads", ()):
                if upload["Key"].startswith(self._prefix) and abandoned(S3Path(self.bucket, upload["Key"]).parent):
                    with suppress(MissingError):
                        self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    @property
    def _prefix(self) -> str:
        return self.key and f"{self.key}/"

    def _write_if(self, data: bytes, **condition: str) -> bool:
        try:
            self._call("put_object", Key=self.key, Body=data, **condition)
        except ConditionError:
            return self.read() == data  # The first try may have succeeded, and its reply been lost.
        return True

    def _call(self, operation: str, **arguments: Any) -> Any:
        return request(self, lambda client: getattr(client, operation)(Bucket=self.bucket, **arguments))

    def _pages(self, operation: str, cursor: dict[str, str], **arguments: Any) -> Iterator[Any]:
        """Unlike boto3's paginators, this goes on after an outage."""
        while True:
            yield (page := self._call(operation, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments |= {argument: page[field] for argument, field in cursor.items()}


class _RangeReader(RawIOBase):
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._entry.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._entry.size)
        if stop <= self._position:
            return 0
        data = self._entry.path.read((self._position, stop))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
