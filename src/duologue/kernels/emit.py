"""Shorthand for writing LLVM vector code."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from duologue.kernels.target import HAS_HALF

LANES = 16
I8, I16, I32, I64, F32 = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
HALF_BITS, HALVES = ir.VectorType(I16, LANES), ir.VectorType(ir.HalfType(), LANES)
SMALL_INTS = ir.VectorType(I8, LANES)
_HALF_TO_FLOAT_EXPONENT = 2.0**112  # the difference between the two formats' exponent biases


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


class Emitter:
    """An `IRBuilder` with a few more verbs. Addresses are plain 64-bit integers."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def at(self, address: Any, offset: Any) -> Any:
        return self.add(address, I64(offset) if isinstance(offset, int) else offset)

    def pointer(self, address: Any, kind: Any, offset: Any = 0) -> Any:
        # Offsets go through GEP, which LLVM folds into addressing modes.
        base = self.inttoptr(address, I8.as_pointer())
        moved = self.gep(base, [I64(offset) if isinstance(offset, int) else offset])
        return self.bitcast(moved, kind.as_pointer())

    def read(self, kind: Any, address: Any, offset: Any = 0) -> Any:
        return self.load(self.pointer(address, kind, offset), align=1)

    def write(self, value: Any, address: Any, offset: Any = 0) -> None:
        self.store(value, self.pointer(address, value.type, offset), align=1)

    def variable(self, initial: Any) -> Any:
        slot = cgutils.alloca_once(self.builder, initial.type)
        self.store(initial, slot)
        return slot

    def llvm(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}")
        return self.call(function, arguments)

    def pick(self, first: Any, lanes: Any, second: Any = None) -> Any:
        indices = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.shuffle_vector(first, first if second is None else second, indices)

    def splat(self, scalar: Any) -> Any:
        single = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.pick(single, [0] * LANES)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.llvm("fmuladd.v16f32", FLOATS, a, b, c)

    def prefetch(self, address: Any, offset: Any = 0) -> None:
        read, to_level_two, data = I32(0), I32(2), I32(1)
        pointer = self.pointer(address, I8, offset)
        self.llvm("prefetch.p0", ir.VoidType(), pointer, read, to_level_two, data)

    def read_halves(self, address: Any, offset: Any = 0) -> Any:
        if HAS_HALF:
            return self.fpext(self.read(HALVES, address, offset), FLOATS)
        bits = self.shl(self.sext(self.read(HALF_BITS, address, offset), INTS), constant(INTS, 13))
        moved = self.bitcast(self.and_(bits, constant(INTS, ~0x7000_0000)), FLOATS)
        return self.fmul(moved, constant(FLOATS, _HALF_TO_FLOAT_EXPONENT))

    def read_floats(self, bits: int, address: Any, offset: Any) -> Any:
        """From float32, float16 or int8."""
        if bits == 8:
            return self.sitofp(self.read(SMALL_INTS, address, offset), FLOATS)
        return (
            self.read_halves(address, offset) if bits == 16 else self.read(FLOATS, address, offset)
        )

    def to_halves(self, floats: Any) -> Any:
        if HAS_HALF:
            return self.bitcast(self.fptrunc(floats, HALVES), HALF_BITS)
        bits = self.bitcast(self.fmul(floats, constant(FLOATS, 1 / _HALF_TO_FLOAT_EXPONENT)), INTS)
        rounded = self.lshr(self.add(bits, constant(INTS, 0x1000)), constant(INTS, 13))
        sign = self.and_(self.lshr(bits, constant(INTS, 16)), constant(INTS, 0x8000))
        return self.trunc(self.or_(self.and_(rounded, constant(INTS, 0x7FFF)), sign), HALF_BITS)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(emitter, *llvm_values)` into a function that kernels can call."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def typer(_context: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, called: Any, values: Any) -> Any:
                given = cgutils.unpack_tuple(builder, values[0], len(arguments))
                cast = [
                    context.cast(builder, value, actual, wanted)
                    for value, actual, wanted in zip(given, arguments, signature.args, strict=True)
                ]
                result = emit(Emitter(builder), *cast)
                return context.get_dummy_value() if result is None else result

            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return wrap
