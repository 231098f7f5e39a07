"""models/<name>/current.json: the promoted model and its history, in one object so that they move together."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from stillhouse.errors import InputError, MissingError, suggest
from stillhouse.store import StorePath
from stillhouse.store.documents import decode_document, encode_document

Event = dict[str, Any]
"""The `run`, `model` and `metrics` that the pointer was moved to, and by what `action`."""

_POINTER = ("run", "model", "metrics")


def require_not_promoted(store: StorePath, run: str) -> None:
    """Before a run starts. Its model would otherwise take the promoted one's place, past every gate."""
    for pointer in (entry.path for entry in (store / "models").list() if entry.path.name == "current.json"):
        promotions = Promotions(store, pointer.parent.below(store / "models"))
        if promotions.current and promotions.current["run"] == run:
            raise InputError(
                f"{pointer} points at an earlier run named {run}, which is gone. Use another name, "
                "roll back, or delete that file."
            )


class Promotions:
    """As they were when this was made. A move fails if the pointer has moved since."""

    def __init__(self, store: StorePath, name: str) -> None:
        self.name, self._place = name, store / f"models/{name}/current.json"
        self._stored: bytes | None = None
        self.history: list[Event] = []
        with suppress(MissingError):
            self._stored = self._place.read()
            pointer = decode_document(self._stored, self._place)
            self.history = pointer.get("history") or [{"action": "promote", **pointer}]

    @property
    def current(self) -> Event | None:
        return self.history[-1] if self.history else None

    def has_promoted(self, run: str, weights: str) -> bool:
        """A name may be used again for other weights, once its run is deleted."""
        return any(event["run"] == run and event.get("weights", weights) == weights for event in self.history)

    def rival_of(self, run: str, weights: str) -> Event | None:
        """The model that a run has to stand up to, or had to when it was promoted."""
        rival = self._replaced_by(run) if self.has_promoted(run, weights) else self.current
        return rival if rival and rival["run"] != run else None

    def standing_of(self, run: str) -> str:
        if not self.current:
            return f"Nothing is promoted to {self.name}."
        if self.current["run"] == run:
            return f"This model is promoted to {self.name}."
        was = " any more" * any(event["run"] == run for event in self.history)
        return f"This model is not promoted{was}: {self.name} is {self.current['run']}."

    def promote(self, run: str, model: str, weights: str, metrics: dict[str, Any]) -> bool:
        return self._move({"action": "promote", "run": run, "model": model, "weights": weights, "metrics": metrics})

    def rollback_target(self, run: str | None) -> Event:
        if not self.current:
            raise InputError(f"Nothing has been promoted to {self.name}.")
        known = {event["run"]: event for event in self.history}
        if run and run not in known:
            raise InputError(f"The run {run!r} was never promoted to {self.name}. {suggest(run, known)}")
        if target := known[run] if run else self._replaced_by(self.current["run"]):
            return target
        raise InputError(f"{self.current['run']} was the first model promoted to {self.name}: none is before it.")

    def roll_back(self, target: Event) -> bool:
        return self._move(target | {"action": "rollback"})

    def _replaced_by(self, run: str) -> Event | None:
        last = max(n for n, event in enumerate(self.history) if (event["run"], event["action"]) == (run, "promote"))
        return self.history[last - 1] if last else None

    def _move(self, event: Event) -> bool:
        event |= {"time": datetime.now(UTC).isoformat(timespec="seconds")}
        content = encode_document({**{key: event[key] for key in _POINTER}, "history": [*self.history, event]})
        return self._place.swap(self._stored, content) if self._stored else self._place.create(content)
