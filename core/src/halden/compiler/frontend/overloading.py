"""How Python offers an operator to the classes of its two operands."""

from __future__ import annotations

from halden.compiler import fold, ir
from halden.compiler.frontend import conversions, flow, objects
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Instance,
    Record,
    Static,
    Tuple,
    Value,
    options_of,
    weak,
)

REFLECTED: dict[ir.CompareOp, ir.CompareOp] = {
    "eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le",
}  # fmt: skip


def implemented(result: Value | None) -> Value | None:
    return None if isinstance(result, Static) and result.value is NotImplemented else result


def overloaded(b: Builder, forward: str, reflected: str, left: Value, right: Value) -> Value | None:
    """Python's protocol for an operator of two operands. None if no class takes it on."""
    if not objects.is_object(left) and not objects.is_object(right):
        return None
    left, right = b.keep(left), b.keep(right)
    if any(not option.weak for option in options_of(left)):
        left = _from_numpy(b, left, right)
    is_comparison = forward[2:-2] in REFLECTED
    attempts = [(left, forward, right), (right, reflected, left)]
    if objects.is_object(right) and isinstance(left, Tuple | Record | Instance | Static):
        first, second = objects.class_of(left), objects.class_of(right)
        if first is second and not is_comparison:
            del attempts[1]
        elif first is not second and issubclass(second, first):
            inherited = getattr(first, reflected, None) is getattr(second, reflected, None)
            attempts = attempts if inherited and not is_comparison else attempts[::-1]
    for receiver, name, other in attempts:
        if result := implemented(_call(b, receiver, name, other)):
            return result
        # A tuple's own comparisons take their turn. Its + and * come only after both operands'.
        tuples = isinstance(receiver, Tuple) and isinstance(other, Tuple)
        if tuples and is_comparison and not objects.special(b, receiver, name):
            return None
    return None


def _call(b: Builder, receiver: Value, name: str, other: Value) -> Value | None:
    result = objects.call_special(b, receiver, name, other)
    if result or name != "__ne__" or not objects.is_object(receiver):
        return result
    # `object.__ne__` asks `__eq__`. A tuple's or a string's does not.
    if issubclass(objects.class_of(receiver), tuple | str):
        return None
    equal = implemented(objects.call_special(b, receiver, "__eq__", other))
    return equal and weak(fold.negation(conversions.truth(b, equal)))


def _from_numpy(b: Builder, scalar: Value, other: Value) -> Value:
    """What an object's reflected operator is given by a NumPy scalar on its left."""
    cls = objects.class_of(other)
    if getattr(cls, "__array_ufunc__", None) is not None:
        raise Refusal(f"a kernel cannot follow the __array_ufunc__ of {describe(other)}")
    if hasattr(cls, "__array_ufunc__") or hasattr(cls, "__array_priority__"):
        return scalar
    if objects.is_sequence(b, other):
        raise Refusal(
            f"NumPy would turn {describe(other)} into an array here",
            "put the NumPy number on the right, or set __array_ufunc__ = None in the class",
        )
    return flow.dispatch(b, conversions.to_python, scalar)
