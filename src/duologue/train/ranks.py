"""The processes that `torchrun` starts, and sharing a model between them. One alone is rank 0."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def rank() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def own_device(name: str) -> torch.device:
    device = torch.device(name)
    if count() == 1 or device.type == "cpu":
        return device
    return torch.device(device.type, int(os.environ["LOCAL_RANK"]))


@contextmanager
def joined(name: str) -> Iterator[torch.device]:
    """Join the other processes, if there are any, and yield this one's device."""
    device = own_device(name)
    if count() == 1:
        yield device
        return
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def gathered[Value](values: list[Value]) -> list[Value]:
    """Every process's values, in the order of their ranks. It waits for all of them."""
    if count() == 1:
        return values
    everyone: list[list[Value]] = [[] for _ in range(count())]
    distributed.all_gather_object(everyone, values)
    return [value for theirs in everyone for value in theirs]


def wait() -> None:
    gathered([])


def total_(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if count() > 1:
        distributed.all_reduce(tensor)
    return tensor


def shard_(root: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> None:
    """FSDP2: a block's weights are whole only while it runs, the others' while `root` does."""
    mesh = init_device_mesh(device.type, (count(),))
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fill_(target: Tensor, values: Tensor) -> None:
    """Copy a whole tensor, or this process's share of it."""
    if isinstance(target, DTensor):
        values = distribute_tensor(
            values, target.device_mesh, target.placements, src_data_rank=None
        )
    target.detach().copy_(values)
