"""The processes that train: one, or the team that torchrun starts."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn

from dropnet.errors import DropnetError

_PATIENCE = timedelta(hours=24)  # The others wait while the leader decodes every image.


@dataclass(frozen=True)
class Team:
    """Each process runs the network on its share of a batch, and the loss on all of it."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes files."""
        return self.rank == 0

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.size)

    def wait_for_all(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def synchronised(self, module: nn.Module) -> nn.Module:
        """Its gradients are averaged over the team."""
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def whole_batch(self, own: Tensor, rows: int) -> Tensor:
        """Everyone's outputs. The gradient flows into this process's own."""
        if self.size == 1:
            return own
        whole = own.new_zeros(rows, own.shape[1])
        whole[self.share] = own.detach()
        distributed.all_reduce(whole)
        whole[self.share] = own
        return whole

    def follow_leader(self, *tensors: Tensor) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, src=0)


@contextmanager
def joined_team() -> Iterator[Team]:
    place = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", place) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        if place >= torch.cuda.device_count():
            raise DropnetError("There are more processes than GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(device)
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Team(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield Team(device, distributed.get_rank(), distributed.get_world_size())
    distributed.destroy_process_group()


def keep_freed_memory() -> None:
    """glibc returns each large activation to the kernel, and faults it in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
