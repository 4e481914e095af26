"""The intrinsics for ids, scratch arrays, barriers and host calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from halden.compiler import dtypes, fold, intrinsics, ir, status
from halden.compiler.frontend import conversions, elements, flow, sequences
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Closure,
    Record,
    Scalar,
    Static,
    Tuple,
    Value,
    is_none,
    weak,
)
from halden.compiler.signature import MAX_LOCAL_BYTES, MAX_RANK, Type

#: Past any device. Each has its own limit, which the launch checks.
_MAX_SHARED_BYTES = 1 << 30
MAX_HOSTCALL_ARGUMENTS = status.MAILBOX_WORDS - status.MAILBOX_VALUES


def group_size(b: Builder, name: str) -> tuple[int, ...]:
    if b.signature.group_size is None:
        raise Refusal(
            f"hal.{name}() needs fixed groups, but this launch has over=",
            "launch with groups= and group_size=",
        )
    return b.signature.group_size


def _global_id(b: Builder, axis: int) -> ir.Expr:
    if b.signature.group_size is None:
        return ir.Id("global", axis)
    first = fold.binary("mul", ir.Id("group", axis), b.signature.group_size[axis])
    return fold.binary("add", first, ir.Id("local", axis))


def _per_axis(name: str, along: Callable[[Builder, int], ir.Expr]) -> Handler:
    def handler(b: Builder, /, axis: Value = NONE) -> Value:
        if name != "global_id":
            group_size(b, name)
        rank = b.signature.rank
        if is_none(axis):
            return Tuple(tuple(weak(along(b, number)) for number in range(rank)))
        number = conversions.constant_integer(b, axis, "an axis")
        if not -rank <= number < rank:
            raise Refusal(
                f"hal.{name}({number}) is out of range for a launch with {rank} axis(es)",
                "give over= or groups= one extent for each axis",
            )
        return weak(along(b, number % rank))

    return handler


def _scratch(space: Literal["shared", "local"], limit: int) -> Handler:
    def handler(b: Builder, /, shape: Value, dtype: Value) -> Value:
        if space == "shared":
            group_size(b, space)
        what = f"the shape of a {space} array"
        given = sequences.items_of(b, shape) if isinstance(shape, Tuple) else (shape,)
        extents = tuple(conversions.constant_integer(b, extent, what) for extent in given)
        element = conversions.dtype(dtype, structured=True)
        unit = elements.scratch_type(element)
        units = element.itemsize // unit.size
        if len(extents) > MAX_RANK or any(extent < 1 for extent in extents):
            raise Refusal(f"{what} is {extents}, but must be at most {MAX_RANK} positive extents")
        size = math.prod(extents) * units
        if size * unit.size > limit:
            raise Refusal(
                f"this {space} array has {size * unit.size:,} bytes; the limit is {limit:,}",
                "pass a device array as working space",
            )
        memory = ir.Scratch(b.name(space), unit, size, space)
        axes = tuple(map(fold.index, extents))
        strides = elements.dense_strides(b, axes, units)
        return Array(f"<{space}>", memory, sequences.ZERO, axes, strides, element)

    return handler


def _barrier(b: Builder, /) -> Value:
    group_size(b, "barrier")
    b.meet(ir.Barrier(), "barrier")
    return NONE


def _plain(dtype: dtypes.DType) -> Type:
    if dtype not in dtypes.PLAIN:
        raise Refusal(f"a host call neither takes nor gives a {dtype}", "use float32 or float64")
    return dtypes.PLAIN[dtype]


def _hostcall(b: Builder, /, function: Value, *args: Value, returns: Value = NONE) -> Value:
    if isinstance(function, Closure):
        raise Refusal(
            "a function defined inside a kernel does not exist on the host",
            "define it outside the kernel, and pass what it needs as arguments",
        )
    if isinstance(function, Record) and function.origin:
        function = function.origin
    if not isinstance(function, Static) or not callable(function.value):
        raise unexpected(function, "a Python function")
    if len(args) > MAX_HOSTCALL_ARGUMENTS:
        raise Refusal(f"a host call takes {MAX_HOSTCALL_ARGUMENTS} arguments, not {len(args)}")
    scalar_type = None if is_none(returns) else _plain(conversions.dtype(returns))
    number = status.host_function_number(function.value)

    def call(*scalars: Scalar) -> Value:
        target = None if scalar_type is None else b.variable(scalar_type, "reply")
        for scalar in scalars:
            _plain(scalar.kind.dtype)
        site = b.site(values=scalars, function=number, result=scalar_type)
        b.emit(ir.HostCall(target, site, tuple(scalar.expr for scalar in scalars)))
        return NONE if target is None else Scalar(target)

    return flow.on_numbers(b, call, *args)


FUNCTIONS: dict[object, Handler] = {
    intrinsics.global_id: _per_axis("global_id", _global_id),
    intrinsics.local_id: _per_axis("local_id", lambda b, axis: ir.Id("local", axis)),
    intrinsics.group_id: _per_axis("group_id", lambda b, axis: ir.Id("group", axis)),
    intrinsics.group_size: _per_axis(
        "group_size", lambda b, axis: fold.index(group_size(b, "group_size")[axis])
    ),
    intrinsics.group_count: _per_axis("group_count", lambda b, axis: b.words[1 + axis]),
    intrinsics.shared: _scratch("shared", _MAX_SHARED_BYTES),
    intrinsics.local: _scratch("local", MAX_LOCAL_BYTES),
    intrinsics.barrier: _barrier,
    intrinsics.hostcall: _hostcall,
}
