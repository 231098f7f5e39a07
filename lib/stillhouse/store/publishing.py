"""Folders of several files that count only once a marker, written last, lists them."""

from collections.abc import Collection
from pathlib import Path

from stillhouse.background import parallel
from stillhouse.store.base import StorePath
from stillhouse.store.documents import read_document, write_document

_MARKER = "stillhouse.json"


def publish(folder: Path, place: StorePath, last: Collection[str]) -> None:
    """From a scratch folder. Without the `last` files, other programs, which ignore the marker, load nothing."""
    files = sorted(folder.iterdir())
    for late in (False, True):
        chosen = [file for file in files if (file.name in last) == late]
        list(parallel(lambda file: (place / file.name).upload(file, is_scratch=True), chosen))
    write_document(place / _MARKER, {"files": {file.name: file.stat().st_size for file in files}})


def is_published(place: StorePath) -> bool:
    """Whether the marker is there, and every file that it lists."""
    marker = read_document(place / _MARKER)
    return marker is not None and marker["files"].items() <= {e.path.name: e.size for e in place.list()}.items()
