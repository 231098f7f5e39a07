"""Where checkpoints lie and which are committed. This needs no torch, so `status` answers at once."""

import re

from stillhouse.store import StorePath


def step_folder(place: StorePath, step: int) -> StorePath:
    return place / f"step-{step:09d}"


def marker(place: StorePath, step: int) -> StorePath:
    return step_folder(place, step) / "commit.json"


def committed_steps(place: StorePath) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)/commit\.json", entry.path.below(place)) for entry in place.list())
    return sorted(int(match[1]) for match in matches if match)
