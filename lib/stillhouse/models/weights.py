"""What a safetensors file's header says of its tensors."""

import json
from collections.abc import Collection

from stillhouse.store import StorePath

Shapes = dict[str, tuple[int, ...]]

_LARGEST_HEADER = 100_000_000


class WeightsError(Exception):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__(f"{len(names)} tensors are missing, unknown or of the wrong shape, such as {min(names)}")


def read_shapes(file: StorePath, size: int) -> Shapes:
    length = int.from_bytes(file.read((0, 8)), "little") if size >= 8 else size
    if length > min(size - 8, _LARGEST_HEADER):
        raise ValueError(f"{file.name} is cut short, or is no safetensors file.")
    header = json.loads(file.read((8, 8 + length)))
    header.pop("__metadata__", None)
    if 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0) != size:
        raise ValueError(f"{file.name} is not as long as its header says.")
    return {name: tuple(entry["shape"]) for name, entry in header.items()}
