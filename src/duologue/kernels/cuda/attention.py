"""Attention over a ring in the layout of `layers.attention`, which says what a query sees.

With few queries, several programs share each one's slots, and a last launch joins their parts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 1024  # enough to fill a large GPU
_LEAST_SLOTS = 128  # for each program
_BLOCK_SLOTS = 32


@triton.jit
def _rotated(
    head: tl.tensor, turns: tl.tensor, step: tl.tensor, d: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`step` counts through the batch."""
    values = tl.load(head + d, d < SIZE, 0.0)
    if turns is not None:
        pair = turns + step * SIZE + d // 2 * 2
        other = tl.load(head + (d ^ 1), d < SIZE, 0.0) * (d % 2 * 2 - 1)
        values = values * tl.load(pair, d < SIZE, 0.0) + other * tl.load(pair + 1, d < SIZE, 0.0)
    return values


@triton.jit
def _when(positions: tl.tensor, pinned: tl.tensor, step: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The step's row, its time, and how many positions that row pins."""
    row = step // steps
    kept = 0 if pinned is None else tl.load(pinned + row).to(tl.int32)
    return row, (tl.load(positions + row) + step % steps).to(tl.int32), kept


@triton.jit
def _put(ring: tl.tensor, scale: tl.tensor, vector: tl.tensor, real: tl.tensor) -> None:
    if scale is not None:
        unit = tl.maximum(tl.max(tl.abs(vector)), 1e-30) / 127
        tl.store(scale, unit)
        vector = tl.floor(vector / unit + 0.5)
    tl.store(ring, vector, real)


@triton.jit(do_not_specialize=["steps"])
def _store(
    x: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor, positions: tl.tensor,
    pinned: tl.tensor, turns: tl.tensor, steps: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SLOTS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    step, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, D)
    row, time, kept = _when(positions, pinned, step, steps)
    slot = tl.where(time < kept, time, kept + (time - kept) % (SLOTS - kept))
    ring = row * KV_HEADS + head
    at, scale = (ring * SLOTS + slot) * SIZE + d, ring * 2 * SLOTS + slot
    key = x + (step * (HEADS + 2 * KV_HEADS) + HEADS + head) * SIZE
    turned = _rotated(key, turns, step, d, SIZE)
    value = tl.load(key + KV_HEADS * SIZE + d, d < SIZE, 0.0)
    _put(keys + at, None if scales is None else scales + scale, turned, d < SIZE)
    _put(values + at, None if scales is None else scales + scale + SLOTS, value, d < SIZE)


@triton.jit
def _merged(mixed: tl.tensor, best: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Parts of a softmax, each relative to its own best score -> one part."""
    highest = tl.max(best)
    shares = tl.exp(best - highest)
    return tl.sum(mixed * shares[:, None], 0), highest, tl.sum(total * shares)


@triton.jit(do_not_specialize=["steps", "parts"])
def _attend(
    x: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor, positions: tl.tensor,
    pinned: tl.tensor, turns: tl.tensor, pinned_turns: tl.tensor, out: tl.tensor, totals: tl.tensor,
    steps: tl.tensor, parts: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, SLOTS: tl.constexpr, D: tl.constexpr, CONTEXT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    step, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    row, time, kept = _when(positions, pinned, step, steps)
    d, ring = tl.arange(0, D), row * KV_HEADS + head // (HEADS // KV_HEADS)
    query = x + (step * (HEADS + 2 * KV_HEADS) + head) * SIZE
    near = _rotated(query, turns, step, d, SIZE)[None, :]
    far = _rotated(query, pinned_turns, step, d, SIZE)[None, :]
    filled = tl.minimum(time + 1, SLOTS)
    # Each of the block's lanes keeps a softmax of its own, so the loop needs no sum across them.
    best, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, D), tl.float32)
    for first in range(part * BLOCK, filled, parts * BLOCK):
        slot = first + tl.arange(0, BLOCK)
        recent = (time - slot) % (SLOTS - kept) < CONTEXT - kept
        seen = (slot < filled) & ((slot < kept) | recent)
        at, real = (ring * SLOTS + slot[:, None]) * SIZE + d, seen[:, None] & (d < SIZE)
        key, value = tl.load(keys + at, real, 0), tl.load(values + at, real, 0)
        asking = near if pinned_turns is None else tl.where((slot < kept)[:, None], far, near)
        score = tl.sum(key.to(tl.float32) * asking, 1) * SIZE**-0.5
        if scales is not None:
            score *= tl.load(scales + ring * 2 * SLOTS + slot, seen, 0.0)
        highest = tl.where(seen, tl.maximum(best, score), best)
        fade, share = tl.exp(best - highest), tl.exp(tl.where(seen, score - highest, -1e30))
        best, total = highest, total * fade + share
        if scales is not None:
            share *= tl.load(scales + (ring * 2 + 1) * SLOTS + slot, seen, 0.0)
        mixed = mixed * fade[:, None] + value.to(tl.float32) * share[:, None]
    answer, top, weight = _merged(mixed, best, total)
    index = (step * HEADS + head) * parts + part
    if totals is None:
        answer /= weight
    else:
        tl.store(totals + 2 * index, top)
        tl.store(totals + 2 * index + 1, weight)
    tl.store(out + index * SIZE + d, answer, d < SIZE)


@triton.jit(do_not_specialize=["parts"])
def _join(
    mixed: tl.tensor, totals: tl.tensor, out: tl.tensor, parts: tl.tensor, SIZE: tl.constexpr,
    D: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    query, d, part = tl.program_id(0), tl.arange(0, D), tl.arange(0, MOST)
    index, real = query * parts + part, part < parts
    answer, _, weight = _merged(
        tl.load(mixed + index[:, None] * SIZE + d, real[:, None] & (d < SIZE), 0.0),
        tl.load(totals + 2 * index, real, -1e30),
        tl.load(totals + 2 * index + 1, real, 0.0),
    )
    tl.store(out + query * SIZE + d, answer / weight, d < SIZE)


def attention(x: Tensor, ring: Any, clock: Any, heads: int, context: int) -> Tensor:
    """Store the keys and values in `x`, then answer its `heads` queries."""
    positions, turns, _, pinned, pinned_turns = clock
    batch, steps, width = x.shape
    rows, kv_heads, slots, size = ring.keys.shape
    if not (
        rows == batch == len(positions)
        and width == (heads + 2 * kv_heads) * size
        and 0 < context <= slots - (steps - 1)
        and all(part is None or part.is_contiguous() for part in (*ring, *clock))
    ):
        raise ValueError(f"A ring of {list(ring.keys.shape)} does not fit {list(x.shape)}.")
    given = (x.contiguous(), *ring, positions, pinned, turns)
    padded, queries = triton.next_power_of_2(size), batch * steps * heads
    shape = (heads, kv_heads, size, slots, padded)
    most = triton.cdiv(slots, _LEAST_SLOTS)
    parts = min(most, triton.cdiv(_PROGRAMS, max(queries, 1)))
    out = mixed = x.new_empty((batch, steps, heads * size))
    totals = None
    if parts > 1:
        mixed, totals = x.new_empty((queries, parts, size)), x.new_empty((queries, parts, 2))
    with torch.cuda.device_of(x):
        _store[batch * steps, kv_heads](*given, steps, *shape, num_warps=1)
        _attend[batch * steps, heads, parts](
            *given, pinned_turns, mixed, totals, steps, parts, *shape, context, _BLOCK_SLOTS
        )
        if parts > 1:
            _join[(queries,)](mixed, totals, out, parts, size, padded, triton.next_power_of_2(most))
    return out
