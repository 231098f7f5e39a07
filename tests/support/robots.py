"""Two small robots, and a project that trains on both."""

import numpy as np
from PIL import Image

from benchmarks.recording import write_lerobot
from tests.support.rows import png

SOURCES = [
    "{path: arm, robot: {action: {arm: 'action[0:2]', grip: 'action[2]'}}}",
    "{path: cart, robot: {action: {wheels: action.wheels, arm: action.arm}}}",
]
DISCRETE = "{vocabulary: 80, window: 2, quantisers: 2, codes: 4}"
ACTION = [
    f"objective={{kind: action, horizon: 4, noise_draws: 2, discrete: {DISCRETE}}}",
    f"data={{train: [{', '.join(SOURCES)}]}}",
]


def grey(level):
    return Image.new("RGB", (48, 32), (level,) * 3)


def arm(seed, length):
    """Frame n of its video is the grey 3n + seed."""
    numbers = np.random.RandomState(seed)
    return {
        "observation.state": numbers.normal(size=(length, 3)),
        "action": numbers.normal(5, 2, (length, 3)),
        "observation.images.top": [grey(3 * frame + seed) for frame in range(length)],
    }


def cart(seed, length):
    """It has no state, two cameras, a shorter arm, and one missing value."""
    numbers = np.random.RandomState(seed)
    wheels = numbers.normal(0, 100, (length, 2))
    wheels[1, 0] = np.nan
    views = {name: [png(seed + 10 * frame + len(name)) for frame in range(length)] for name in ("left", "right")}
    return {"action.wheels": wheels, "action.arm": numbers.normal(size=length), **views}


def add_robots(project):
    write_lerobot(project.folder / "arm", [arm(0, 3), arm(1, 2)], "v2.1")
    write_lerobot(project.folder / "cart", [cart(2, 4)], "v3.0", task="drive on")
    return list(ACTION)
