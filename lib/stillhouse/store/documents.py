"""JSON documents that name their format version."""

import json
from typing import Any

from stillhouse.errors import InputError, MissingError
from stillhouse.store.base import StorePath

FORMAT_VERSION = 1
"""Of everything in a store. docs/store.md describes it."""
DELETE_IT = " Delete it and run again."


class DamagedError(InputError):
    """Something in the store is not as it was written."""


def check_version(version: object, where: object) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{where} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade Stillhouse."
        )


def encode_document(content: dict[str, Any], indent: int | None = 1) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=indent).encode() + b"\n"


def write_document(path: StorePath, content: dict[str, Any], indent: int | None = 1) -> None:
    path.write(encode_document(content, indent))


def read_document(path: StorePath) -> dict[str, Any] | None:
    """The document without its version, or None if there is none."""
    try:
        return decode_document(path.read(), path)
    except MissingError:
        return None


def decode_document(data: bytes, path: StorePath) -> dict[str, Any]:
    try:
        content = json.loads(data)
        version = content.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged.{DELETE_IT}") from error
    check_version(version, path)
    return content
