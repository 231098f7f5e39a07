import os
import shutil

import pytest


def unavailable(reason):
    """Skip on a laptop, but never in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    return shutil.which(name) or unavailable(f"{name} is not on PATH")
