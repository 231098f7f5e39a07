"""Frozen encoders' outputs, kept between epochs, models and jobs."""

import threading

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from stillhouse.errors import MissingError, StillhouseError
from stillhouse.store import StorePath
from stillhouse.store.documents import FORMAT_VERSION
from stillhouse.telemetry import warn


class FeatureCache:
    """It stops admitting when full: evicting the oldest entry would get no hits across epochs."""

    def __init__(self, place: StorePath, gigabytes: float, writers: int = 1) -> None:
        """Each of the `writers` that fill it at the same time gets its share of the room."""
        self._place = place / f"v{FORMAT_VERSION}"
        self.enabled = gigabytes > 0
        used = sum(entry.size for entry in self._place.list()) if self.enabled else 0
        self._room = (gigabytes * 1e9 - used) / writers
        self._admitting = self.enabled
        self._lock = threading.Lock()

    def get(self, encoder: str, picture: str) -> Tensor | None:
        try:
            return load(self._path(encoder, picture).read())["features"] if self.enabled else None
        except (MissingError, SafetensorError):
            return None

    def put(self, encoder: str, picture: str, features: Tensor) -> bool:
        """Whether it was admitted."""
        if not self._admitting:
            return False
        data = save({"features": features.contiguous()})
        with self._lock:
            self._room -= len(data)
            if self._room < 0:
                return self._close(f"{self._place} is full. Raise cache.gigabytes, or delete its contents.")
        try:
            self._path(encoder, picture).write(data)
        except StillhouseError as error:
            return self._close(str(error))
        return True

    def _close(self, reason: str) -> bool:
        if self._admitting:
            self._admitting = False
            warn(f"The feature cache takes no more, so the rest are encoded at each use. {reason}")
        return False

    def _path(self, encoder: str, picture: str) -> StorePath:
        return self._place / f"{encoder}/{picture[:2]}/{picture}.safetensors"
