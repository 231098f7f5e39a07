"""Local files into a store."""

from pathlib import Path

from stillhouse.background import parallel
from stillhouse.errors import InputError
from stillhouse.store.base import StorePath
from stillhouse.store.folder import LocalPath
from stillhouse.telemetry import progress


def copy_in(source: Path, target: StorePath, into: bool) -> list[int]:
    """A file becomes `target`, or goes `into` it; a folder's files go below it. Returns their sizes.

    Hidden files stay behind: .env and .git hold credentials.
    """
    root = LocalPath(source.absolute())
    if entry := root.stat():
        copies = [(entry, target / source.name if into else target)]
    else:
        copies = [(e, target / name) for e in root.list() if "/." not in f"/{(name := e.path.below(root))}"]
    if not copies:
        raise InputError(f"{source} is neither a file nor a folder with files in it.")
    with progress("Uploading", len(copies)) as advance:
        for last in (False, True):  # Nothing loads a model without its config.json, so none loads half of one.
            chosen = [pair for pair in copies if (pair[1].name == "config.json") == last]
            for _ in parallel(lambda pair: pair[1].upload(Path(str(pair[0].path))), chosen):
                advance(1)
    return [entry.size for entry, _ in copies]
