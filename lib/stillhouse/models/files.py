"""Where a model's files are: on the Hugging Face hub, in a folder or in a bucket."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from stillhouse.background import parallel
from stillhouse.digests import digest, file_digest
from stillhouse.errors import InputError
from stillhouse.models.weights import Shapes, read_shapes
from stillhouse.store import Entry, LocalPath, StorePath, locate, read_document, write_document
from stillhouse.store.hub import hub_errors
from stillhouse.telemetry import log

_SETTINGS = (".json", ".txt", ".jinja", ".model")
_WEIGHTS = ".safetensors"
CONFIGURATIONS = ("config.json", "llm_config.json", "vit_config.json")
"""A model has the first, or the other two if it is BAGEL."""


def cache_folder() -> Path:
    """This machine's place for what can be fetched or computed again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stillhouse"
    return Path(os.environ.get("STILLHOUSE_CACHE") or default).expanduser().absolute()


class ModelFiles(ABC):
    path: str
    key: str
    """The setting that names this model, for messages."""
    revision: str | None = None

    @abstractmethod
    def folder(self, weights: bool) -> Path:
        """A local folder with the settings and the tokenizer, and with the weights if asked."""

    @abstractmethod
    def weight_files(self) -> list[str]: ...

    @abstractmethod
    def shapes(self, name: str) -> Shapes:
        """From the header of one of those files, without fetching the rest."""

    @abstractmethod
    def _stamp(self) -> str:
        """Cheap to get, and changes whenever a file does."""

    def digest(self, shelf: StorePath) -> str:
        """Of the configuration and the weights. It is kept under `shelf`, so other jobs need not fetch them."""
        place = shelf / f"{self._stamp()}.json"
        if stored := read_document(place):
            return stored["digest"]
        folder = self.folder(weights=True)
        files = [folder / name for name in CONFIGURATIONS if (folder / name).exists()]
        result = digest(list(parallel(file_digest, [*files, *sorted(folder.glob(f"*{_WEIGHTS}"))])))
        write_document(place, {"path": self.path, "digest": result})
        return result

    def _require(self, names: Collection[str], weights: bool) -> None:
        if "adapter_config.json" in names and "config.json" not in names:
            raise InputError(f"{self.key}: {self.path} is an adapter. Name the merged model: a run's model folder.")
        if not any(name in names for name in CONFIGURATIONS):
            raise InputError(f"{self.key}: {self.path} has no config.json. Name a transformers model's folder.")
        if weights and not any(name.endswith(_WEIGHTS) for name in names):
            raise InputError(f"{self.key}: {self.path} has no {_WEIGHTS} weights. Save it with save_pretrained.")


def find_model(path: str, revision: str | None, key: str) -> ModelFiles:
    if "://" not in path and not Path(path).is_absolute():
        return _OnHub(path, revision, key)
    if revision:
        raise InputError(f"{key}: only a hub model has a revision. Remove the revision.")
    return _InStore(locate(path), key)


class _InStore(ModelFiles):
    def __init__(self, place: StorePath, key: str) -> None:
        self.path, self.key, self._place = str(place), key, place
        inside = (entry for entry in place.list() if "/" not in entry.path.below(place))
        self._entries = {e.path.name: e for e in inside if e.path.name.endswith((*_SETTINGS, _WEIGHTS))}
        self._require(self._entries, weights=True)

    def _stamp(self) -> str:
        return digest(self.path, {name: (entry.size, entry.version) for name, entry in self._entries.items()})

    def weight_files(self) -> list[str]:
        return sorted(name for name in self._entries if name.endswith(_WEIGHTS))

    def shapes(self, name: str) -> Shapes:
        return read_shapes(self._entries[name].path, self._entries[name].size)

    def folder(self, weights: bool) -> Path:
        if isinstance(self._place, LocalPath):
            return self._place.path
        folder = cache_folder() / "models" / self._stamp()
        folder.mkdir(parents=True, exist_ok=True)

        def fetch(entry: Entry) -> None:
            partial = folder / f".{uuid.uuid4().hex}.partial"
            entry.path.download(partial)
            partial.replace(folder / entry.path.name)

        wanted = [name for name in self._entries if weights or not name.endswith(_WEIGHTS)]
        with FileLock(folder / ".lock"):  # One of a node's ranks fetches for all.
            list(parallel(fetch, [self._entries[name] for name in wanted if not (folder / name).exists()]))
        return folder


class _OnHub(ModelFiles):
    def __init__(self, path: str, revision: str | None, key: str) -> None:
        self.path, self.key, self.revision = path, key, revision
        self._folder = self._fetch(weights=False)
        self.revision = self._folder.name  # The commit, so that a later fetch gets the same files.

    def _stamp(self) -> str:
        return digest(self.path, self.revision)

    def folder(self, weights: bool) -> Path:
        if weights and not any(self._folder.glob(f"*{_WEIGHTS}")):
            log(f"Downloading the weights of {self.path}.")
        return self._fetch(weights=True) if weights else self._folder

    def weight_files(self) -> list[str]:
        from huggingface_hub import is_offline_mode, list_repo_files

        with self._explained():
            here = [file.name for file in self._folder.iterdir()]
            names = here if is_offline_mode() else list_repo_files(self.path, revision=self.revision)
        self._require(names, weights=True)
        return sorted(name for name in names if name.endswith(_WEIGHTS) and "/" not in name)

    def shapes(self, name: str) -> Shapes:
        from huggingface_hub import parse_safetensors_file_metadata

        if (file := self._folder / name).exists():
            return read_shapes(LocalPath(file), file.stat().st_size)
        with self._explained():
            header = parse_safetensors_file_metadata(self.path, name, revision=self.revision)
        return {key: tuple(tensor.shape) for key, tensor in header.tensors.items()}

    def _fetch(self, weights: bool) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [f"*{suffix}" for suffix in (*_SETTINGS, *[_WEIGHTS] * weights)]
        with self._explained():
            folder = Path(
                snapshot_download(self.path, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*")
            )
        self._require([file.name for file in folder.iterdir()], weights)
        return folder

    def _explained(self) -> AbstractContextManager[None]:
        return hub_errors(f"{self.key}: {self.path}", "model")
