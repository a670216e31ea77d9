"""The processes that train: one, or the DDP group that torchrun starts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class ProcessGroup:
    """Each process runs the network on its shard of a batch, and the loss on all of it."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process writes files."""
        return self.rank == 0

    @property
    def shard(self) -> slice:
        return slice(self.rank, None, self.size)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Holds the other processes back until the main one has finished the block."""
        if not self.is_main:
            distributed.barrier()
        yield
        if self.is_main and self.size > 1:
            distributed.barrier()

    def wrap(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def all_gather(self, own: Tensor, rows: int) -> Tensor:
        """Joins all shards. The gradient flows into this process's own."""
        if self.size == 1:
            return own
        whole = own.new_zeros(rows, own.shape[1])
        whole[self.shard] = own.detach()
        distributed.all_reduce(whole)
        # DDP averages the processes' gradients, where the shards of one loss need their sum.
        whole[self.shard] = own.detach() + self.size * (own - own.detach())
        return whole

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, src=0)
