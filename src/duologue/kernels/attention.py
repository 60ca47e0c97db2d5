"""Attention over a ring of keys and values, with rotary positions.

Both products are `float_product`: keys lie in panels of 64 slots, [slots / 64, head size, 64], and
values as [slots, head size]. Position p lives in slot p % slots.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duologue.kernels import vector as v
from duologue.kernels.emit import LANES
from duologue.kernels.packing import PANEL
from duologue.kernels.pool import parallel, shared_pool
from duologue.kernels.products import FLOAT_ROWS, float_product
from duologue.kernels.target import entry, helper, task

_TASK_QUERIES = 4 * FLOAT_ROWS
_AHEAD_BYTES = 4096


class _Job(NamedTuple):
    x: int = 0  # [B, T, width]: queries, then keys, then values; or only some of them
    width: int = 0
    steps: int = 0
    heads: int = 0  # 0: store only
    kv_heads: int = 0
    head_size: int = 0
    keys: int = 0
    values: int = 0
    slots: int = 0
    bits: int = 0
    positions: int = 0  # [B], of each row's first step
    turns: int = 0  # [B, T, head size]: cosine and sine of each pair's angle
    context: int = 0
    causal: int = 0  # otherwise every query sees positions 0 to context - 1
    out: int = 0


_A_JOB = _Job()


@helper
def _rotated(job: _Job, step: int, head: int, i: int) -> object:
    """16 values from one head of `x`; `step` counts through the batch."""
    value = v.load(job.x + 4 * (step * job.width + head * job.head_size + i))
    if job.turns and head < job.heads + job.kv_heads:
        return v.turn_pairs(value, v.load(job.turns + 4 * (step * job.head_size + i)))
    return value


@task
def _store(address: int, index: int) -> None:
    job = v.fetch(address, _A_JOB)
    row, head = divmod(index, job.kv_heads)
    size, item = job.head_size, job.bits // 8
    ring = index * job.slots * size * item
    for step in range(job.steps):
        slot = (v.load_int(job.positions + 8 * row) + step) % job.slots
        key = job.keys + ring + (slot // PANEL * size * PANEL + slot % PANEL) * item
        at = row * job.steps + step
        for i in range(0, size, LANES):
            rotated = _rotated(job, at, job.heads + head, i)
            v.scatter(key + i * PANEL * item, PANEL * item, rotated, job.bits == 16)
            value = _rotated(job, at, job.heads + job.kv_heads + head, i)
            if job.bits == 16:
                v.store_halves(job.values + ring + (slot * size + i) * item, value)
            else:
                v.store(job.values + ring + (slot * size + i) * item, value)


@helper
def _softmax(scores: int, length: int, first: int, end: int) -> float:
    """Exponentiate scores [first, end) in place, zero the others, and return one over the sum."""
    peak, sums = v.splat(-np.inf), v.splat(0)
    for i in range(0, length, LANES):
        peak = v.maximum(peak, v.keep(v.load(scores + 4 * i), first - i, end - i, -np.inf))
    peak = v.splat(v.largest(peak))
    for i in range(0, length, LANES):
        weight = v.keep(v.exp_minus(v.load(scores + 4 * i) - peak, 0), first - i, end - i, 0)
        v.store(scores + 4 * i, weight)
        sums = sums + weight
    return 1 / v.total(sums)


@helper
def _visible(job: _Job, row: int, step: int) -> tuple[int, int]:
    end = v.load_int(job.positions + 8 * row) + step + 1 if job.causal else job.context
    return max(0, end - job.context), end


@helper
def _attend_some(job: _Job, ring_index: int, first_query: int, count: int, scratch: int) -> None:
    """Up to six queries that share a key head; they are numbered by step, then by head."""
    row, kv_head = divmod(ring_index, job.kv_heads)
    sharing, size, item = job.heads // job.kv_heads, job.head_size, job.bits // 8
    ring = ring_index * job.slots * size * item
    first = _visible(job, row, first_query // sharing)[0]
    end = _visible(job, row, (first_query + count - 1) // sharing)[1]
    base = first - first % PANEL
    inputs, sums, factors = v.stack(), v.stack(), v.stack()
    scores, scores_stride = scratch + 4 * FLOAT_ROWS * size, 4 * (job.slots + PANEL + LANES)

    for q in range(count):
        step, member = divmod(first_query + q, sharing)
        v.store_int(inputs + 8 * q, scratch + 4 * q * size)
        for i in range(0, size, LANES):
            query = _rotated(job, row * job.steps + step, kv_head * sharing + member, i)
            v.store(scratch + 4 * (q * size + i), query * (1 / np.sqrt(size)))
    for position in range(base, end, PANEL):
        panel = job.keys + ring + position % job.slots * size * item
        out, ahead = (scores + 4 * (position - base), scores_stride), panel + _AHEAD_BYTES
        keys = (panel, PANEL * item, size)
        float_product((job.bits, PANEL // LANES, count), inputs, keys, out, (ahead, PANEL * item))
    for q in range(count):
        seen_first, seen_end = _visible(job, row, (first_query + q) // sharing)
        factor = _softmax(
            scores + q * scores_stride, end - base, seen_first - base, seen_end - base
        )
        v.store(factors + 64 * q, v.splat(factor))

    tiles = 4 if size % 64 == 0 else 2 if size % 32 == 0 else 1
    position = first
    while position < end:  # twice where the ring wraps
        slot = position % job.slots
        length = min(end - position, job.slots - slot)
        for q in range(count):
            v.store_int(inputs + 8 * q, scores + q * scores_stride + 4 * (position - base))
        for column in range(0, size, tiles * LANES):
            start = job.values + ring + (slot * size + column) * item
            values, fetch = (start, size * item, length), (start + _AHEAD_BYTES, size * item)
            float_product((job.bits, tiles, count), inputs, values, (sums, 4 * PANEL), fetch)
            for q in range(count):
                step, member = divmod(first_query + q, sharing)
                head = (row * job.steps + step) * job.heads + kv_head * sharing + member
                for i in range(0, tiles * LANES, LANES):
                    target = job.out + 4 * (head * size + column + i)
                    earlier = v.splat(0) if position == first else v.load(target)
                    part = v.load(sums + 4 * (q * PANEL + i))
                    v.store(target, v.fma(part, v.load(factors + 64 * q), earlier))
        position += length


@task
def _attend(address: int, index: int) -> None:
    job = v.fetch(address, _A_JOB)
    queries = job.steps * job.heads // job.kv_heads
    ring_index, block = divmod(index, -(-queries // _TASK_QUERIES))
    scratch = np.empty(FLOAT_ROWS * (job.head_size + job.slots + PANEL + 2 * LANES), np.float32)
    aligned = (np.int64(scratch.ctypes.data) + 63) & ~63
    end = min(queries, (block + 1) * _TASK_QUERIES)
    for first in range(block * _TASK_QUERIES, end, FLOAT_ROWS):
        _attend_some(job, ring_index, first, min(FLOAT_ROWS, end - first), aligned)
    v.keep_alive(scratch)


_STORE, _ATTEND = _store.address, _attend.address


@entry
def _attention(pool: int, store: int, attend: int, batch: int, *fields: int) -> bool:
    job = _Job(*fields)
    for row in range(batch):
        if v.load_int(job.positions + 8 * row) < 0:
            return False
    address, rings = v.address_of(job), batch * job.kv_heads
    if job.width > job.heads * job.head_size:
        parallel(pool, store, address, rings)
    queries = job.steps * job.heads // job.kv_heads
    parallel(pool, attend, address, rings * -(-queries // _TASK_QUERIES))
    return True


def new_ring(
    batch: int, kv_heads: int, slots: int, head_size: int, bits: int
) -> tuple[Tensor, Tensor]:
    panels = -(-slots // PANEL)
    shapes = (panels, head_size, PANEL), (panels * PANEL, head_size)
    # NumPy's zeros are not written until they are used, so a long context costs nothing up front.
    keys, values = (np.zeros((batch, kv_heads, *shape), f"float{bits}") for shape in shapes)
    return torch.from_numpy(keys), torch.from_numpy(values)


def attention(
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    turns: Tensor | None,
    heads: int,
    context: int,
    causal: bool,
) -> Tensor:
    """Store the keys and values in `x`, if it has any, then answer its `heads` queries."""
    batch, steps, width = x.shape
    rows, kv_heads, slots, size = values.shape
    if not (
        rows == batch == positions.shape[0]
        and width in (heads * size, (heads + 2 * kv_heads) * size)
        and size % LANES == 0
        and 0 < context <= slots - (steps - 1 if causal else 0)
        and keys.ndim == 5
        and x.dtype is torch.float32
        and positions.dtype is torch.int64
        and values.is_contiguous()
        and keys.is_contiguous()
    ):
        raise ValueError(f"A ring of {list(values.shape)} does not fit {list(x.shape)}.")
    x, positions = x.contiguous(), positions.contiguous()
    out = x.new_empty((batch, steps, heads * size))
    if not _attention(
        shared_pool(), _STORE, _ATTEND, batch, x.data_ptr(), width, steps, heads, kv_heads, size,
        keys.data_ptr(), values.data_ptr(), slots, 8 * values.itemsize, positions.data_ptr(),
        0 if turns is None else turns.data_ptr(), context, int(causal), out.data_ptr(),
    ):  # fmt: skip
        raise ValueError(f"Positions cannot be negative; got {positions.tolist()}.")
    return out
