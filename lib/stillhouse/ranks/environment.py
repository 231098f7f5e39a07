"""This process's place in its job, by the variables of torchrun and Kubeflow. This needs no torch."""

import os

from stillhouse.errors import InputError

RESTARTED, LAUNCHER = "STILLHOUSE_RESTARTED_BY_CLUSTER", "STILLHOUSE_LAUNCHER"


def is_restarted_for_us() -> bool:
    """Whether a controller, and not a person, runs this job again after an interruption."""
    return os.environ.get(RESTARTED) == "1"


def is_one_of_several() -> bool:
    """Whether a launcher started this process beside others."""
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def needs_launcher(nproc: str | None) -> bool:
    """Kubeflow sets RANK and WORLD_SIZE for a whole pod, so only LOCAL_RANK tells that the launch is over."""
    if nproc and nproc not in ("auto", "gpu", "cpu") and not (nproc.isdecimal() and int(nproc)):
        raise InputError(f"--nproc is a positive number, or gpu for one process on each GPU, but not {nproc!r}.")
    if "LOCAL_RANK" in os.environ:
        return False
    if (nproc or os.environ.get("PET_NPROC_PER_NODE", "1")) != "1" or not is_single_node():
        return True
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("WORLD_SIZE is set, but PET_NNODES is not. Set the PET_* variables, or unset WORLD_SIZE.")
    return False


def has_lost_launcher() -> bool:
    return LAUNCHER in os.environ and os.getppid() != int(os.environ[LAUNCHER])


def is_single_node() -> bool:
    return os.environ.get("PET_NNODES", "1") in ("1", "1:1")
