"""The atomic intrinsics."""

from __future__ import annotations

import numpy as np

from halden.compiler import bfloat16, dtypes, fold, intrinsics, ir
from halden.compiler.frontend import conversions, elements, sequences, ufuncs
from halden.compiler.frontend.blocks import Block, Repeat
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Array, Kind, Number, Value, kind_of, number

_UFUNCS: dict[ir.AtomicOp, np.ufunc] = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def _require_atomic(place: Array, op: ir.AtomicOp) -> None:
    elements.require_number(place)
    memory, kind = place.memory, kind_of(place.dtype, False)
    name = "compare_exchange" if op == "cas" else op
    holds, size = f"'{place.name}' holds {place.dtype}", dtypes.stored_type(place.dtype).size
    if size == 1:
        raise Refusal(
            f"atomics take 16, 32 and 64-bit elements, but {holds}",
            "use an array of int32, uint32 or float32",
        )
    if kind.type.is_float and op in ("and", "or", "xor"):
        raise Refusal(f"hal.atomic_{name} takes integers, but {holds}")
    if kind.is_complex and op != "add":
        raise Refusal(
            f"hal.atomic_{name} takes real numbers, but {holds}",
            "keep the real and imaginary parts in two arrays",
        )
    if isinstance(memory, ir.Scratch) and memory.space == "local":
        raise Refusal("no other work item sees a local array", "update it without an atomic")
    if memory.type.size < size and isinstance(memory, ir.Scratch):
        raise Refusal(
            f"'{place.name}' is in shared records that also have narrower fields, so it cannot be "
            "updated atomically",
            "give this field a shared array of its own",
        )
    if memory.type.size < size:
        raise Refusal(
            f"atomics need elements that are aligned to {size} bytes, and those of "
            f"'{place.name}' are not",
            "make the structured dtype with align=True, or give this field an array of its own",
        )


def _atomic(
    b: Builder, op: ir.AtomicOp, array: Value, index: Value, value: Value, expected: Value | None
) -> Value:
    place = sequences.element(b, array, index)
    _require_atomic(place, op)
    memory, kind = place.memory, kind_of(place.dtype, False)
    old = None if expected is None else conversions.construct_number(b, expected, kind, True)
    new = conversions.construct_number(b, value, kind, storing=True)
    if memory.type is not kind.type or memory.type.bits == 16:
        return _on_bits(b, op, place, new, old)
    first = b.bind(place.offset) if kind.is_complex else place.offset
    targets = [b.variable(kind.type, "old") for _ in new.exprs]
    for part, (target, expr) in enumerate(zip(targets, new.exprs, strict=True)):
        offset = fold.binary("add", first, part)
        b.emit(ir.Atomic(target, op, memory, offset, expr, old.exprs[0] if old else None))
    return number(kind, *targets)


def _on_bits(b: Builder, op: ir.AtomicOp, place: Array, new: Number, old: Number | None) -> Value:
    """For an element that has only a compare-and-swap of its bits.

    That is a 16-bit one, which `halfwords` finishes, or a field of shared records of mixed types.
    """
    kind, unsigned = new.kind, fold.unsigned(place.memory.type)
    real = kind_of(kind.type.dtype, False) if kind.is_complex else kind
    results: list[ir.Expr] = []
    for part, expr in enumerate(new.exprs):
        offset, term = b.bind(fold.binary("add", place.offset, part)), number(real, b.bind(expr))
        if old is None:
            seen = _repeat(b, op, place.memory, offset, term)
        else:
            seen = b.variable(unsigned, "old")
            b.emit(ir.Atomic(seen, op, place.memory, offset, _bits(b, term), _bits(b, old)))
        results += _from_bits(b, b.copy(seen, "old"), real).exprs
    return number(kind, *results)


def _repeat(
    b: Builder, op: ir.AtomicOp, memory: ir.Memory, offset: ir.Expr, term: Number
) -> ir.Var:
    """Swaps until no other item gets in between. A first guess that is wrong serves as a load."""
    seen = b.copy(fold.const(0, fold.unsigned(memory.type)), "seen")
    outer = b.block
    body = b.block = Block(outer)
    guess = b.copy(seen, "guess")
    new = term
    if op in _UFUNCS:
        new = ufuncs.apply(b, _UFUNCS[op], _from_bits(b, guess, term.kind), term)
    b.emit(ir.Atomic(seen, "cas", memory, offset, _bits(b, new), guess))
    b.emit(ir.If(fold.compare("eq", seen, guess), (ir.Break(),)))
    b.block = outer
    b.emit(Repeat(body, None))
    return seen


def _bits(b: Builder, value: Number) -> ir.Expr:
    (expr,) = value.exprs
    if value.kind.is_bfloat16:
        return b.bind(bfloat16.to_bits(expr))
    return b.bind(fold.bitcast(expr, fold.unsigned(expr.type)))


def _from_bits(b: Builder, bits: ir.Expr, kind: Kind) -> Number:
    expr = bfloat16.from_bits(bits) if kind.is_bfloat16 else fold.bitcast(bits, kind.type)
    result = number(kind, expr)
    b.note_float64(result)
    return result


def _update(op: ir.AtomicOp) -> Handler:
    return lambda b, /, array, index, value: _atomic(b, op, array, index, value, None)


def _compare_exchange(
    b: Builder, /, array: Value, index: Value, expected: Value, value: Value
) -> Value:
    return _atomic(b, "cas", array, index, value, expected)


FUNCTIONS: dict[object, Handler] = {
    intrinsics.atomic_add: _update("add"),
    intrinsics.atomic_min: _update("min"),
    intrinsics.atomic_max: _update("max"),
    intrinsics.atomic_and: _update("and"),
    intrinsics.atomic_or: _update("or"),
    intrinsics.atomic_xor: _update("xor"),
    intrinsics.atomic_exchange: _update("exchange"),
    intrinsics.atomic_compare_exchange: _compare_exchange,
}
