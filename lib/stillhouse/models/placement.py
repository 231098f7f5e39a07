"""Where a trainable model's weights lie. The engine's ways of spreading a model over ranks extend this."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stillhouse.models.family import Family, Network

if TYPE_CHECKING:
    from stillhouse.models.model import Model


class Placement:
    """All of them on one device."""

    in_lockstep = False
    """Whether every pass must call the same modules the same number of times on every rank."""

    allows_graphs = True
    rank = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __str__(self) -> str:
        return self.device.type

    def place(self, network: Network, family: Family, dtype: torch.dtype) -> None:
        """From the host, where the weights are still mapped from their files."""
        settle(network.parameters(), dtype, self.device)
        network.to(self.device)

    def run_pass(self, work: Callable[[], Tensor]) -> Tensor:
        return work()

    def even_out(self, model: "Model") -> None:
        """After the last of a run of passes, of which ranks may have different numbers."""

    def apart[T](self, work: Callable[[], T], gathered: bool = True) -> T:
        """Passes after which all ranks meet. `gathered` gives the whole model, for any number without gradients."""
        return work()

    def gather[T](self, value: T) -> list[T]:
        """Every rank's, in order."""
        return [value]

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Every rank's, end to end. All ranks must backpropagate through it, once; each gets the sum for its own."""
        return rows

    def bring_to_leader(self, network: Network) -> None:
        """Make the network whole on rank 0, for the export. It may be of no use on the others afterwards."""


def settle(weights: Iterable[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    """Trainable weights are held in float32, and the others in the precision of the arithmetic."""
    for weight in weights:
        weight.data = weight.data.to(device, torch.float32 if weight.requires_grad else dtype)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
