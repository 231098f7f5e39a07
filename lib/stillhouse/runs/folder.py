"""The layout of one run in the store."""

from datetime import UTC, datetime

from stillhouse.engine.commits import committed_steps
from stillhouse.store import StorePath, write_document
from stillhouse.store.publishing import is_published


class RunFolder:
    def __init__(self, store: StorePath, name: str) -> None:
        self.name = name
        self.place = store / f"runs/{name}"
        self.record = self.place / "recipe.yaml"
        self.checkpoints = self.place / "checkpoints"
        self.metrics = self.place / "metrics.jsonl"
        self.model = self.place / "model"
        self.adapter = self.place / "adapter"
        self.results = self.place / "results"

    @property
    def is_trained(self) -> bool:
        return is_published(self.model)

    @property
    def has_started(self) -> bool:
        """Whether there is training to continue. Until then, any setting may change."""
        return self.is_trained or bool(committed_steps(self.checkpoints))

    def skipped(self, key: str) -> StorePath:
        return self.place / f"skipped/{key.removeprefix('data.')}.jsonl"

    def progress(self, job: str) -> StorePath:
        return self.place / f"progress/{job}.json"

    def note_progress(self, job: str, done: int, total: int, **details: object) -> None:
        updated = datetime.now(UTC).isoformat(timespec="seconds")
        write_document(self.progress(job), {"done": done, "total": total, "updated": updated, **details})
