"""Makes every process of a job write down where its threads are when it gets SIGUSR1, and go on."""

import faulthandler
import os
import signal
from pathlib import Path

faulthandler.register(signal.SIGUSR1, Path(os.environ["CHAOS_STACKS"], str(os.getpid())).open("w"))  # noqa: SIM115
