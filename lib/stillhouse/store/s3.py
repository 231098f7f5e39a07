"""The store as a bucket on any S3-compatible server. Endpoint and credentials are boto3's usual ones."""

import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from io import SEEK_SET, RawIOBase
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config

from stillhouse.errors import InputError, InterruptionError, MissingError
from stillhouse.store.base import Entry, StorePath

_CREDENTIALS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or the AWS profile."
_TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    Boto3Error,
)
_creating = threading.Lock()


@cache
def connect() -> Any:
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 5},
        connect_timeout=10,
        max_pool_connections=32,
        # Some compatible servers store checksum trailers as part of the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    with _creating:
        try:
            return boto3.Session().client("s3", config=config)
        except ValueError as error:
            raise InputError("AWS_ENDPOINT_URL must be an address such as https://host:9000.") from error


@dataclass(frozen=True)
class S3Path(StorePath):
    bucket: str
    key: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.bucket):
            raise InputError(f"An S3 address is s3://bucket/key and holds no credentials. {_CREDENTIALS}")

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, relative: str) -> "S3Path":
        return S3Path(self.bucket, posixpath.normpath(f"/{self.key}/{relative}").strip("/"))

    def stat(self) -> Entry | None:
        if not self.key:
            return None
        try:
            with self._client() as client:
                head = client.head_object(Bucket=self.bucket, Key=self.key)
        except MissingError:
            return None
        except InputError:
            next(self.list(), None)  # A refused HEAD has no body; a refused listing says why.
            raise
        return Entry(self, head["ContentLength"], head["ETag"])

    def list(self) -> Iterator[Entry]:
        prefix = self.key and f"{self.key}/"
        with self._client() as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix):
                for item in page.get("Contents", ()):
                    if not item["Key"].endswith("/"):
                        yield Entry(S3Path(self.bucket, item["Key"]), item["Size"], item["ETag"])

    def open(self) -> RawIOBase:
        if entry := self.stat():
            return _RangeReader(entry)
        raise MissingError(f"{self} does not exist.")

    def read(self, span: tuple[int, int] | None = None) -> bytes:
        part = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        with self._client() as client:
            return client.get_object(Bucket=self.bucket, Key=self.key, **part)["Body"].read()

    def write(self, data: bytes) -> None:
        with self._client() as client:
            client.put_object(Bucket=self.bucket, Key=self.key, Body=data)

    def upload(self, file: Path) -> None:
        with self._client() as client, file.open("rb") as source:
            client.upload_fileobj(source, self.bucket, self.key)

    def download(self, file: Path) -> None:
        with self._client() as client:
            client.download_file(self.bucket, self.key, str(file))

    def delete(self) -> None:
        with suppress(MissingError), self._client() as client:
            client.delete_object(Bucket=self.bucket, Key=self.key)

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """The client, with its errors reworded. The server's own text is dropped: it may quote a key."""
        try:
            yield connect()
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code == "NoSuchBucket":
                raise InputError(f"The bucket of {self} does not exist. Create it, or fix its name.") from None
            if status == 404:
                raise MissingError(f"{self} does not exist.") from None
            if status >= 500 or status in (408, 429) or code == "RequestTimeout":
                raise InterruptionError(f"The server of {self} is failing ({code}). Run again.") from None
            raise InputError(f"Access to {self} was refused ({code}). {_CREDENTIALS}") from None
        except _TRANSIENT as error:
            raise InterruptionError(
                f"Cannot reach {self} ({type(error).__name__}). Check AWS_ENDPOINT_URL, then run again."
            ) from None
        except exceptions.BotoCoreError as error:
            raise InputError(f"Cannot use {self} ({type(error).__name__}). {_CREDENTIALS}") from None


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
