"""A command as several real processes that meet as torchrun's would, without its seconds of imports."""

import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed import TCPStore

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("stillhouse_jobs.cli", "stillhouse_jobs.pipeline", "stillhouse.engine.sharding", "stillhouse.ranks.member"),
        *("transformers.models.idefics3.modeling_idefics3", "transformers.models.llama.modeling_llama"),
        *(f"transformers.models.idefics3.{kind}_idefics3" for kind in ("processing", "image_processing")),
        *("stillhouse.store.s3", "tests.support.ranks", "pandas"),  # pyarrow imports pandas if it is there.
        *("pytest", "tests.support.rows", "tests.support.warm"),
    ]
)


@dataclass
class Hook:
    """Calls `action` with a method's arguments just before the method runs."""

    method: str
    action: object
    call: int | None = None
    """Which call, counted from 1. By default every one."""
    rank: int | None = None
    about: str = ""
    """Only calls whose first argument's text holds this count."""

    def install(self):
        owner, _, name = self.method.rpartition(".")
        owner, calls = pkgutil.resolve_name(owner), []
        original = getattr(owner, name)

        def hooked(*arguments, **options):
            if not self.about or self.about in str(arguments[0]):
                calls.append(None)
                if self.call in (None, len(calls)):
                    self.action(*arguments)
            return original(*arguments, **options)

        setattr(owner, name, hooked)


def send(number, *_):
    os.kill(os.getpid(), number)


def send_once_there(number, folder, pattern, *_):
    """Checkpoints are written in the background, so a test has to wait for the one that it counts on."""
    while not any(folder.glob(pattern)):
        time.sleep(0.01)
    send(number)


def pause(seconds, *_):
    time.sleep(seconds)


def _main(arguments, environment, log, hooks):
    from stillhouse_jobs.cli import main

    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    for hook in hooks:
        if hook.rank in (None, int(environment["RANK"])):
            hook.install()
    sys.argv = ["stillhouse", *arguments]
    main()


class Ranks:
    def __init__(self, arguments, count, nodes=1, hooks=(), **variables):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._board = TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed with this object)
        self._arguments, self._hooks, self._each = arguments, hooks, count // nodes
        self._variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
        self._variables |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": self._each, **variables}
        self._variables["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        self._variables |= {"OMP_NUM_THREADS": 1} if count > 1 else {}
        self.processes = [self.start(rank) for rank in range(count)]

    def start(self, rank, arguments=None):
        own = {"RANK": rank, "GROUP_RANK": rank // self._each, "LOCAL_RANK": rank % self._each}
        environment = {**os.environ, **{name: str(value) for name, value in (self._variables | own).items()}}
        process = _CONTEXT.Process(
            target=_main, args=(arguments or self._arguments, environment, self._log.name, self._hooks), daemon=True
        )
        process.start()
        return process

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, seconds=90):
        """Exit codes, with None for a process that hangs, and all output."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return codes, self.output
