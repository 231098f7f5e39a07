"""Makes every process of a job write down where its main thread is when it gets SIGUSR1, and go on.

faulthandler would read other threads' frames while they change, and now and then crash the process.
"""

import os
import signal
from pathlib import Path


def note(_, frame):
    lines = []
    while frame:
        lines.append(f"{frame.f_code.co_filename} in {frame.f_code.co_name}\n")
        frame = frame.f_back
    Path(os.environ["CHAOS_STACKS"], str(os.getpid())).write_text("".join(lines))


signal.signal(signal.SIGUSR1, note)
signal.siginterrupt(signal.SIGUSR1, False)
