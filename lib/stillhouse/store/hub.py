"""A data set on the Hugging Face hub, at one commit. Its files are downloaded one by one, when first read."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from stillhouse.errors import InputError, InterruptionError, gist
from stillhouse.store.base import Entry, StorePath
from stillhouse.store.folder import LocalPath
from stillhouse.store.read_only import ReadOnlyPath


@dataclass(frozen=True)
class Repository:
    commit: str
    files: dict[str, tuple[int, str]]
    """Each one's size, and the hash of its content."""
    configs: list[dict[str, Any]]
    """The subsets that its card declares."""


@dataclass(frozen=True)
class HubPath(ReadOnlyPath):
    repository: str
    commit: str
    key: str = ""

    def __str__(self) -> str:
        return f"hf://datasets/{self.repository}/{self.key}".removesuffix("/")

    def __truediv__(self, relative: str) -> "HubPath":
        return replace(self, key=posixpath.normpath(f"/{self.key}/{relative}").strip("/"))

    def stat(self) -> Entry | None:
        found = describe(self.repository, self.commit).files.get(self.key)
        return Entry(self, *found) if found else None

    def list(self) -> Iterator[Entry]:
        for key, facts in describe(self.repository, self.commit).files.items():
            if not self.key or key.startswith(f"{self.key}/"):
                yield Entry(replace(self, key=key), *facts)

    def fetched(self) -> StorePath:
        from huggingface_hub import hf_hub_download

        with hub_errors(self.repository):
            file = hf_hub_download(self.repository, self.key, repo_type="dataset", revision=self.commit)
        return LocalPath(Path(file))


@cache
def describe(repository: str, revision: str | None) -> Repository:
    """Asked once, so that a branch means one commit for as long as a job runs."""
    from huggingface_hub import dataset_info

    with hub_errors(repository):
        info = dataset_info(repository, revision=revision, files_metadata=True)
    files = {file.rfilename: (file.size or 0, str(file.blob_id)) for file in info.siblings or ()}
    return Repository(str(info.sha), files, (info.card_data and info.card_data.get("configs")) or [])


@contextmanager
def hub_errors(name: str, kind: str = "data set") -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if isinstance(error, errors.HFValidationError) or status in (400, 401, 403, 404):
            raise InputError(
                f"{name} is neither a folder nor a {kind} that the hub serves. "
                "Check the name and the revision, and set HF_TOKEN for a private or gated one."
            ) from error
        raise InterruptionError(
            f"{name} cannot be fetched from the hub ({gist(error)}). Run again, or name a folder."
        ) from error
