"""The intrinsics that exchange values within a subgroup or a group."""

from __future__ import annotations

from halden.compiler import intrinsics, ir
from halden.compiler.frontend import conversions, flow, fold, ufuncs
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.device_calls import group_size
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.library import Handler
from halden.compiler.frontend.values import (
    Either,
    Scalar,
    Value,
    describe,
    unexpected,
    weak,
)
from halden.compiler.signature import ScalarType, Type


def _subgroup_id(kind: ir.IdKind, name: str) -> Handler:
    def handler(b: Builder, /) -> Value:
        group_size(b, name)
        return weak(ir.Id(kind))

    return handler


def _exchange(b: Builder, op: ir.SubgroupOp, value: Value, lane: Value | None = None) -> Value:
    name = f"subgroup_{op}"
    group_size(b, name)
    if not isinstance(value, Scalar | Either):
        raise unexpected(value, "a number")
    # Lanes may hold different types, and the exchange needs one.
    kinds = [option.kind for option in (value.options if isinstance(value, Either) else (value,))]
    kind = ScalarType(Type(ufuncs.result_type(kinds).name), all(kind.weak for kind in kinds))
    if kind.type is Type.BOOL and op == "add":
        raise Refusal(
            f"hal.subgroup_add was given {describe(value)}",
            "convert it with int(), or use hal.subgroup_ballot",
        )
    expr = flow.as_expr(b, lambda scalar: conversions.promote(b, scalar, kind.type), value)
    if kind.type.bits < 32:
        expr = fold.cast(expr, Type.F32 if kind.type.is_float else Type.I32)
    source = None if lane is None else conversions.integer(b, lane, "a lane")
    target = b.variable(expr.type)
    b.meet(ir.Subgroup(target, op, expr, source), name)
    result = fold.cast(target, kind.type)
    return weak(result) if kind.weak else Scalar(result)


def _reduction(op: ir.SubgroupOp) -> Handler:
    return lambda b, /, value: _exchange(b, op, value)


def _ballot(b: Builder, /, condition: Value) -> Value:
    group_size(b, "subgroup_ballot")
    target = b.variable(Type.U64, "ballot")
    b.meet(ir.Subgroup(target, "ballot", conversions.truth(b, condition)), "subgroup_ballot")
    return Scalar(target)


FUNCTIONS: dict[object, Handler] = {
    intrinsics.subgroup_size: _subgroup_id("subgroup_size", "subgroup_size"),
    intrinsics.subgroup_lane: _subgroup_id("lane", "subgroup_lane"),
    intrinsics.subgroup_shuffle: lambda b, /, value, lane: _exchange(b, "shuffle", value, lane),
    intrinsics.subgroup_ballot: _ballot,
    intrinsics.subgroup_add: _reduction("add"),
    intrinsics.subgroup_min: _reduction("min"),
    intrinsics.subgroup_max: _reduction("max"),
}
