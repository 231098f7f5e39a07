"""Values by key, for joining files that are too large for memory."""

import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable

from stillhouse.errors import StillhouseError, gist


class Lookup:
    """Filled when first asked. It lives on the scratch disk, in a file that ends with the process."""

    def __init__(self, pairs: Callable[[], Iterable[tuple[str, bytes]]]) -> None:
        self._pairs, self._lock = pairs, threading.Lock()
        self._database: sqlite3.Connection | None = None

    def get(self, key: str) -> bytes | None:
        with self._lock:
            self._database = self._database or self._filled()
            found = self._database.execute("SELECT value FROM pairs WHERE key = ?", [ascii(key)]).fetchone()
        return found and found[0]

    def _filled(self) -> sqlite3.Connection:
        database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        try:
            database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE pairs (key TEXT PRIMARY KEY, value BLOB)")
            database.executemany("REPLACE INTO pairs VALUES (?, ?)", ((ascii(k), v) for k, v in self._pairs()))
            database.commit()
        except sqlite3.OperationalError as error:
            raise StillhouseError(f"Cannot write to the scratch disk: {gist(error)}. Make room in $TMPDIR.") from error
        return database
