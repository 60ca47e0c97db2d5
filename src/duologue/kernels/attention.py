"""Attention over a ring of keys and values, with rotary positions.

Both products are `float_product`: keys lie in panels of 64 slots, [slots / 64, head size, 64], and
values as [slots, head size]. `layers.attention` says which slot a position takes.
"""

from typing import Any, NamedTuple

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
_PIECE_SLOTS = 64
_SPARE_SCORES = 5 * PANEL + LANES  # each stretch is rounded out to whole panels


class _Job(NamedTuple):
    x: int = 0  # [B, T, width]: queries, then keys, then values; or only some of them
    width: int = 0
    steps: int = 0
    heads: int = 0  # 0: store only
    kv_heads: int = 0
    head_size: int = 0
    keys: int = 0
    values: int = 0
    scales: int = 0  # [B, kv heads, 2, slots], at 8 bits
    slots: int = 0
    bits: int = 0
    positions: int = 0  # [B], of each row's first step
    turns: int = 0  # [B, T, head size]: cosine and sine of each pair's angle
    pinned: int = 0  # [B]
    pinned_turns: int = 0
    context: int = 0
    causal: int = 0  # otherwise every query sees positions 0 to context - 1
    out: int = 0


_A_JOB = _Job()


@helper
def _rotated(job: _Job, step: int, head: int, i: int, turns: int) -> Any:
    """16 values from one head of `x`; `step` counts through the batch."""
    value = v.load(job.x + 4 * (step * job.width + head * job.head_size + i))
    return v.turn_pairs(value, v.load(turns + 4 * (step * job.head_size + i))) if turns else value


@helper
def _pinned(job: _Job, row: int) -> int:
    return v.load_int(job.pinned + 8 * row) if job.pinned else 0


@helper
def _slot(job: _Job, pinned: int, position: int) -> int:
    return position if position < pinned else pinned + (position - pinned) % (job.slots - pinned)


@task
def _store(address: int, index: int) -> None:
    job = v.fetch(address, _A_JOB)
    row, head = divmod(index, job.kv_heads)
    size, item = job.head_size, job.bits // 8
    ring = index * job.slots * size * item
    for step in range(job.steps):
        slot = _slot(job, _pinned(job, row), v.load_int(job.positions + 8 * row) + step)
        key = job.keys + ring + (slot // PANEL * size * PANEL + slot % PANEL) * item
        value, at = job.values + ring + slot * size * item, row * job.steps + step
        for part, target, stride, turns in ((0, key, PANEL * item, job.turns), (1, value, item, 0)):
            source, scale = job.heads + part * job.kv_heads + head, 1.0
            if job.bits == 8:
                peak = v.splat(1e-30)
                for i in range(0, size, LANES):
                    peak = v.maximum(peak, v.absolute(_rotated(job, at, source, i, turns)))
                scale = v.largest(peak) / 127
                v.store_float(job.scales + 4 * ((2 * index + part) * job.slots + slot), scale)
            for i in range(0, size, LANES):
                scaled = _rotated(job, at, source, i, turns) * (1 / scale)
                v.scatter(target + i * stride, stride, scaled, job.bits)


@helper
def _visible(job: _Job, row: int, step: int) -> tuple[int, int]:
    """The positions in a query's window; it also sees pinned ones, below the window's end."""
    end = v.load_int(job.positions + 8 * row) + step + 1 if job.causal else job.context
    pinned = _pinned(job, row)
    return max(pinned, end - job.context + pinned), end


@helper
def _stretches(job: _Job, row: int, first: int, end: int) -> Any:
    """Positions that lie in adjacent slots: the pinned ones, and the window, which may wrap.

    Each is (first position, its slot, length, where its panels' scores begin).
    """
    pinned = _pinned(job, row)
    slot, length = _slot(job, pinned, first), max(0, end - first)
    unwrapped = min(length, job.slots - slot)
    second = pinned + PANEL - pinned % PANEL
    third = second + (unwrapped // PANEL + 2) * PANEL
    return (
        (0, 0, min(pinned, end), 0),
        (first, slot, unwrapped, second),
        (first + unwrapped, pinned, length - unwrapped, third),
    )


@helper
def _softmax(scores: int, stretches: Any, first: int, end: int, scales: int, slots: int) -> float:
    """Turn one query's scores into weights for the stored values; returns one over their sum."""
    peak, sums = v.splat(-np.inf), v.splat(0)
    for exponentiate in (False, True):
        for index, (position, slot, length, offset) in enumerate(stretches):
            lead = slot % PANEL
            seen = lead + (max(0, first - position) if index else 0)
            unseen = lead + min(length, end - position)
            for i in range(0, lead + length if length else 0, LANES):
                at, scale = scores + 4 * (offset + i), scales + 4 * (slot - lead + i)
                score = v.load(at) * v.load(scale) if scales else v.load(at)
                if exponentiate:
                    weight = v.keep(v.exp_minus(score - peak, 0), seen - i, unseen - i, 0)
                    sums = sums + weight
                    v.store(at, weight * v.load(scale + 4 * slots) if scales else weight)
                else:
                    peak = v.maximum(peak, v.keep(score, seen - i, unseen - i, -np.inf))
        peak = v.splat(v.largest(peak))
    return 1 / v.total(sums)


@helper
def _attend_some(job: _Job, ring_index: int, first_query: int, count: int, scratch: int) -> None:
    """Up to six queries that share a key head; they are numbered by step, then by head."""
    row, kv_head = divmod(ring_index, job.kv_heads)
    sharing, size, item = job.heads // job.kv_heads, job.head_size, job.bits // 8
    ring = ring_index * job.slots * size * item
    first = _visible(job, row, first_query // sharing)[0]
    stretches = _stretches(
        job, row, first, _visible(job, row, (first_query + count - 1) // sharing)[1]
    )
    inputs, outputs, sums, factors = v.stack(), v.stack(), v.stack(), v.stack()
    scores, scores_stride = scratch + 4 * FLOAT_ROWS * size, 4 * (job.slots + _SPARE_SCORES)

    for index, (_, slot, length, offset) in enumerate(stretches):
        for q in range(count if length else 0):
            step, member = divmod(first_query + q, sharing)
            at, head = row * job.steps + step, kv_head * sharing + member
            v.store_int(inputs + 8 * q, scratch + 4 * q * size)
            v.store_int(outputs + 8 * q, job.out + 4 * (at * job.heads + head) * size)
            for i in range(0, size, LANES):
                query = _rotated(job, at, head, i, job.turns if index else job.pinned_turns)
                v.store(scratch + 4 * (q * size + i), query * (1 / np.sqrt(size)))
                v.store(v.load_int(outputs + 8 * q) + 4 * i, v.splat(0))
        for i in range(0, slot % PANEL + length if length else 0, PANEL):
            panel = job.keys + ring + (slot - slot % PANEL + i) * size * item
            keys, fetch = (panel, PANEL * item, size), (panel + _AHEAD_BYTES, PANEL * item)
            out = scores + 4 * (offset + i), scores_stride
            float_product((job.bits, PANEL // LANES, count), inputs, keys, out, fetch)

    scales = job.scales + 8 * ring_index * job.slots if job.scales else 0
    for q in range(count):
        first, end = _visible(job, row, (first_query + q) // sharing)
        factor = _softmax(scores + q * scores_stride, stretches, first, end, scales, job.slots)
        v.store(factors + 64 * q, v.splat(factor))

    tiles = 4 if size % 64 == 0 else 2 if size % 32 == 0 else 1
    for _, slot, length, offset in stretches:
        # Wide heads take several passes, so go in pieces that stay in the cache between them.
        for done in range(0, length, _PIECE_SLOTS):
            for q in range(count):
                v.store_int(
                    inputs + 8 * q, scores + q * scores_stride + 4 * (offset + slot % PANEL + done)
                )
            piece = job.values + ring + (slot + done) * size * item
            for column in range(0, size, tiles * LANES):
                values = piece + column * item, size * item, min(_PIECE_SLOTS, length - done)
                fetch = piece + (size + column) * _PIECE_SLOTS * item, tiles * LANES * item
                float_product((job.bits, tiles, count), inputs, values, (sums, 4 * PANEL), fetch)
                for q in range(count):
                    for i in range(0, tiles * LANES, LANES):
                        target = v.load_int(outputs + 8 * q) + 4 * (column + i)
                        part = v.load(sums + 4 * (q * PANEL + i))
                        v.store(target, v.fma(part, v.load(factors + 64 * q), v.load(target)))


@task
def _attend(address: int, index: int) -> None:
    job = v.fetch(address, _A_JOB)
    queries = job.steps * job.heads // job.kv_heads
    ring_index, block = divmod(index, -(-queries // _TASK_QUERIES))
    scratch = np.empty(FLOAT_ROWS * (job.head_size + job.slots + _SPARE_SCORES + LANES), np.float32)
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
        if v.load_int(job.positions + 8 * row) < 0 or not 0 <= _pinned(job, row) < job.context:
            return False
    address, rings = v.address_of(job), batch * job.kv_heads
    if job.width > job.heads * job.head_size:
        parallel(pool, store, address, rings)
    queries = job.steps * job.heads // job.kv_heads
    parallel(pool, attend, address, rings * -(-queries // _TASK_QUERIES))
    return True


Ring = tuple[Tensor, Tensor, Tensor | None]


def new_ring(batch: int, kv_heads: int, slots: int, head_size: int, bits: int) -> Ring:
    panels, dtype = -(-slots // PANEL), "int8" if bits == 8 else f"float{bits}"
    shapes = (panels, head_size, PANEL), (panels * PANEL, head_size)
    # NumPy's zeros are not written until they are used, so a long context costs nothing up front.
    keys, values = (torch.from_numpy(np.zeros((batch, kv_heads, *s), dtype)) for s in shapes)
    return keys, values, torch.zeros(batch, kv_heads, 2, panels * PANEL) if bits == 8 else None


def attention(x: Tensor, ring: Ring, clock: Any, heads: int, context: int, causal: bool) -> Tensor:
    """Store the keys and values in `x`, if it has any, then answer its `heads` queries."""
    keys, values, scales = ring
    positions, turns, _, pinned, pinned_turns = clock
    batch, steps, width = x.shape
    rows, kv_heads, slots, size = values.shape
    if not (
        rows == batch == positions.shape[0]
        and (pinned is None or (pinned.shape, pinned.dtype) == (positions.shape, torch.int64))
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
        keys.data_ptr(), values.data_ptr(), _address(scales), slots, 8 * values.itemsize,
        positions.data_ptr(), _address(turns), _address(pinned), _address(pinned_turns),
        context, int(causal), out.data_ptr(),
    ):  # fmt: skip
        raise ValueError(f"Positions {positions} or pinned counts {pinned} are out of range.")
    return out


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
