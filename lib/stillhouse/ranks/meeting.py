"""The launchers' wait for each other. torchrun's own says nothing, and no signal ends it."""

import socket
import time
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import TCPStore

from stillhouse.errors import InputError, InterruptionError
from stillhouse.telemetry import log

LOOPBACK = ("127.0.0.1", "localhost")
_SECONDS_TO_MEET = 600
_SECONDS_BETWEEN_MESSAGES = 30


def host(address: str, port: int) -> TCPStore:
    """The server that torchrun then reuses. Left alone, torch listens on every interface, without a password."""
    try:
        listener = None
        if address in LOOPBACK:
            bound = socket.create_server((LOOPBACK[0], port))
            port, listener = bound.getsockname()[1], bound.detach()
        return TCPStore(
            LOOPBACK[0], port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
    except (OSError, RuntimeError) as error:
        raise InterruptionError(f"Cannot listen on port {port}. Free it, or set another PET_MASTER_PORT.") from error


def meet(server: TCPStore | None, address: str, port: int, node: int, nodes: int) -> None:
    """Node 0 has the server."""
    deadline = time.monotonic() + _SECONDS_TO_MEET
    if not (store := server):
        _wait(lambda: [] if _answers(address, port) else [0], f"{address}:{port}", deadline)
        store = TCPStore(address, port, timeout=timedelta(seconds=10))
    if (expected := int(store.compare_set("nodes", "", str(nodes)))) != nodes:
        raise InputError(f"PET_NNODES is {nodes} here and {expected} on another node.")
    store.set(f"arrived/{node}", "1")
    _wait(lambda: [n for n in range(nodes) if not store.check([f"arrived/{n}"])], f"{address}:{port}", deadline)


def _wait(absent: Callable[[], list[int]], place: str, deadline: float) -> None:
    next_message = time.monotonic() + 3
    while missing := absent():
        names = f"node{'s' * (len(missing) > 1)} {', '.join(map(str, missing[:10]))}"
        if time.monotonic() > deadline:
            raise InterruptionError(f"Gave up waiting for {names} at {place}. Start all nodes again.")
        if time.monotonic() > next_message:
            log(f"Waiting for {names} at {place}.")
            next_message = time.monotonic() + _SECONDS_BETWEEN_MESSAGES
        time.sleep(0.2)


def _answers(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=3).close()
    except OSError:
        return False
    return True
