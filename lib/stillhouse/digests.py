"""Content digests. Stored objects are named by them, so their definitions are part of the formats."""

import hashlib
import json
from pathlib import Path


def digest(*values: object) -> str:
    """128 bits of SHA-256 over values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
