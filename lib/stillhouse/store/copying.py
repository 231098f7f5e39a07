"""Local files into a store."""

import os
from pathlib import Path

from stillhouse.background import parallel
from stillhouse.errors import InputError
from stillhouse.store.base import StorePath
from stillhouse.store.folder import LocalPath
from stillhouse.telemetry import counted, progress, warn


def copy_in(source: Path, target: StorePath, into: bool) -> list[int]:
    """A file or a folder becomes `target`, or goes `into` it under its own name. Returns the files' sizes.

    Hidden files stay behind: .env and .git hold credentials.
    """
    root = LocalPath(Path(os.path.normpath(source.absolute())))
    target = target / root.name if into else target
    if entry := root.stat():
        copies = [(entry, target)]
    else:
        copies = [(e, target / name) for e in root.list() if "/." not in f"/{(name := e.path.below(root))}"]
    if not copies:
        raise InputError(f"{source} is neither a file nor a folder with files in it.")
    present = {entry.path for entry in target.list()} | ({target} if target.exists() else set())
    if replaced := [place for _, place in copies if place in present]:
        warn(f"Replacing {counted(len(replaced), 'existing file')}, such as {replaced[0]}.")
    with progress("Uploading", len(copies)) as advance:
        for last in (False, True):  # Nothing loads a model without its config.json, so none loads half of one.
            chosen = [pair for pair in copies if (pair[1].name == "config.json") == last]
            for _ in parallel(lambda pair: pair[1].upload(Path(str(pair[0].path))), chosen):
                advance(1)
    return [entry.size for entry, _ in copies]
