"""The command line in a process of its own, stopped at a chosen point."""

import subprocess
import sys

_SCRIPT = """
import importlib, os, sys
from stillhouse_jobs.cli import main
place, call, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
module, owner, name = place.rsplit(".", 2)
owner = getattr(importlib.import_module(module), owner)
original, calls = getattr(owner, name), []
def interrupted(*arguments):
    if sys.argv[0] in str(arguments[0]):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
    return original(*arguments)
setattr(owner, name, interrupted)
sys.argv[:5] = sys.argv[4:5]
main()
"""


def signalled(arguments, method, call, signal, about=""):
    """The exit code, after a signal just before a call of `method` on an object whose text holds `about`."""
    command = [sys.executable, "-c", _SCRIPT, method, str(call), str(int(signal)), about, *arguments]
    return subprocess.run(command, check=False, timeout=120).returncode
