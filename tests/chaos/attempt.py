"""One launch of a job through the real command line, on one or two nodes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.servers import free_port


class Attempt:
    def __init__(self, arguments, nodes, each, folder):
        folder.mkdir()
        self._folder, self._log, port = folder, folder / "log", free_port()
        self.launchers, self._seen = [], set()
        for node in range(nodes):
            variables = {"PYTHONPATH": Path(__file__).with_name("probe"), "CHAOS_STACKS": folder}
            variables |= {"PET_NNODES": nodes, "PET_NPROC_PER_NODE": each, "PET_NODE_RANK": node}
            variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port, "OMP_NUM_THREADS": 1}
            variables |= {"STILLHOUSE_CACHE": folder.parent / f"cache-{node}"}
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            with self._log.open("a") as log:
                command = [sys.executable, "-m", "stillhouse_jobs", *arguments]
                self.launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        """False if the job ended first."""
        while any(launcher.poll() is None for launcher in self.launchers):
            if condition():
                return True
            time.sleep(0.005)
        return False

    def processes(self):
        """Launchers and ranks."""
        found = []
        for launcher in self.launchers:
            with suppress(psutil.NoSuchProcess):
                found += [process := psutil.Process(launcher.pid), *process.children()]
        self._seen.update(found)
        return found

    def stacks(self):
        return "".join(file.read_text() for file in self._folder.iterdir() if file != self._log)

    def end(self, seconds):
        """The launchers' exit codes, once no process of this attempt is left."""
        try:
            codes = [launcher.wait(seconds) for launcher in self.launchers]
            deadline = time.monotonic() + seconds
            while alive := [process for process in self._seen if _is_alive(process)]:
                assert time.monotonic() < deadline, f"{alive} outlived the job:\n{self.output}"
                time.sleep(0.1)
        finally:
            for process in {*self.processes(), *self._seen}:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        return codes


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
