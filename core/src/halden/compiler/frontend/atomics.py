"""The atomic intrinsics."""

from __future__ import annotations

from halden.compiler import intrinsics, ir
from halden.compiler.frontend import conversions, sequences
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.library import Handler
from halden.compiler.frontend.values import (
    Scalar,
    Value,
)


def _atomic(
    b: Builder, op: ir.AtomicOp, array: Value, index: Value, value: Value, expected: Value | None
) -> Value:
    place = sequences.element(b, array, index)
    memory, scalar_type = place.memory, place.memory.type
    if scalar_type.bits < 32:
        raise Refusal(
            f"atomics take 32 and 64-bit elements, but '{place.name}' holds {scalar_type.value}",
            "use an array of int32, uint32 or float32",
        )
    if scalar_type.is_float and op in ("and", "or", "xor"):
        raise Refusal(
            f"hal.atomic_{op} takes integers, but '{place.name}' holds {scalar_type.value}"
        )
    if isinstance(memory, ir.Scratch) and memory.space == "local":
        raise Refusal("no other work item sees a local array", "update it without an atomic")
    old = (
        None if expected is None else conversions.construct(b, expected, scalar_type, storing=True)
    )
    new = conversions.construct(b, value, scalar_type, storing=True)
    target = b.variable(scalar_type, "old")
    b.emit(ir.Atomic(target, op, memory, place.offset, new, old))
    return Scalar(target)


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
