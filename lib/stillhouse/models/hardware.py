"""The device that a job runs on, and what follows from it."""

import ctypes
import os
import platform
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from stillhouse.background import WORKERS
from stillhouse.errors import StillhouseError
from stillhouse.recipe.model import Precision

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312, "L40S": 362}


def pick_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def tune_process() -> None:
    """Settings for a process that is ours alone."""
    if (device := pick_device()).type == "cuda":
        torch.cuda.set_device(device)
    # Threads started from now on decode pictures without an OpenMP team, which would fight the model's.
    torch.get_num_threads()  # Fixes this thread's own count first.
    setter = threading.Thread(target=torch.set_num_threads, args=(1,))
    setter.start()
    setter.join()
    if platform.libc_ver()[0] == "glibc":
        # By default, freed tensors go back to the system, and the next step pays a fault for every page.
        trim_threshold, mmap_threshold, most_arenas = -1, -3, -8
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        # Each arena then keeps its own peak, and by default there are eight for each core.
        ctypes.CDLL(None).mallopt(most_arenas, max(2, WORKERS))


def native_precision(device: torch.device) -> Precision:
    """bfloat16 where the hardware has instructions for it. Emulating it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bfloat16" if native else "float32"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting for the device's queued work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def peak_memory(device: torch.device) -> int:
    """Bytes: on a GPU, what torch allocated; on a CPU, the resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_for_each(device: torch.device, local_ranks: int) -> int:
    """Bytes that one rank has to itself. On a CPU, a node's ranks share."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # Outside a container there is no such file, or it says "max".
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // local_ranks


def resident_memory() -> int:
    """This process's bytes now, without the files that it has mapped."""
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A second's worth: by the data sheet, or else the best of a few large matrix products."""
    if device.type == "cuda" and dtype != torch.float32:
        for card, teraflops in _PEAKS.items():
            if card in torch.cuda.get_device_name(device):
                return teraflops * 1e12
    side = 4096 if device.type == "cuda" else 768
    matrix, times = torch.ones(side, side, dtype=dtype, device=device), list[float]()
    while len(times) < 2 or sum(times[1:]) < 0.03:
        start = time.perf_counter()
        float(torch.nn.functional.linear(matrix, matrix)[0, 0])  # Reading a value waits for the device.
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StillhouseError(f"The device ran out of memory. {advice}") from error
