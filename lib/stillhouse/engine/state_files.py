"""A writer and a reader for torch.distributed.checkpoint: plain safetensors files in the store, with digests.

The stock ones pickle their metadata and need a shared disk. Here each file describes itself: a piece of a
sharded tensor is a run of rows, and the file's metadata gives its first row under the tensor's name.
"""

import json
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stillhouse.background import parallel
from stillhouse.digests import file_digest
from stillhouse.errors import StillhouseError
from stillhouse.ranks.group import Group
from stillhouse.store import StorePath
from stillhouse.store.documents import DamagedError

_MAX_HEADER_BYTES = 100_000_000

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of every save and load by one process.


def put(folder: StorePath, name: str, write: Callable[[Path], None]) -> str:
    """Write a file, upload it and return its digest."""
    with tempfile.TemporaryDirectory() as scratch:
        write(file := Path(scratch, name))
        works: list[Callable[[Path], object]] = [file_digest, partial((folder / name).upload, is_scratch=True)]
        digest, _ = parallel(lambda work: work(file), works)
    return str(digest)


def fetch(folder: StorePath, name: str, digest: str, scratch: Path) -> Path:
    (folder / name).download(scratch / name)
    if file_digest(scratch / name) != digest:
        raise DamagedError(f"{folder / name} does not match its digest.")
    return scratch / name


def write_state(state: dict[str, Tensor], folder: StorePath, group: Group) -> dict[str, str]:
    """Returns once every rank's files are stored. On rank 0 the result is their digests, by name."""
    writer = _Writer(folder, group.rank)
    try:
        dcp.save(state, storage_writer=writer, process_group=group.handle, no_dist=not group.handle)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    return writer.digests


class _Unused:
    """The hooks of both interfaces for which there is nothing to do."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan[T](self, plan: T) -> T:
        return plan

    def prepare_global_plan[T](self, plans: T) -> T:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_Unused, dcp.StorageWriter):
    def __init__(self, folder: StorePath, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self.digests: dict[str, str] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        files: dict[str, list[Any]] = defaultdict(list)
        for item in plan.items:
            if item.type == WriteItemType.SHARD:
                files[f"shard-{self._rank}.safetensors"].append(item)
            else:
                files[f"state-{self._rank}.safetensors" if self._rank else "state.safetensors"].append(item)
        return _done([self._write(name, items, planner) for name, items in files.items()])

    def _write(self, name: str, items: list[Any], planner: Any) -> WriteResult:
        tensors = {item.index.fqn: planner.resolve_data(item) for item in items}
        first_rows = {item.index.fqn: str(item.index.offset[0]) for item in items if item.type == WriteItemType.SHARD}
        digest = put(self._folder, name, lambda file: save_file(tensors, file, first_rows or None))
        return WriteResult(items[0].index, 0, (name, digest))

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self.digests = dict(result.storage_data for of_rank in results for result in of_rank)


class StateReader(_Unused, dcp.StorageReader):
    """In two stages, so that no weight is overwritten until every rank has found its files sound."""

    def __init__(self, folder: StorePath, digests: dict[str, str], scratch: Path) -> None:
        self._folder, self._digests, self._scratch = folder, digests, scratch
        self._pieces: dict[str, list[ChunkStorageMetadata]] = defaultdict(list)
        self._files: dict[tuple[str, tuple[int, ...]], str] = {}

    def fetch(self, state: dict[str, Tensor]) -> None:
        """Download and verify the files that this rank's part of `state` is in."""
        names = [name for name in self._digests if name.endswith(".safetensors")]
        for name, pieces in zip(names, parallel(self._describe, names), strict=True):
            for key, piece in pieces.items():
                self._pieces[key].append(piece)
                self._files[key, tuple(piece.offsets)] = name
        metadata = self.read_metadata()
        # A weight that has never had a gradient may have no moments.
        for key, tensor in state.items():
            saved: Any = metadata.state_dict_metadata.get(key)
            if saved.size != tensor.shape if saved else key.startswith("weights/"):
                self._download(names)  # A damaged header looks the same.
                raise StillhouseError(f"The checkpoint does not fit this model at {key}. Use a new run name.")
        if metadata.state_dict_metadata.keys() - state.keys():
            self._download(names)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        planner.set_up_planner(state, metadata)
        self._download({self._file_of(item) for item in planner.create_local_plan().items})

    def load(self, state: dict[str, Tensor]) -> None:
        dcp.load(state, storage_reader=self, planner=dcp.DefaultLoadPlanner(allow_partial_load=True), no_dist=True)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def whole(pieces: list[ChunkStorageMetadata]) -> dcp.TensorStorageMetadata:
            size = pieces[0].sizes and torch.Size([sum(piece.sizes[0] for piece in pieces), *pieces[0].sizes[1:]])
            return dcp.TensorStorageMetadata(TensorProperties(), size, pieces)

        return dcp.Metadata({key: whole(pieces) for key, pieces in self._pieces.items()})

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        files: dict[str, list[dcp.ReadItem]] = defaultdict(list)
        for item in plan.items:
            files[self._file_of(item)].append(item)
        for name, items in files.items():
            with safe_open(self._scratch / name, "pt") as file:
                for item in items:
                    at = tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))
                    planner.resolve_tensor(item).detach().copy_(file.get_tensor(item.storage_index.fqn)[at])
        return _done(None)

    def _describe(self, name: str) -> dict[str, ChunkStorageMetadata]:
        """From the header alone: safetensors itself reads only whole local files."""
        path = self._folder / name
        try:
            size = min(int.from_bytes(path.read((0, 8)), "little"), _MAX_HEADER_BYTES)
            header = json.loads(path.read((8, 8 + size)))
            first_rows = header.pop("__metadata__", {})
            shapes = {key: entry["shape"] for key, entry in header.items()}
            return {
                key: ChunkStorageMetadata(
                    torch.Size([int(first_rows.get(key, 0)), *[0] * len(shape)][: len(shape)]), torch.Size(shape)
                )
                for key, shape in shapes.items()
                if all(shape)
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{path} is not as it was written.") from error

    def _file_of(self, item: dcp.ReadItem) -> str:
        return self._files[item.storage_index.fqn, tuple(item.storage_index.offset or ())]

    def _download(self, names: Collection[str]) -> None:
        wanted = [name for name in names if not (self._scratch / name).exists()]
        list(parallel(lambda name: fetch(self._folder, name, self._digests[name], self._scratch), wanted))


def _done[T](value: T) -> Future[T]:
    future = Future[T]()
    future.set_result(value)
    return future
