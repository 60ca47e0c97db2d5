"""A convolution's input: its remembered past, then the ELU of what is new."""

import torch
from torch import Tensor

from duologue.kernels import vector as v
from duologue.kernels.emit import LANES
from duologue.kernels.pool import parallel, shared_pool
from duologue.kernels.target import entry, task

_TASK_FLOATS = 2**13
_A_JOB = (0, 0, 0, 0)


@task
def _copy(address: int, index: int) -> None:
    source, target, count, with_elu = v.fetch(address, _A_JOB)
    for i in range(index * _TASK_FLOATS, min(count, (index + 1) * _TASK_FLOATS), LANES):
        value = v.load_some(source + 4 * i, count - i)
        v.store_some(target + 4 * i, count - i, v.elu(value) if with_elu else value)


_COPY = _copy.address


@entry
def _join(
    pool: int, copy: int, batch: int, past: int, kept: int, x: int, new: int, elu: int,
    joined: int, following: int,
) -> None:  # fmt: skip
    for row in range(batch):
        start = joined + 4 * row * (kept + new)
        for job in (
            (past + 4 * row * kept, start, kept, 0),
            (x + 4 * row * new, start + 4 * kept, new, elu),
            (start + 4 * new, following + 4 * row * kept, kept, 0),
        ):
            parallel(pool, copy, v.address_of(job), -(-job[2] // _TASK_FLOATS))


def join(past: Tensor, x: Tensor, elu: bool) -> tuple[Tensor, Tensor]:
    """[B, kept, C] and [B, T, C] -> [B, kept + T, C], and a copy of its last `kept` steps."""
    batch, steps, channels = x.shape
    rows, kept, width = past.shape
    if (rows, width) != (batch, channels) or not (past.dtype is x.dtype is torch.float32):
        raise ValueError(f"A state of {list(past.shape)} does not fit float32 {list(x.shape)}.")
    past, x = past.contiguous(), x.contiguous()
    joined, following = x.new_empty((batch, kept + steps, channels)), torch.empty_like(past)
    _join(
        shared_pool(), _COPY, batch, past.data_ptr(), kept * channels, x.data_ptr(),
        steps * channels, int(elu), joined.data_ptr(), following.data_ptr(),
    )  # fmt: skip
    return joined, following
