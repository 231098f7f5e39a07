"""One command's wall-clock time and peak memory, start-up included."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

# A child's peak starts at its parent's size, so the command is started by a process that holds nothing.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(code)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure(module: str, *arguments: object, **environment: str) -> Cost:
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | environment, check=False)
        seconds = time.perf_counter() - start
        if result.returncode:
            log.seek(0)
            sys.exit(f"{module} failed:\n{log.read()[-4000:]}")
    return Cost(seconds, int(result.stdout) / 1e9)
