"""A Numba type for 16 floats, with the arithmetic that kernels need."""

import math
import operator
from typing import Any

from numba.core import cgutils, types
from numba.core.types import float32, int64, void
from numba.extending import intrinsic, models, overload, register_model

from duologue.kernels.emit import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    SMALL_INTS,
    Emitter,
    constant,
    instruction,
)
from duologue.kernels.target import helper


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("duologue.Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


Vector = VectorType()


@instruction(Vector(float32))
def splat(e: Emitter, scalar: Any) -> Any:
    return e.splat(scalar)


def _define(python_operator: Any, opcode: str) -> None:
    apply = instruction(Vector(Vector, Vector))(lambda e, a, b: getattr(e, opcode)(a, b))

    @overload(python_operator)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature as below
        if a == Vector:
            return (lambda a, b: apply(a, b)) if b == Vector else lambda a, b: apply(a, splat(b))
        return None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _larger(e: Emitter, a: Any, b: Any) -> Any:
    return e.select(e.fcmp_ordered(">", a, b), a, b)


def _fold(e: Emitter, vector: Any, combine: Any) -> Any:
    for half in (8, 4, 2, 1):
        vector = combine(e.pick(vector, range(half)), e.pick(vector, range(half, 2 * half)))
    return e.extract_element(vector, I32(0))


fma = instruction(Vector(Vector, Vector, Vector))(Emitter.fma)
maximum = instruction(Vector(Vector, Vector))(_larger)
absolute = instruction(Vector(Vector))(lambda e, v: e.llvm("fabs.v16f32", FLOATS, v))
total = instruction(float32(Vector))(lambda e, v: _fold(e, v, e.fadd))
largest = instruction(float32(Vector))(lambda e, v: _fold(e, v, lambda a, b: _larger(e, a, b)))
load = instruction(Vector(int64))(lambda e, address: e.read(FLOATS, address))
store = instruction(void(int64, Vector))(lambda e, address, v: e.write(v, address))
load_int = instruction(int64(int64))(lambda e, address: e.read(I64, address))
store_int = instruction(void(int64, int64))(lambda e, address, n: e.write(n, address))
store_float = instruction(void(int64, float32))(lambda e, address, x: e.write(x, address))
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


def _to_bytes(e: Emitter, vector: Any) -> Any:
    return e.trunc(e.bitcast(e.fadd(vector, constant(FLOATS, _ROUNDER)), INTS), SMALL_INTS)


@instruction(void(int64, int64, Vector, int64))
def scatter(e: Emitter, address: Any, stride_bytes: Any, vector: Any, bits: Any) -> None:
    """Store each lane `stride_bytes` after the last, as float32, float16 or int8."""
    for size, lanes in ((32, vector), (16, e.to_halves(vector)), (8, _to_bytes(e, vector))):
        with e.if_then(e.icmp_signed("==", bits, I64(size))):
            for i in range(LANES):
                e.write(e.extract_element(lanes, I32(i)), address, e.mul(stride_bytes, I64(i)))


@instruction(Vector(int64, int64))
def load_some(e: Emitter, address: Any, count: Any) -> Any:
    """Like `load`, but lanes from `count` on are zero and their memory is not touched."""
    result, partial = e.variable(FLOATS(None)), cgutils.alloca_once(e.builder, FLOATS)
    with e.if_else(e.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            e.store(e.read(FLOATS, address), result)
        with part:
            e.store(FLOATS(None), partial)
            cgutils.raw_memcpy(
                e.builder, partial, e.pointer(address, F32), _larger_int(e, count), 4
            )
            e.store(e.load(partial), result)
    return e.load(result)


@instruction(void(int64, int64, Vector))
def store_some(e: Emitter, address: Any, count: Any, vector: Any) -> None:
    with e.if_else(e.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            e.write(vector, address)
        with part:
            target = e.pointer(address, F32)
            cgutils.raw_memcpy(e.builder, target, e.variable(vector), _larger_int(e, count), 4)


def _larger_int(e: Emitter, count: Any) -> Any:
    return e.llvm("smax.i64", I64, count, I64(0))


@instruction(Vector(Vector, int64, int64, float32))
def keep(e: Emitter, vector: Any, first: Any, end: Any, fill: Any) -> Any:
    """Lanes outside [first, end) become `fill`."""
    lanes = INTS(list(range(LANES)))
    after = e.icmp_signed(">=", lanes, e.splat(e.trunc(first, I32)))
    before = e.icmp_signed("<", lanes, e.splat(e.trunc(end, I32)))
    return e.select(e.and_(after, before), vector, e.splat(fill))


@instruction(Vector(Vector, Vector, Vector))
def if_positive(e: Emitter, test: Any, then: Any, otherwise: Any) -> Any:
    return e.select(e.fcmp_unordered(">", test, FLOATS(None)), then, otherwise)


@instruction(Vector(Vector, Vector))
def turn_pairs(e: Emitter, vector: Any, turns: Any) -> Any:
    """Complex product of eight (real, imaginary) pairs."""
    cosines = e.pick(turns, [i & ~1 for i in range(LANES)])
    sines = e.fmul(e.pick(turns, [i | 1 for i in range(LANES)]), FLOATS([-1.0, 1.0] * 8))
    return e.fma(vector, cosines, e.fmul(e.pick(vector, [i ^ 1 for i in range(LANES)]), sines))


@instruction(Vector(int64, Vector))
def store_bytes(e: Emitter, address: Any, vector: Any) -> Any:
    """Round to int8 and store; returns the rounded values."""
    rounded = _to_bytes(e, vector)
    e.write(rounded, address)
    return e.sitofp(rounded, FLOATS)


@instruction(Vector(Vector, float32))
def exp_minus(e: Emitter, x: Any, amount: Any) -> Any:
    """exp(x) - amount to float precision, also where that cancels. Saturates beyond ±60."""
    low, high = constant(FLOATS, -60.0), constant(FLOATS, 60.0)
    x = e.select(e.fcmp_ordered("<", high, x), high, _larger(e, low, x))
    shifted = e.fma(x, constant(FLOATS, 1 / math.log(2)), constant(FLOATS, _ROUNDER))
    octaves = e.fsub(shifted, constant(FLOATS, _ROUNDER))
    rest = e.fma(octaves, constant(FLOATS, -math.log(2)), x)
    series = constant(FLOATS, 1 / math.factorial(6))
    for order in range(5, 0, -1):
        series = e.fma(series, rest, constant(FLOATS, 1 / math.factorial(order)))
    exponent = e.add(e.bitcast(shifted, INTS), constant(INTS, 127))
    power = e.bitcast(e.shl(exponent, constant(INTS, 23)), FLOATS)
    return e.fma(e.fmul(series, rest), power, e.fsub(power, e.splat(amount)))


@helper
def elu(x: Any) -> Any:
    return if_positive(x, x, exp_minus(x, 1))


@helper
def silu(x: Any) -> Any:
    return x / exp_minus(x * -1, -1)


@helper
def gelu(x: Any) -> Any:
    """With erfc from Abramowitz and Stegun 7.1.26, which is within 1.5e-7."""
    z = absolute(x) * math.sqrt(0.5)
    t = splat(1) / fma(z, splat(0.3275911), splat(1))
    series = fma(splat(1.061405429), t, splat(-1.453152027))
    series = fma(fma(series, t, splat(1.421413741)), t, splat(-0.284496736))
    tail = fma(series, t, splat(0.254829592)) * t * exp_minus(z * z * -1, 0) * 0.5
    return x * if_positive(x, splat(1) - tail, tail)


@instruction(int64())
def stack(e: Emitter) -> Any:
    """The address of 2 KiB of scratch memory that lasts as long as the calling function."""
    return e.ptrtoint(cgutils.alloca_once(e.builder, FLOATS, size=32), I64)


_intrinsic: Any = intrinsic  # its stubs do not know that callers leave out the context


@_intrinsic
def address_of(_context: Any, record: Any) -> Any:
    """Put a named tuple on the stack, for other threads to `fetch`."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), I64)

    return int64(record), generate


@_intrinsic
def fetch(_context: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return Emitter(builder).read(context.get_value_type(like), values[0])

    return like(int64, like), generate


@helper
def keep_alive(array: Any) -> int:
    """Numba frees an array after its last mention, even while its address is still in use."""
    return array.size
