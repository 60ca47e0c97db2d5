"""The innermost loops: a few input rows times one panel of weights, summed in registers.

`inputs` is the address of a list of row addresses. Row r's sums go to `sums + r * sums_stride`.
Each step also prefetches from `ahead`, which moves on by `ahead_step` bytes.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.types import int64, void

from duologue.kernels.emit import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    Emitter,
    constant,
    instruction,
)
from duologue.kernels.packing import GROUP, GROUP_HEADER_BYTES, PANEL, group_bytes
from duologue.kernels.target import ACCUMULATORS, FEATURES, helper

FLOAT_ROWS, INT_ROWS = 6, 4  # the most rows that one call takes
INPUT_GROUP_BYTES = GROUP + 8  # int8 values, then their scale and their sum as floats
_BYTES = ir.VectorType(I8, 4 * LANES)


def _cases(e: Emitter, values: Sequence[Any], *choices: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Emit the loop body once for each combination, so that it is unrolled for those constants."""
    key = I64(0)
    for value in values:
        key = e.add(e.shl(key, I64(8)), value)
    done = e.append_basic_block()
    switch = e.switch(key, done)
    for combination in itertools.product(*choices):
        block = e.append_basic_block()
        switch.add_case(int.from_bytes(combination), block)
        e.position_at_end(block)
        yield combination
        e.branch(done)
    e.position_at_end(done)


def _tile_runs(tiles: int, rows: int) -> list[range]:
    """Split a panel's 16-column tiles into runs whose sums fit in registers."""
    run = next(n for n in (4, 2, 1) if n <= tiles and n * rows <= ACCUMULATORS)
    return [range(first, first + run) for first in range(0, tiles, run)]


def _write_sums(e: Emitter, slots: dict[tuple[int, int], Any], sums: Any, stride: Any) -> None:
    for (row, tile), slot in slots.items():
        e.write(e.load(slot), e.at(sums, e.mul(stride, I64(row))), 4 * LANES * tile)


@instruction(void(*[int64] * 11))
def _float_product(e: Emitter, *arguments: Any) -> None:
    *shape, inputs, weights, weights_stride, depth, sums, sums_stride, ahead, ahead_step = arguments
    for bits, tiles, rows in _cases(e, shape, (8, 16, 32), (1, 2, 4), range(1, FLOAT_ROWS + 1)):
        starts = [e.read(I64, inputs, 8 * row) for row in range(rows)]
        for run in _tile_runs(tiles, rows):
            slots = {(row, tile): e.variable(FLOATS(None)) for row in range(rows) for tile in run}
            with cgutils.for_range(e.builder, depth) as loop:
                line, wanted = e.mul(loop.index, weights_stride), e.mul(loop.index, ahead_step)
                for offset in range(0, tiles * LANES * bits // 8, 64):
                    e.prefetch(ahead, e.at(wanted, offset))
                offsets = {tile: e.at(line, tile * LANES * bits // 8) for tile in run}
                columns = {tile: e.read_floats(bits, weights, at) for tile, at in offsets.items()}
                for row, start in enumerate(starts):
                    x = e.splat(e.read(F32, start, e.mul(loop.index, I64(4))))
                    for tile in run:
                        slot = slots[row, tile]
                        e.store(e.fma(x, columns[tile], e.load(slot)), slot)
            _write_sums(e, slots, sums, sums_stride)


def _in_pieces(e: Emitter, pieces: int, apply: Any, *vectors: Any) -> Any:
    """Apply an instruction that is narrower than our vectors to each piece of them."""
    results = []
    for piece in range(pieces):
        sizes = [vector.type.count // pieces for vector in vectors]
        cut = zip(vectors, sizes, strict=True)
        results.append(apply(*(e.pick(v, range(piece * n, (piece + 1) * n)) for v, n in cut)))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [e.pick(a, range(2 * a.type.count), b) for a, b in pairs]
    return results[0]


def _high_nibbles(e: Emitter, weights: Any) -> Any:
    return e.lshr(weights, constant(_BYTES, 4))


def _low_nibbles(e: Emitter, weights: Any) -> Any:
    return e.and_(weights, constant(_BYTES, 15))


_VNNI_BITS = 512 if "avx512vnni" in FEATURES else 256 if "avxvnni" in FEATURES else 0
# Arm multiplies signed bytes only, so its 8-bit weights are read 128 too low.
_ARM_SHIFT = 128 if "dotprod" in FEATURES else 0


def _dot(e: Emitter, sums: Any, weights: Any, inputs: Any, bits: int) -> Any:
    """Add to each of 16 sums the product of four unsigned weights and four signed inputs."""
    if _VNNI_BITS:

        def vnni(s: Any, w: Any, x: Any) -> Any:
            w, x = e.bitcast(w, s.type), e.bitcast(x, s.type)
            return e.llvm(f"x86.avx512.vpdpbusd.{_VNNI_BITS}", s.type, s, w, x)

        return _in_pieces(e, 512 // _VNNI_BITS, vnni, sums, weights, inputs)
    if _ARM_SHIFT:

        def sdot(s: Any, w: Any, x: Any) -> Any:
            return e.llvm("aarch64.neon.sdot.v4i32.v16i8", s.type, s, w, x)

        signed = e.xor(weights, constant(_BYTES, -128)) if bits == 8 else weights
        return _in_pieces(e, 4, sdot, sums, signed, inputs)
    if "avx2" in FEATURES:
        if bits == 8:  # pairs of whole bytes would saturate 16 bits
            high = _dot(e, INTS(None), _high_nibbles(e, weights), inputs, 4)
            sums = e.add(sums, e.shl(high, constant(INTS, 4)))
            weights = _low_nibbles(e, weights)

        def avx2(s: Any, w: Any, x: Any) -> Any:
            pairs = e.llvm("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), w, x)
            return e.add(s, e.llvm("x86.avx2.pmadd.wd", s.type, pairs, constant(pairs.type, 1)))

        return _in_pieces(e, 2, avx2, sums, weights, inputs)
    packed_weights, packed_inputs = e.bitcast(weights, INTS), e.bitcast(inputs, INTS)
    for shift in (0, 8, 16, 24):
        w = e.lshr(e.shl(packed_weights, constant(INTS, shift)), constant(INTS, 24))
        x = e.ashr(e.shl(packed_inputs, constant(INTS, shift)), constant(INTS, 24))
        sums = e.add(sums, e.mul(w, x))
    return sums


@instruction(void(*[int64] * 9))
def _int_product(e: Emitter, *arguments: Any) -> None:
    *shape, inputs, weights, groups, sums, sums_stride, ahead, ahead_step = arguments
    for bits, rows in _cases(e, shape, (4, 8), range(1, INT_ROWS + 1)):
        starts = [e.read(I64, inputs, 8 * row) for row in range(rows)]
        lines = GROUP * bits // 32  # a line holds four inputs' weights, or eight inputs' at 4 bits
        line_step = e.sdiv(ahead_step, I64(lines))
        for run in _tile_runs(PANEL // LANES, rows):
            slots = {(row, tile): e.variable(FLOATS(None)) for row in range(rows) for tile in run}
            with cgutils.for_range(e.builder, groups) as group:
                block = e.at(weights, e.mul(group.index, I64(group_bytes(bits))))
                wanted = e.at(ahead, e.mul(group.index, ahead_step))
                xs = [e.at(start, e.mul(group.index, I64(INPUT_GROUP_BYTES))) for start in starts]
                dots = {key: e.variable(INTS(None)) for key in slots}
                with cgutils.for_range(e.builder, I64(lines)) as line:
                    for offset in range(0, 4 * PANEL + 64, 64):
                        e.prefetch(wanted, e.at(e.mul(line.index, line_step), offset))
                    first = e.at(e.mul(line.index, I64(4 * PANEL)), GROUP_HEADER_BYTES)
                    stored = {t: e.read(_BYTES, block, e.at(first, 4 * LANES * t)) for t in run}
                    for half in range(8 // bits):
                        nibbles = (_low_nibbles, _high_nibbles)[half]
                        levels = {t: w if bits == 8 else nibbles(e, w) for t, w in stored.items()}
                        at = e.at(e.mul(line.index, I64(4)), half * GROUP // 2)
                        for row, x in enumerate(xs):
                            four = e.bitcast(e.splat(e.read(I32, x, at)), _BYTES)
                            for tile in run:
                                dot = dots[row, tile]
                                e.store(_dot(e, e.load(dot), levels[tile], four, bits), dot)
                for tile in run:
                    step = e.read_halves(block, 2 * LANES * tile)
                    lowest = e.read_halves(block, 2 * (PANEL + LANES * tile))
                    if bits == 8 and _ARM_SHIFT:
                        lowest = e.fma(step, constant(FLOATS, float(_ARM_SHIFT)), lowest)
                    for row, x in enumerate(xs):
                        scale, x_sum = (e.splat(e.read(F32, x, GROUP + at)) for at in (0, 4))
                        scaled = e.fmul(e.sitofp(e.load(dots[row, tile]), FLOATS), scale)
                        slot = slots[row, tile]
                        e.store(e.fma(scaled, step, e.fma(x_sum, lowest, e.load(slot))), slot)
            _write_sums(e, slots, sums, sums_stride)


@helper
def float_product(shape: Any, inputs: int, weights: Any, sums: Any, ahead: Any) -> None:
    """(bits, tiles, rows), inputs, (address, stride, depth), (address, stride), (address, step)."""
    _float_product(*shape, inputs, *weights, *sums, *ahead)


@helper
def int_product(shape: Any, inputs: int, weights: Any, sums: Any, ahead: Any) -> None:
    """(bits, rows), inputs, (address, groups), (address, stride), (address, step)."""
    _int_product(*shape, inputs, *weights, *sums, *ahead)
