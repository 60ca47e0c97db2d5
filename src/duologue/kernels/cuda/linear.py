"""A whole `Linear` in one or two launches.

Weights lie row by row, with each gate next to its value. At 4 bits a byte holds one level from
each half of its row. One input row is multiplied in float32, and more go through tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from duologue.kernels import packing
from duologue.kernels.fused import FusedSteps

_GROUP = tl.constexpr(packing.GROUP)


@triton.jit
def _start(
    row: tl.tensor, steps: tl.tensor, batch_stride: tl.tensor, step_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return (row // steps).to(tl.int64) * batch_stride + (row % steps).to(tl.int64) * step_stride


@triton.jit(do_not_specialize=["steps"])
def _prepare(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, rotation: tl.tensor, out: tl.tensor,
    peaks: tl.tensor, steps: tl.tensor, batch_stride: tl.tensor, step_stride: tl.tensor,
    eps: tl.tensor, INPUTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row: its norm, a division by its peak so that float16 cannot overflow, its rotation."""
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    real = k < INPUTS
    values = tl.load(x + _start(row, steps, batch_stride, step_stride) + k, real, 0.0)
    if shift is not None:
        values = tl.where(real, values - tl.sum(values) / INPUTS, 0.0)
    if gain is not None:
        values *= tl.load(gain + k, real, 0.0) * tl.rsqrt(tl.sum(values * values) / INPUTS + eps)
    if shift is not None:
        values += tl.load(shift + k, real, 0.0)
    peak = tl.maximum(tl.max(tl.abs(values)), 1e-30)
    tl.store(peaks + row, peak)
    values = (values / peak).to(out.dtype.element_ty)
    if rotation is not None:
        g = tl.arange(0, _GROUP)
        turn = tl.load(rotation + g[:, None] * _GROUP + g).to(tl.float16)
        values = tl.reshape(tl.dot(tl.reshape(values, (BLOCK // _GROUP, _GROUP)), turn), (BLOCK,))
    tl.store(out + row.to(tl.int64) * WIDTH + k, values, k < WIDTH)


@triton.jit
def _dequantized(
    levels: tl.tensor, step: tl.tensor, lowest: tl.tensor, rows: tl.tensor, first: tl.tensor,
    end: tl.tensor, WIDTH: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Levels [N, K] of these rows, from input `first` on -> weights, which are 0 from `end` on"""
    groups = first // _GROUP + tl.arange(0, K // _GROUP)[None, :, None]
    at, real = rows[:, None, None] * (WIDTH // _GROUP) + groups, groups < end // _GROUP
    grouped = tl.reshape(levels, (N, K // _GROUP, _GROUP))
    # 1024 + level is a float16 whose low bits are the level, which spares a slow conversion.
    floats = (grouped.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - 1024
    weights = floats * tl.load(step + at, real, 0.0) + tl.load(lowest + at, real, 0.0)
    return tl.reshape(weights, (N, K))


@triton.jit(do_not_specialize=["count", "steps"])
def _multiply(
    x: tl.tensor, peaks: tl.tensor, gain: tl.tensor, weight: tl.tensor, step: tl.tensor,
    lowest: tl.tensor, bias: tl.tensor, scale: tl.tensor, residual: tl.tensor, out: tl.tensor,
    count: tl.tensor, steps: tl.tensor, batch_stride: tl.tensor, step_stride: tl.tensor,
    eps: tl.tensor, SPAN: tl.constexpr, HALVES: tl.constexpr, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """M input rows by N weight rows, K at a time. With `gain`, the one row gets its RMS norm."""
    m = tl.program_id(0) * M + tl.arange(0, M)
    rows = tl.minimum(tl.program_id(1) * N + tl.arange(0, N), ROWS - 1)
    inputs = x + _start(m, steps, batch_stride, step_stride)[None, :]
    sums = tl.zeros((N, K if M == 1 else M), tl.float32)
    squares = tl.zeros((1, K), tl.float32)
    for first in range(0, SPAN, K):
        k = first + tl.arange(0, K)
        real = k < SPAN
        stored = tl.load(weight + rows[:, None].to(tl.int64) * SPAN + k, real[None, :], 0)
        for half in tl.static_range(HALVES):
            w = stored if HALVES == 1 else (stored >> 4 * half) & 15
            if step is not None:
                begin, end = half * SPAN + first, (half + 1) * SPAN
                w = _dequantized(w, step, lowest, rows, begin, end, HALVES * SPAN, N, K)
            if M == 1:
                row = tl.load(x + half * SPAN + k[None, :], real[None, :], 0.0).to(tl.float32)
                if gain is not None:
                    squares += row * row
                    row *= tl.load(gain + k[None, :], real[None, :], 0.0)
                sums += w.to(tl.float32) * row
            else:
                present = real[:, None] & (m < count)[None, :]
                tile = tl.load(inputs + half * SPAN + k[:, None], present, 0.0)
                sums = tl.dot(w, tile, sums, input_precision="tf32x3")
    y = tl.sum(sums, 1)[None, :] if M == 1 else tl.trans(sums)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / SPAN + eps)
    if peaks is not None:
        y *= tl.load(peaks + m, m < count)[:, None]
    if bias is not None:
        y += tl.load(bias + rows)[None, :]
    SHARE: tl.constexpr = 2 if ACTIVATION == "gated_silu" else 1  # weight rows for each output
    if ACTIVATION == "gated_silu":
        gate, value = tl.split(tl.reshape(y, (M, N // 2, 2)))
        y = gate * tl.sigmoid(gate) * value
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.5**0.5)
    elif ACTIVATION == "elu":
        y = tl.where(y > 0, y, tl.exp(tl.minimum(y, 0.0)) - 1)
    n = tl.program_id(1) * (N // SHARE) + tl.arange(0, N // SHARE)[None, :]
    if scale is not None:
        y *= tl.load(scale + n, n < ROWS // SHARE)
    at = m[:, None].to(tl.int64) * (ROWS // SHARE) + n
    wanted = (m < count)[:, None] & (n < ROWS // SHARE)
    if residual is not None:
        y += tl.load(residual + at, wanted)
    tl.store(out + at, y, wanted)


class _Tile(NamedTuple):
    M: int
    N: int
    K: int
    num_warps: int
    num_stages: int


def _tile(count: int, span: int, bits: int) -> _Tile:
    """Few shapes, since each is compiled when first used."""
    longest = max(packing.GROUP, triton.next_power_of_2(span))
    if count == 1:
        return _Tile(1, 4, min(1024, longest), 4, 1)
    if bits == 32:
        return _Tile(16 if count <= 16 else 64, 16, 64, 4, 3)
    if count <= 16:
        return _Tile(16, 16, min(128, longest), 2, 4)
    return _Tile(64, 32, 64, 4, 4)


class MatrixKernel:
    """A matrix on the GPU, and the float32 vectors that are applied around its product."""

    def __init__(self, packed: Tensor, fused: FusedSteps) -> None:
        """`packed` is in the format of `packing`, on the GPU, and is not kept."""
        inputs, outputs, bits, activation, bias, scale, norm_gain, norm_shift, norm_eps = fused
        self._inputs, self._outputs, self._bits, self._eps = inputs, outputs, bits, norm_eps
        self._activation, self._halves = activation, 2 if bits == 4 else 1
        self._step = self._lowest = self._rotation = None

        def in_order(rows: Tensor) -> Tensor:
            if activation != "gated_silu":
                return rows[:outputs]
            pairs = rows.unflatten(0, (-1, 2, packing.PANEL // 2)).transpose(1, 2)
            return pairs.flatten(0, 2)[: 2 * outputs]

        if bits >= 16:
            weights = in_order(packing.unpack(packed, len(packed) * packing.PANEL, inputs, bits))
            weights = weights.half() if bits == 16 else weights
        else:
            even = (0, 0, 0, triton.cdiv(inputs, packing.GROUP) % 2)  # groups, for the two halves
            levels, self._step, self._lowest = (
                F.pad(in_order(part), even).flatten(1).contiguous()
                for part in packing.levels_of(packed, bits)
            )
            low, high = levels.chunk(2, 1)
            weights = low | high << 4 if bits == 4 else levels
            self._rotation = packing.rotation(packed.device)
        self.weight = weights.contiguous()
        self._bias, self._scale, self._gain, self._shift = (
            None if vector is None else vector.detach().to(weights.device, torch.float32)
            for vector in (bias, scale, norm_gain, norm_shift)
        )

    def _prepared(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (batch, steps, inputs), width = x.shape, self._halves * self.weight.shape[1]
        dtype = torch.float32 if self._bits == 32 else torch.float16
        out, peaks = x.new_empty((batch, steps, width), dtype=dtype), x.new_empty(batch * steps)
        block = max(triton.next_power_of_2(width), 16 * packing.GROUP if self._bits < 16 else 1)
        _prepare[(batch * steps,)](
            x, self._gain, self._shift, self._rotation, out, peaks, steps, *x.stride()[:2],
            self._eps, inputs, width, block, num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
        return out, peaks

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """[B, T, inputs] -> [B, T, outputs]. Rows may overlap, as a convolution's windows do."""
        batch, steps, inputs = x.shape
        if (inputs, x.dtype, x.device) != (self._inputs, torch.float32, self.weight.device):
            raise ValueError(f"Expected {self._inputs} float32 inputs; got {inputs} of {x.type()}.")
        out = x.new_empty((batch, steps, self._outputs))
        if residual is not None:
            if (residual.shape, residual.dtype, residual.device) != (out.shape, x.dtype, x.device):
                raise ValueError(f"The residual must be float32 {list(out.shape)}, on {x.device}.")
            residual = residual.contiguous()
        if not (count := batch * steps):
            return out
        x, peaks, gain = x if x.stride(2) == 1 else x.contiguous(), None, self._gain
        rows, span = self.weight.shape
        tile = _tile(count, span, self._bits)
        as_it_is = self._bits == 32 and gain is None
        with torch.cuda.device_of(x):
            if not (as_it_is or (count == 1 and self._bits >= 16 and self._shift is None)):
                (x, peaks), gain = self._prepared(x), None
            _multiply[triton.cdiv(count, tile.M), triton.cdiv(rows, tile.N)](
                x, peaks, gain, self.weight, self._step, self._lowest,
                self._bias, self._scale, residual, out, count, steps, *x.stride()[:2], self._eps,
                span, self._halves, rows, self._activation, **tile._asdict(),
            )  # fmt: skip
        return out
