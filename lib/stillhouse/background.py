"""Work that runs ahead of its consumer, in order and with bounded memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

WORKERS = min(16, os.cpu_count() or 1)
READERS = WORKERS + 2
"""Threads that read rows also wait: for files, for each other and for the interpreter lock."""


def ahead[T, R](work: Callable[[T], R], items: Iterable[T], depth: int = 1, workers: int = 1) -> Iterator[R]:
    """`map` in threads. It starts at once and keeps at most `depth` results waiting."""
    pool = ThreadPoolExecutor(workers)
    source = iter(items)
    waiting = deque(pool.submit(work, item) for item in islice(source, depth))

    def results() -> Iterator[R]:
        try:
            while waiting:
                waiting.extend(pool.submit(work, item) for item in islice(source, 1))
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    return results()


def parallel[T, R](work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` over every core, for work that releases the interpreter lock."""
    return ahead(work, items, depth=2 * WORKERS, workers=WORKERS)


def prefetch[T](items: Iterable[T]) -> Iterator[T]:
    """Advance an iterator in a thread, one item ahead. The items must not be None."""
    source = iter(items)
    for item in ahead(lambda _: next(source, None), iter(int, 1)):
        if item is None:
            return
        yield item


class Waiting:
    """Adds up the time for which consumers were kept waiting."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def timed[T](self, items: Iterable[T]) -> Iterator[T]:
        start = time.monotonic()
        for item in items:
            self.seconds += time.monotonic() - start
            yield item
            start = time.monotonic()
