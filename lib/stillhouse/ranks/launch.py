"""torchrun, with the exit codes that it hides restored."""

import logging
import os
import signal
import socket
from argparse import Namespace

import torch
from torch.distributed import DistError, TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from stillhouse.errors import InputError, InterruptionError, gist
from stillhouse.ranks.environment import is_single_node

_LOOPBACK = ("127.0.0.1", "localhost")


def launch(module: str, arguments: list[str], nproc: str | None, grace_seconds: int) -> int:
    """Run `python -m module arguments` as this node's ranks. They report their own failures."""
    options = _options([*(["--nproc-per-node", nproc] if nproc else []), "-m", module])
    options.training_script_args = [argument.replace("$", "$$") for argument in arguments]  # It expands templates.
    options.shutdown_timeout = grace_seconds  # Otherwise torchrun kills the ranks 30 s after SIGTERM.
    # Ranks that meet again in the same launcher would find their last attempt's messages.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.disable(logging.ERROR)  # Its own account of a failure is pages long and names no cause.
    try:
        _server = _listen_on_loopback(options)
        torchrun.run(options)
    except ChildFailedError as error:
        return _exit_code({rank: failure.exitcode for rank, failure in error.failures.items()})
    except SignalException as error:
        return 128 + error.sigval
    except (DistError, RendezvousError, OSError) as error:
        raise InterruptionError(f"The nodes did not meet ({gist(error)}). Start them all again.") from None
    return 0


def _options(arguments: list[str]) -> Namespace:
    try:
        options = torchrun.parse_args(arguments)
        _, nodes = torchrun.parse_min_max_nnodes(options.nnodes)
        local = torchrun.determine_local_world_size(options.nproc_per_node)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot launch with this --nproc and these PET_* variables: {gist(error)}") from None
    if local < 1 or not 0 <= options.node_rank < nodes:
        raise InputError("PET_NPROC_PER_NODE must be positive, and PET_NODE_RANK from 0 to one less than PET_NNODES.")
    if 0 < (gpus := torch.cuda.device_count()) < local:
        raise InputError(f"{local} processes need {local} GPUs, and this node shows {gpus}. Lower --nproc.")
    if is_single_node():
        options.standalone, options.rdzv_backend, options.rdzv_endpoint = False, "static", ""
        options.master_addr, options.master_port = _LOOPBACK[0], 0
    elif options.master_port is None:
        options.master_port = 29500
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // local)))
    return options


def _listen_on_loopback(options: Namespace) -> TCPStore | None:
    """Left alone, torch listens on every interface, without a password. torchrun reuses this server."""
    if options.master_addr not in _LOOPBACK or options.rdzv_endpoint:
        return None
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    if options.node_rank:
        return None
    listener = socket.create_server((_LOOPBACK[0], options.master_port))
    options.master_port = port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK[0],
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _exit_code(codes: dict[int, int]) -> int:
    """A failure for good outranks the interruptions that it caused."""
    if final := [code for code in codes.values() if 0 < code < 128]:
        return max(final)
    for rank, code in codes.items():
        if code < 0:
            name = signal.Signals(-code).name
            hint = " Unless it was preempted, the machine ran out of memory." if name == "SIGKILL" else ""
            raise InterruptionError(f"Rank {rank} was ended by {name}.{hint} Run again to continue.", 128 - code)
    return max(codes.values())
