"""One interface over a folder and an S3 bucket."""

from pathlib import Path

from stillhouse.errors import InputError
from stillhouse.store.base import Entry, StorePath
from stillhouse.store.documents import read_document, write_document
from stillhouse.store.folder import LocalPath

__all__ = ["Entry", "LocalPath", "StorePath", "locate", "read_document", "write_document"]


def locate(uri: str) -> StorePath:
    """The place that a local path or an `s3://` address names."""
    scheme, separator, rest = uri.partition("://")
    if not separator:
        return LocalPath(Path(uri).absolute())
    if scheme != "s3":
        raise InputError(f"{scheme}:// addresses are not supported. Use a local path or s3://bucket/key.")
    from stillhouse.store.s3 import S3Path

    bucket, _, key = rest.partition("/")
    return S3Path(bucket, "") / key
