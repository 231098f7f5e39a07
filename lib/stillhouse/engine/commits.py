"""Where checkpoints lie, which are committed, and which may go. This needs no torch, so `status` is quick."""

import re
from collections.abc import Collection
from contextlib import suppress

from stillhouse.errors import InputError
from stillhouse.store import StorePath, read_document
from stillhouse.store.documents import DamagedError


def step_folder(place: StorePath, step: int) -> StorePath:
    return place / f"step-{step:09d}"


def marker(place: StorePath, step: int) -> StorePath:
    return step_folder(place, step) / "commit.json"


def committed_steps(place: StorePath) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)/commit\.json", entry.path.below(place)) for entry in place.list())
    return sorted(int(match[1]) for match in matches if match)


def prune(place: StorePath, keep: int, damaged: Collection[int]) -> None:
    """Up to the newest commit, leave only the checkpoints to keep. A later step's upload may still be running."""
    steps = [step for step in committed_steps(place) if step not in damaged][-keep:]
    if not steps:
        return
    kept = {}
    for step in steps:
        with suppress(DamagedError):
            if commit := read_document(marker(place, step)):
                kept[step] = commit["attempt"]

    def is_stale(path: StorePath) -> bool:
        match = re.match(r"step-(\d+)/?([^/]*)", path.below(place))
        if not match or (step := int(match[1])) > steps[-1]:
            return False
        return step not in kept or match[2] not in ("", "commit.json", kept[step])

    stale = [entry.path for entry in place.list() if is_stale(entry.path)]
    for path in sorted(stale, key=lambda path: path.name != "commit.json"):
        path.delete()
    with suppress(InputError):  # A role may lack this permission. The bucket's lifecycle rule then does it.
        place.discard_unfinished(is_stale)
