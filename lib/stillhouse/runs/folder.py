"""The layout of one run in the store."""

from datetime import UTC, datetime
from pathlib import Path

from stillhouse.engine.commits import committed_steps
from stillhouse.runs.record import Record
from stillhouse.store import StorePath, write_document
from stillhouse.store.publishing import is_published


class RunFolder:
    def __init__(self, store: StorePath, name: str) -> None:
        self.name = name
        self.place = store / f"runs/{name}"
        self.record = self.place / "recipe.yaml"
        self.checkpoints = self.place / "checkpoints"
        self.binding = self.checkpoints / "recipe.yaml"
        """The record of whichever launch reached a checkpoint first. It is written once."""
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
        return self.is_trained or self.binding.exists() or bool(committed_steps(self.checkpoints))

    def read_record(self) -> Record | None:
        return Record.read(self.binding) or Record.read(self.record)

    def validation(self, step: int) -> StorePath:
        return self.place / f"validation/step-{step:09d}.jsonl"

    def skipped(self, key: str) -> StorePath:
        return self.place / f"skipped/{key.removeprefix('data.')}.jsonl"

    def progress(self, job: str) -> StorePath:
        return self.place / f"progress/{job}.json"

    def note_training(self, total: int, done: int, metrics: Path) -> None:
        self.metrics.upload(metrics)
        self.note_progress("train", done, total)

    def note_progress(self, job: str, done: int, total: int, **details: object) -> None:
        updated = datetime.now(UTC).isoformat(timespec="seconds")
        write_document(self.progress(job), {"done": done, "total": total, "updated": updated, **details})
