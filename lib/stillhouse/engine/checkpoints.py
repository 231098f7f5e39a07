"""Checkpoints in the store. One counts once its commit marker, which is written last, exists."""

import tempfile
import uuid
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from stillhouse.digests import bytes_digest, file_digest
from stillhouse.engine.commits import committed_steps, marker, step_folder
from stillhouse.errors import MissingError
from stillhouse.store import StorePath, read_document, write_document
from stillhouse.store.documents import DamagedError
from stillhouse.telemetry import warn


class Checkpoints:
    def __init__(self, place: StorePath, keep: int) -> None:
        self._place, self._keep = place, keep

    def save(self, step: int, state: dict[str, Tensor], metrics: bytes) -> None:
        attempt = uuid.uuid4().hex[:12]
        folder = step_folder(self._place, step) / attempt
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "state.safetensors")
            save_file(state, file)
            (folder / file.name).upload(file)
            digests = {file.name: file_digest(file), "metrics.jsonl": bytes_digest(metrics)}
        (folder / "metrics.jsonl").write(metrics)
        write_document(marker(self._place, step), {"step": step, "attempt": attempt, "sha256": digests})
        self._prune(step)

    def newest(self) -> tuple[int, dict[str, Tensor], bytes] | None:
        """The step, state and metrics of the newest checkpoint that is sound."""
        for step in reversed(committed_steps(self._place)):
            try:
                return step, *self._load(step)
            except (DamagedError, MissingError) as error:
                warn(f"The checkpoint of step {step} is damaged, so training goes back further. {error}")
        return None

    def _load(self, step: int) -> tuple[dict[str, Tensor], bytes]:
        commit = read_document(marker(self._place, step))
        if commit is None:
            raise MissingError("Its marker is gone.")
        folder = step_folder(self._place, step) / commit["attempt"]
        with tempfile.TemporaryDirectory() as scratch:
            for name, expected in commit["sha256"].items():
                (folder / name).download(Path(scratch, name))
                if file_digest(Path(scratch, name)) != expected:
                    raise DamagedError(f"{folder / name} does not match its digest.")
            return load_file(Path(scratch, "state.safetensors")), Path(scratch, "metrics.jsonl").read_bytes()

    def _prune(self, newest: int) -> None:
        """Remove what is older than the checkpoints to keep, markers first."""
        oldest = [step for step in committed_steps(self._place) if step <= newest][-self._keep :][0]
        limit = step_folder(self._place, oldest).name
        stale = [entry.path for entry in self._place.list() if entry.path.below(self._place) < limit]
        for path in sorted(stale, key=lambda path: path.name != "commit.json"):
            path.delete()
