"""The device that a job runs on, and what follows from it."""

import ctypes
import platform
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stillhouse.errors import StillhouseError
from stillhouse.recipe.schema import Precision


def pick_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tune_process() -> None:
    """Settings for a process that is ours alone."""
    # Threads started from now on decode pictures without an OpenMP team, which would fight the model's.
    torch.get_num_threads()  # Fixes this thread's own count first.
    setter = threading.Thread(target=torch.set_num_threads, args=(1,))
    setter.start()
    setter.join()
    if platform.libc_ver()[0] == "glibc":
        # By default, freed tensors go back to the system, and the next step pays a fault for every page.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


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


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StillhouseError(f"The device ran out of memory. {advice}") from error
