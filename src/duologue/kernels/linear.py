"""Norm, matrix product, bias, activation, scale and residual in one call."""

import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.types import int64, void
from torch import Tensor

from duologue.kernels import packing
from duologue.kernels import vector as v
from duologue.kernels.emit import FLOATS, LANES, Emitter, instruction
from duologue.kernels.fused import FusedSteps
from duologue.kernels.packing import GROUP, PANEL
from duologue.kernels.pool import parallel, shared_pool, thread_count
from duologue.kernels.products import (
    FLOAT_ROWS,
    INPUT_GROUP_BYTES,
    INT_ROWS,
    float_product,
    int_product,
)
from duologue.kernels.target import entry, helper, task

ACTIVATIONS = (None, "gelu", "elu", "gated_silu")
_GELU, _ELU, _GATED = 1, 2, 3
_BLOCK_ROWS = 96  # input rows that stay in cache while panels pass by
_SMALLEST_TASK = 2**16  # multiplications; less is not worth handing to another core
_AHEAD_BYTES = 4096


class _Matrix(NamedTuple):
    """Optional vectors have the address 0 when absent."""

    weights: int = 0
    bits: int = 0
    inputs: int = 0
    outputs: int = 0  # after gating
    panels: int = 0
    panel_width: int = 0
    panel_bytes: int = 0
    activation: int = 0
    bias: int = 0
    scale: int = 0
    norm_gain: int = 0
    norm_shift: int = 0  # LayerNorm has one, RMSNorm none
    norm_eps: float = 0.0


class _Job(NamedTuple):
    matrix: int = 0
    x: int = 0
    rows: int = 0
    steps: int = 0  # rows in one batch entry
    batch_stride: int = 0
    step_stride: int = 0
    out: int = 0
    residual: int = 0
    prepared: int = 0  # rows after norm and quantization, if there is either
    prepared_stride: int = 0
    task_rows: int = 0
    task_panels: int = 0


_A_MATRIX, _A_JOB = _Matrix(), _Job()


@helper
def _input_row(job: _Job, row: int) -> int:
    if job.steps == job.rows:
        return job.x + row * job.step_stride
    return job.x + row // job.steps * job.batch_stride + row % job.steps * job.step_stride


@helper
def _norm_terms(m: _Matrix, x: int) -> tuple[float, float]:
    mean, sums = 0.0, v.splat(0)
    if m.norm_shift:
        for i in range(0, m.inputs, LANES):
            sums = sums + v.load_some(x + 4 * i, m.inputs - i)
        mean, sums = v.total(sums) / m.inputs, v.splat(0)
    for i in range(0, m.inputs, LANES):
        centred = v.keep(v.load_some(x + 4 * i, m.inputs - i) - mean, 0, m.inputs - i, 0)
        sums = v.fma(centred, centred, sums)
    return mean, 1 / np.sqrt(v.total(sums) / m.inputs + m.norm_eps)


@instruction(void(int64))
def _rotate_group(e: Emitter, address: Any) -> None:
    """`packing.rotation`, in place, as butterflies: within each vector, then between them."""
    vectors = []
    for first in range(0, GROUP, LANES):
        signs = [sign / GROUP**0.5 for sign in packing.SIGNS[first : first + LANES]]
        x = e.fmul(e.read(FLOATS, address, 4 * first), FLOATS(signs))
        for bit in (1, 2, 4, 8):
            flips = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            x = e.fma(x, flips, e.pick(x, [lane ^ bit for lane in range(LANES)]))
        vectors.append(x)
    for bit in (1, 2):
        vectors = [
            (e.fsub if i & bit else e.fadd)(vectors[i ^ bit], x) for i, x in enumerate(vectors)
        ]
    for i, x in enumerate(vectors):
        e.write(x, address, 4 * LANES * i)


@helper
def _quantize_group(source: int, target: int) -> None:
    _rotate_group(source)
    peak = v.splat(1e-30)
    for i in range(0, GROUP, LANES):
        peak = v.maximum(peak, v.absolute(v.load(source + 4 * i)))
    scale, sums = v.largest(peak) / 127, v.splat(0)
    for i in range(0, GROUP, LANES):
        sums = sums + v.store_bytes(target + i, v.load(source + 4 * i) * (1 / scale))
    v.store_float(target + GROUP, scale)
    v.store_float(target + GROUP + 4, v.total(sums) * scale)


@task
def _prepare(address: int, index: int) -> None:
    job = v.fetch(address, _A_JOB)
    m = v.fetch(job.matrix, _A_MATRIX)
    scratch = v.stack()
    for row in range(index * job.task_rows, min(job.rows, (index + 1) * job.task_rows)):
        x, target = _input_row(job, row), job.prepared + row * job.prepared_stride
        mean, factor = _norm_terms(m, x) if m.norm_gain else (0.0, 1.0)
        for first in range(0, m.inputs, GROUP):
            floats = scratch if m.bits < 16 else target + 4 * first
            for i in range(first, first + GROUP, LANES):
                left = m.inputs - i
                value = v.load_some(x + 4 * i, left)
                if m.norm_gain:
                    value = (value - mean) * factor * v.load_some(m.norm_gain + 4 * i, left)
                if m.norm_shift:
                    value = value + v.load_some(m.norm_shift + 4 * i, left)
                v.store(floats + 4 * (i - first), value)
            if m.bits < 16:
                _quantize_group(scratch, target + first // GROUP * INPUT_GROUP_BYTES)


@helper
def _finish(m: _Matrix, job: _Job, panel: int, first_row: int, rows: int, sums: int) -> None:
    width = PANEL // 2 if m.activation == _GATED else m.panel_width
    for i in range(0, min(width, m.outputs - panel * width), LANES):
        column = panel * width + i
        left = m.outputs - column
        bias = v.load_some(m.bias + 4 * column, left) if m.bias else v.splat(0)
        scale = v.load_some(m.scale + 4 * column, left) if m.scale else v.splat(1)
        for row in range(rows):
            source = sums + 4 * (row * PANEL + i)
            y = v.load(source) + bias
            if m.activation == _GELU:
                y = v.gelu(y)
            elif m.activation == _ELU:
                y = v.elu(y)
            elif m.activation == _GATED:
                y = v.silu(y) * v.load(source + 4 * width)
            offset = 4 * ((first_row + row) * m.outputs + column)
            residual = v.load_some(job.residual + offset, left) if job.residual else v.splat(0)
            v.store_some(job.out + offset, left, v.fma(y, scale, residual))


@task
def _multiply(address: int, index: int) -> None:
    job = v.fetch(address, _A_JOB)
    m = v.fetch(job.matrix, _A_MATRIX)
    inputs, sums = v.stack(), v.stack()
    block, run = divmod(index, -(-m.panels // job.task_panels))
    first_row = block * job.task_rows
    end_row = min(job.rows, first_row + job.task_rows)
    passes = -(-(end_row - first_row) // (INT_ROWS if m.bits < 16 else FLOAT_ROWS))
    pass_rows = -(-(end_row - first_row) // passes)
    depth = -(-m.inputs // GROUP) if m.bits < 16 else m.inputs
    stride = m.panel_bytes // depth
    ahead_step = stride // passes
    for panel in range(run * job.task_panels, min(m.panels, (run + 1) * job.task_panels)):
        weights = m.weights + panel * m.panel_bytes
        # One pass streams from memory. Several share out fetching the next panel between them.
        ahead = weights + (_AHEAD_BYTES if passes == 1 else m.panel_bytes)
        for row in range(first_row, end_row, pass_rows):
            rows = min(pass_rows, end_row - row)
            for i in range(rows):
                prepared = job.prepared + (row + i) * job.prepared_stride
                v.store_int(inputs + 8 * i, prepared if job.prepared else _input_row(job, row + i))
            out, fetch = (sums, 4 * PANEL), (ahead, ahead_step)
            if m.bits < 16:
                int_product((m.bits, rows), inputs, (weights, depth), out, fetch)
            else:
                shape = (m.bits, m.panel_width // LANES, rows)
                float_product(shape, inputs, (weights, stride, depth), out, fetch)
            _finish(m, job, panel, row, rows, sums)
            ahead += ahead_step * depth


_PREPARE, _MULTIPLY = _prepare.address, _multiply.address


@entry
def _linear(
    pool: int, prepare: int, multiply: int, matrix: int,
    x: int, batch: int, steps: int, batch_stride: int, step_stride: int, out: int, residual: int,
) -> int:  # fmt: skip
    m = v.fetch(matrix, _A_MATRIX)
    rows = batch * steps
    common = (matrix, x, rows, steps, 4 * batch_stride, 4 * step_stride, out, residual)
    groups = -(-m.inputs // GROUP)
    stride = groups * INPUT_GROUP_BYTES if m.bits < 16 else 4 * GROUP * groups + 64
    needed = m.bits < 16 or m.norm_gain != 0
    scratch = np.empty(rows * stride + 64 if needed else 0, np.uint8)
    prepared: Any = (np.int64(scratch.ctypes.data) + 63) & ~63 if needed else 0
    if needed:
        task_rows = -(-(2**13) // m.inputs)
        job = _Job(*common, prepared, stride, task_rows, 0)
        parallel(pool, prepare, v.address_of(job), -(-rows // task_rows))

    # A few tasks for each thread: enough to even out, few enough to keep long streams of weights.
    work = rows * m.inputs * m.panels * m.panel_width
    tasks = max(1, min(4 * thread_count(pool), work // _SMALLEST_TASK))
    blocks = max(-(-rows // _BLOCK_ROWS), min(tasks // m.panels, rows // (2 * FLOAT_ROWS)))
    task_rows = -(-rows // blocks)
    blocks = -(-rows // task_rows)
    task_panels = -(-m.panels // -(-tasks // blocks))
    job = _Job(*common, prepared, stride, task_rows, task_panels)
    parallel(pool, multiply, v.address_of(job), blocks * -(-m.panels // task_panels))
    return v.keep_alive(scratch)


class MatrixKernel:
    """A packed matrix, and the float32 vectors that are applied around its product."""

    def __init__(self, packed: Tensor, fused: FusedSteps) -> None:
        inputs, outputs, bits, activation, bias, scale, norm_gain, norm_shift, norm_eps = fused
        rows = len(packing.gated_order(2 * outputs)) if activation == "gated_silu" else outputs
        width, size = packing.panel_width(rows, bits), packing.panel_bytes(rows, inputs, bits)
        if packed.shape != (-(-rows // width), size) or not packed.is_contiguous():
            raise ValueError(f"These are not {bits}-bit weights for {inputs} -> {outputs}.")
        vectors = [
            None if vector is None else vector.detach().float().expand(length).contiguous()
            for vector, length in zip(
                (bias, scale, norm_gain, norm_shift),
                (outputs, outputs, inputs, inputs),
                strict=True,
            )
        ]
        matrix = (  # a `_Matrix`
            packed.data_ptr(), bits, inputs, outputs, len(packed), width, size,
            ACTIVATIONS.index(activation),
            *(0 if vector is None else vector.data_ptr() for vector in vectors),
            norm_eps,
        )  # fmt: skip
        record = np.frombuffer(struct.pack("12qd", *matrix), np.uint8)
        self._owned: Any = (packed, vectors, record)
        self._fixed = (shared_pool(), _PREPARE, _MULTIPLY, record.ctypes.data)
        self._inputs, self._outputs = inputs, outputs

    def __reduce__(self) -> Any:
        raise TypeError("Packed models hold raw addresses and cannot be copied. Load another.")

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """[B, T, inputs] -> [B, T, outputs]. Rows may overlap, as a convolution's windows do."""
        batch, steps, inputs = x.shape
        batch_stride, step_stride, stride = x.stride()
        if stride != 1 and inputs > 1:
            return self(x.contiguous(), residual)
        if inputs != self._inputs or x.dtype is not torch.float32 or not x.is_cpu:
            raise ValueError(f"Expected {self._inputs} float32 inputs; got {inputs} of {x.type()}.")
        out = x.new_empty((batch, steps, self._outputs))
        added = 0
        if residual is not None:
            if residual.shape != out.shape or residual.dtype is not x.dtype or not residual.is_cpu:
                raise ValueError(f"The residual must be float32 {list(out.shape)}, on the CPU.")
            residual = residual.contiguous()
            added = residual.data_ptr()
        if batch and steps:
            where = x.data_ptr()
            _linear(
                *self._fixed, where, batch, steps, batch_stride, step_stride, out.data_ptr(), added
            )
        return out
