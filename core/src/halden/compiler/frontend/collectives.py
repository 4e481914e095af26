"""The intrinsics that exchange values within a subgroup or a group.

The IR has shuffles and reductions of a subgroup. The others are inlined from `prelude.groups`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from halden.compiler import fold, intrinsics, ir, walk
from halden.compiler.frontend import conversions, elements, flow, ufuncs
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.device_calls import group_size
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Either,
    Number,
    Scalar,
    Static,
    Tuple,
    Value,
    kind_of,
    literal,
    number,
    options_of,
    tag_of,
    weak,
)
from halden.compiler.prelude import groups
from halden.compiler.signature import Type
from halden.records import Feature

_COMBINE = {"add": groups.add, "min": groups.least, "max": groups.greatest}
#: Emits the operation for one real number.
_Exchange: TypeAlias = Callable[[Scalar], ir.Expr]


def _subgroup_id(kind: ir.IdKind, name: str) -> Handler:
    def handler(b: Builder, /) -> Value:
        group_size(b, name)
        return weak(ir.Id(kind))

    return handler


def _exchange(b: Builder, name: str, op: ir.SubgroupOp, value: Value, exchange: _Exchange) -> Value:
    group_size(b, name)
    value = elements.operand(b, value)
    result = _by_parts(b, name, op, value, exchange)
    if not isinstance(value, Either) or not (host := value.rounded):
        return result
    python = tuple(option for option in value.options if option.weak)
    is_wide = host.kind.type is Type.F64
    is_exact = all(host.kind.type in getattr(each, "fits", ()) for each in python)
    if is_wide or (is_exact and not host.kind.is_bfloat16):
        return result
    # Where every item holds a Python number, the result is one too, and must not be rounded.
    known = len(b.meetings)
    unrounded = python[0] if len(python) == 1 else Either(value.tag, python)
    is_constant = all(isinstance(expr, ir.Const) for each in python for expr in each.exprs)
    if op == "add" or not is_constant or isinstance(unrounded, Either):
        unrounded = _by_parts(b, name, op, unrounded, exchange)
    holds_numpy = fold.cast(fold.compare("eq", value.tag, tag_of(host.kind)), Type.I32)
    votes = exchange(Scalar(b.bind(fold.binary("mul", holds_numpy, -1 if op == "min" else 1))))
    for key, (statement, _, _) in list(itertools.islice(b.meetings.items(), known, None)):
        b.meetings[key] = statement, name, b.position
        b.spare_exchanges.add(walk.target(statement))
    tag = fold.select(fold.compare("ne", votes, 0), tag_of(result.kind), tag_of(unrounded.kind))
    return Either(b.bind(tag), (unrounded, result))


def _by_parts(
    b: Builder, name: str, op: ir.SubgroupOp, value: Value, exchange: _Exchange
) -> Number:
    """Applies `exchange` to a number, or to each part of a complex one, in 32 or 64 bits."""
    if not (options := options_of(value)):
        raise unexpected(value, "a number")
    # Items may hold different types, and the exchange needs one.
    kinds = [option.kind for option in options]
    kind = kind_of(ufuncs.result_type(kinds), all(each.weak for each in kinds))
    if kind.type is Type.BOOL and op == "add":
        raise Refusal(f"hal.{name} was given {describe(value)}", "convert it with int()")
    if kind.is_complex and op in ("min", "max"):
        raise Refusal(f"hal.{name} was given {describe(value)}", "take its .real, .imag or abs()")
    wide = kind.type if kind.type.bits >= 32 else Type.F32 if kind.type.is_float else Type.I32
    parts = [
        Scalar(b.bind(fold.cast(expr, wide)), weak=kind.weak and wide.bits == 64)
        for expr in conversions.construct_number(b, value, kind).exprs
    ]
    known = len(b.meetings)
    results = [exchange(part) for part in parts]
    for key, (statement, _, _) in list(itertools.islice(b.meetings.items(), known, None)):
        b.meetings[key] = statement, name, b.position
    if kind.is_bfloat16:
        return conversions.convert(b, Scalar(results[0]), kind)
    return number(kind, *(fold.cast(result, kind.type) for result in results))


def _in_subgroup(
    b: Builder, op: ir.SubgroupOp, value: Scalar, lane: ir.Expr | None = None
) -> ir.Var:
    target = b.variable(value.type)
    b.meet(ir.Subgroup(target, op, value.expr, lane), f"subgroup_{op}")
    return target


def _inline(b: Builder, function: Callable[..., Any], *args: Value) -> Value:
    """Its indices are in range, and a check before a barrier would cost the group a vote."""
    options, b.options = b.options, attrs.evolve(b.options, checked=False)
    result = b.call(Static(function, function.__name__), args)
    b.options = options
    return result


def _scan_lanes(b: Builder, value: Scalar) -> Scalar:
    items = math.prod(b.signature.group_size or ())
    lanes = min(items, b.options.subgroup_size or items)
    return _scalar(_inline(b, groups.subgroup_scan, value, literal(lanes)))


def _scalar(value: Value) -> Scalar:
    assert isinstance(value, Scalar)
    return value


class _Group:
    """A reduction or a scan of one number of 32 or 64 bits."""

    def __init__(self, b: Builder, op: ir.SubgroupOp, value: Scalar) -> None:
        self._b, self._op, self._type = b, op, value.type
        self._items = math.prod(b.signature.group_size or ())
        self._combine: Value = Static(_COMBINE[op])
        self._value, self._lanes = Scalar(value.expr), b.options.subgroup_size
        if value.weak and value.type is Type.F64 and Feature.FLOAT64 not in b.options.features:
            self._combine = b.call(Static(groups.on_bits), [self._combine])
            self._value, self._lanes = Scalar(fold.bitcast(value.expr, Type.U64)), 0
        # Without subgroups, a power of two that makes both stages about as long.
        self._width = self._lanes or 1 << (self._items - 1).bit_length() // 2
        self._runs = -(-self._items // self._width)
        self._totals = self._workspace("totals", self._runs)

    def _workspace(self, role: str, *shape: int) -> Value:
        b, kind = self._b, self._value.type
        if (key := (role, kind, shape)) not in b.workspaces:
            arguments = Tuple(tuple(map(literal, shape))), Static(kind.dtype)
            b.workspaces[key] = b.call(Static(intrinsics.shared), arguments)
        return b.workspaces[key]

    def reduce(self) -> ir.Expr:
        b, combine, totals = self._b, self._combine, self._totals
        if self._lanes:
            total = Scalar(_in_subgroup(b, self._op, self._value))
            _inline(b, groups.collect, total, literal(self._width), totals)
        else:
            values = self._workspace("values", self._items)
            _inline(b, groups.reduce_columns, self._value, combine, values, totals)
        result = _inline(b, groups.finish_reduction, combine, totals, self._workspace("result", 1))
        return fold.bitcast(_scalar(result).expr, self._type)

    def scan(self) -> ir.Expr:
        b, combine, width = self._b, self._combine, literal(self._width)
        within: Value
        if self._lanes:
            within = _scan_lanes(b, self._value)
        else:
            # The spare column starts each row in another bank of memory.
            rows = self._workspace("rows", self._runs, self._width + 1)
            within = _inline(b, groups.scan_runs, self._value, combine, width, rows)
        _inline(b, groups.collect, within, width, self._totals)
        sums = self._workspace("sums", self._runs)
        result = _inline(b, groups.finish_scan, within, combine, width, self._totals, sums)
        return fold.bitcast(_scalar(result).expr, self._type)


def _group_reduction(op: ir.SubgroupOp) -> Handler:
    name = f"group_{op}"
    return lambda b, /, value: _exchange(b, name, op, value, lambda x: _Group(b, op, x).reduce())


def _group_scan(b: Builder, /, value: Value) -> Value:
    return _exchange(b, "group_scan", "add", value, lambda part: _Group(b, "add", part).scan())


def _subgroup_reduction(op: ir.SubgroupOp) -> Handler:
    name = f"subgroup_{op}"
    return lambda b, /, value: _exchange(b, name, op, value, lambda x: _in_subgroup(b, op, x))


def _subgroup_scan(b: Builder, /, value: Value) -> Value:
    return _exchange(b, "subgroup_scan", "add", value, lambda part: _scan_lanes(b, part).expr)


def _shuffle(b: Builder, /, value: Value, lane: Value) -> Value:
    def shuffle(part: Scalar) -> ir.Expr:
        return _in_subgroup(b, "shuffle", part, conversions.integer(b, lane, "a lane"))

    return _exchange(b, "subgroup_shuffle", "shuffle", value, shuffle)


def _ballot(b: Builder, /, condition: Value) -> Value:
    group_size(b, "subgroup_ballot")
    target = b.variable(Type.U64, "ballot")
    b.meet(ir.Subgroup(target, "ballot", conversions.truth(b, condition)), "subgroup_ballot")
    return Scalar(target)


def _to_bits(b: Builder, /, value: Value) -> Value:
    return Scalar(flow.as_expr(b, lambda x: fold.bitcast(x.expr, Type.U64), value))


def _from_bits(b: Builder, /, bits: Value) -> Value:
    return weak(flow.as_expr(b, lambda x: fold.bitcast(x.expr, Type.F64), bits))


FUNCTIONS: dict[object, Handler] = {
    intrinsics.group_add: _group_reduction("add"),
    intrinsics.group_min: _group_reduction("min"),
    intrinsics.group_max: _group_reduction("max"),
    intrinsics.group_scan: _group_scan,
    intrinsics.subgroup_size: _subgroup_id("subgroup_size", "subgroup_size"),
    intrinsics.subgroup_lane: _subgroup_id("lane", "subgroup_lane"),
    intrinsics.subgroup_shuffle: _shuffle,
    intrinsics.subgroup_ballot: _ballot,
    intrinsics.subgroup_add: _subgroup_reduction("add"),
    intrinsics.subgroup_min: _subgroup_reduction("min"),
    intrinsics.subgroup_max: _subgroup_reduction("max"),
    intrinsics.subgroup_scan: _subgroup_scan,
    # As written, they would ask for an np.float64.
    groups.to_bits: _to_bits,
    groups.from_bits: _from_bits,
}
