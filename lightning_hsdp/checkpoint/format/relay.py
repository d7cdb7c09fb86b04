"""Bringing every rank's tensors to the group's rank 0, without a connection from each rank to it.

Rank 6 sends to rank 4, which passes that on to rank 0 after its own tensors and rank 5's. So they arrive in the order
of the ranks, and no rank connects to more than log2(ranks) others.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_hsdp.mesh.flat import as_bytes
from lightning_hsdp.mesh.host import HostGroup

# Each tensor follows a message with its length in bytes. This length says that no more will come.
_END = -1


def relay_to_first(mine: list[Tensor], destinations: Iterator[Tensor], ranks: HostGroup) -> None:
    """On rank 0, ``destinations`` yields a host tensor to fill for each tensor of each rank. Elsewhere it is not used."""
    if ranks.rank == 0:
        for tensor in mine:
            next(destinations).copy_(tensor)
        for sender, length in _announced(ranks):
            place = next(destinations)
            buffer = place.contiguous()
            if length:
                ranks.wait(ranks.receive(as_bytes(buffer), sender))
            place.copy_(buffer)
        return
    parent = ranks.rank & (ranks.rank - 1)

    def send(length: int, data: Tensor | None = None) -> None:
        ranks.wait(ranks.send(torch.tensor([length], device="cpu"), parent))
        if data is not None and length:
            ranks.wait(ranks.send(data, parent))

    for tensor in mine:
        send(tensor.nbytes, as_bytes(tensor.cpu()))
    for sender, length in _announced(ranks):
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        if length:
            ranks.wait(ranks.receive(data, sender))
        send(length, data)
    send(_END)


def _announced(ranks: HostGroup) -> Iterator[tuple[int, int]]:
    """The sender and the length of each tensor that this rank must receive next."""
    distance = 1
    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    while ranks.rank % (2 * distance) == 0 and (sender := ranks.rank + distance) < ranks.size:
        ranks.wait(ranks.receive(length, sender))
        if length.item() == _END:
            distance *= 2
        else:
            yield sender, int(length.item())
