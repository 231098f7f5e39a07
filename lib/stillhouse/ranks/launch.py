"""torchrun, with the exit codes that it hides restored."""

import logging
import os
import signal
import socket
import tempfile
from argparse import Namespace

import torch
from torch.distributed import DistError, TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from stillhouse.errors import InputError, InterruptionError, gist
from stillhouse.ranks.environment import LAUNCHER, is_single_node
from stillhouse.ranks.meeting import LOOPBACK, host, meet

_SECONDS_AFTER_MEETING = 60
"""For torchrun's own rendezvous, in case a node is lost just before it."""


def launch(module: str, arguments: list[str], nproc: str | None, grace_seconds: int) -> int:
    """Run `python -m module arguments` as this node's ranks. They report their own failures."""
    options = _options([*(["--nproc-per-node", nproc] if nproc else []), "-m", module])
    options.training_script_args = [argument.replace("$", "$$") for argument in arguments]  # It expands templates.
    # Otherwise torchrun kills the ranks 30 s after SIGTERM. They end themselves first, and say why.
    options.shutdown_timeout = grace_seconds + 2
    os.environ[LAUNCHER] = str(os.getpid())
    # Ranks that meet again in the same launcher would find their last attempt's messages.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.disable(logging.ERROR)  # Its own account of a failure is pages long and names no cause.
    try:
        _server = _meet(options)
        with tempfile.TemporaryDirectory() as scratch:  # torchrun would leave a folder behind.
            options.log_dir = options.log_dir or scratch
            torchrun.run(options)
    except ChildFailedError as error:
        return _exit_code({rank: failure.exitcode for rank, failure in error.failures.items()})
    except SignalException as error:
        return 128 + error.sigval
    except (DistError, RendezvousError, OSError) as error:
        raise InterruptionError(f"The nodes did not meet ({gist(error)}). Start them all again.") from None
    return 0


def _options(arguments: list[str]) -> Namespace:
    port = os.environ.get("PET_MASTER_PORT", "29500")
    if not (port.isdecimal() and 0 < int(port) < 2**16 and os.environ.get("PET_NODE_RANK", "0").isdecimal()):
        raise InputError("PET_MASTER_PORT must be a number from 1 to 65535, and PET_NODE_RANK one from 0.")
    try:
        options = torchrun.parse_args(arguments)
        fewest, nodes = torchrun.parse_min_max_nnodes(options.nnodes)
        local = torchrun.determine_local_world_size(options.nproc_per_node)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot launch with this --nproc and these PET_* variables: {gist(error)}") from None
    if local < 1 or not 0 <= options.node_rank < nodes:
        raise InputError("PET_NPROC_PER_NODE must be positive, and PET_NODE_RANK from 0 to one less than PET_NNODES.")
    if 0 < (gpus := torch.cuda.device_count()) < local:
        raise InputError(f"{local} processes need {local} GPUs, and this node shows {gpus}. Lower --nproc.")
    if is_single_node():
        options.standalone, options.rdzv_backend, options.rdzv_endpoint = False, "static", ""
        options.master_addr, options.master_port = LOOPBACK[0], 0
    elif not options.rdzv_endpoint:
        if fewest != nodes or "PET_MASTER_ADDR" not in os.environ:
            raise InputError("For several nodes, set PET_MASTER_ADDR to node 0's address, and PET_NNODES to a number.")
        options.master_port = int(port)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // local)))
    return options


def _meet(options: Namespace) -> TCPStore | None:
    """Returns node 0's server, which must live as long as the ranks. An elastic job has its own rendezvous."""
    if options.rdzv_endpoint:
        return None
    if options.master_addr in LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    server = None if options.node_rank else host(options.master_addr, options.master_port)
    options.master_port = server.port if server else options.master_port
    _, nodes = torchrun.parse_min_max_nnodes(options.nnodes)
    meet(server, options.master_addr, options.master_port, options.node_rank, nodes)
    options.rdzv_conf = options.rdzv_conf or f"timeout={_SECONDS_AFTER_MEETING}"
    return server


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
