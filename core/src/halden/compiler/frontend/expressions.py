"""Translates Python expressions, in Python's order of evaluation."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

from halden.compiler import fold, ir
from halden.compiler.frontend import (
    attributes,
    calls,
    comparisons,
    conversions,
    flow,
    gathering,
    messages,
    objects,
    operators,
    sequences,
)
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.captured import constant
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal, unsupported
from halden.compiler.frontend.translator import Translator
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Partial,
    Range,
    Record,
    Scalar,
    Scope,
    Slice,
    Static,
    Tuple,
    Value,
    check_length,
    weak,
)
from halden.compiler.signature import Type

_CONVERSIONS: dict[int, messages.Conversion] = {-1: "", 115: "s", 114: "r", 97: "a"}


def translate(t: Translator, node: ast.expr) -> Value:
    b = t.builder
    match node:
        case ast.Constant():
            return constant(node.value)
        case ast.Name():
            return variable(t, node.id)
        case ast.Attribute():
            return attributes.attribute(b, t.value(node.value), node.attr)
        case ast.Subscript():
            container = t.value(node.value)
            return subscript(b, container, key(t, container, node.slice))
        case ast.Slice():
            ends = (node.lower, node.upper, node.step)
            return Slice(*(NONE if end is None else t.value(end) for end in ends))
        case ast.Tuple():
            return Tuple(items(t, node.elts))
        case ast.BinOp():
            ufunc = operators.BINARY[type(node.op)]
            return operators.binary(b, ufunc, t.value(node.left), t.value(node.right))
        case ast.UnaryOp(ast.Not()):
            return weak(fold.negation(t.condition(node.operand)))
        case ast.UnaryOp():
            return operators.unary(b, operators.UNARY[type(node.op)], t.value(node.operand))
        case ast.BoolOp():
            return _short_circuit(t, isinstance(node.op, ast.And), node.values)
        case ast.Compare():
            return _comparisons(t, t.value(node.left), node.ops, node.comparators)
        case ast.IfExp(test, body, orelse):
            return flow.branch(b, t.condition(test), lambda: t.value(body), lambda: t.value(orelse))
        case ast.NamedExpr():
            t.assign(node.target, t.value(node.value))
            return variable(t, node.target.id)
        case ast.Call():
            return calls.call(t, node)
        case ast.Lambda():
            return calls.closure(t, node)
        case ast.JoinedStr():
            return messages.concatenate(*map(t.value, node.values))
        case ast.FormattedValue():
            value = t.value(node.value)
            spec = t.value(node.format_spec) if node.format_spec else Static("")
            if not isinstance(spec, Static):
                raise Refusal("a format specification must be known when the kernel is compiled")
            conversion = _CONVERSIONS[node.conversion]
            return messages.text(messages.formatted(b, value, conversion, spec.value))
    raise unsupported(node)


def key(t: Translator, container: Value, node: ast.expr) -> Value:
    """What stands in square brackets. After an array, a list there is an array of indices."""
    if not isinstance(container, Array):
        return t.value(node)
    if isinstance(node, ast.List):
        return Tuple((t.sequence(node),))
    if isinstance(node, ast.Tuple) and any(isinstance(each, ast.List) for each in node.elts):
        return Tuple(tuple(map(t.sequence, node.elts)))
    return t.value(node)


def subscript(b: Builder, container: Value, index: Value) -> Value:
    if isinstance(container, Array) and gathering.applies(container, index):
        return gathering.gather(b, container, index)
    return sequences.subscript(b, container, index)


def condition(t: Translator, node: ast.expr) -> ir.Expr:
    """The truth of an expression, whose operands then need no common form."""
    b = t.builder
    if not isinstance(node, ast.BoolOp):
        return conversions.truth(b, t.value(node))
    result = t.condition(node.values[0])
    decided = Scalar(fold.const(isinstance(node.op, ast.Or), result.type))
    for operand in node.values[1:]:
        undecided = result if isinstance(node.op, ast.And) else fold.negation(result)

        def following(operand: ast.expr = operand) -> Value:
            return Scalar(t.condition(operand))

        result = conversions.truth(b, flow.branch(b, undecided, following, lambda: decided))
    return result


def items(t: Translator, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
    found: list[Value] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            spread = node.value
            lazy = calls.collect(t, spread) if isinstance(spread, ast.GeneratorExp) else None
            found += sequences.items_of(t.builder, lazy or t.sequence(spread))
        else:
            found.append(t.value(node))
    check_length(len(found))
    return tuple(found)


def variable(t: Translator, name: str) -> Value:
    b = t.builder
    scope: Scope | None = b.scope
    while scope is not None and name not in scope.analysis.local:
        scope = scope.enclosing
    if scope is None:
        return objects.usable(b.captures.variable(b.scope.function, name), name)
    if scope.finished:
        raise Refusal(
            f"'{name}' belongs to a call of {scope.name}() that returned along several paths",
            "pass it as an argument, or give that function one `return`",
        )
    value = scope.variables.get(name)
    if value is None:
        # A loop's first pass has not yet seen what a later round may have assigned.
        if any(name in loop.carried for loop in scope.loops):
            t.fail_unbound(name, fold.FALSE)
        raise Refusal(f"'{name}' is read before it is assigned", "give it a value first")
    if isinstance(value, Partial):
        t.fail_unbound(name, value.bound)
        value = value.value
    return objects.usable(value, name)


def _short_circuit(t: Translator, is_and: bool, operands: Sequence[ast.expr]) -> Value:
    b = t.builder
    if len(operands) == 1:
        return t.value(operands[0])
    first = b.keep(t.value(operands[0]))
    arms = [lambda: _short_circuit(t, is_and, operands[1:]), lambda: first]
    return flow.branch(b, conversions.truth(b, first), *(arms if is_and else reversed(arms)))


def _comparisons(
    t: Translator, left: Value, ops: Sequence[ast.cmpop], operands: Sequence[ast.expr]
) -> Value:
    b = t.builder
    node = operands[0]
    if isinstance(node, ast.List | ast.Set) and isinstance(ops[0], ast.In | ast.NotIn):
        right: Value = Tuple(items(t, node.elts))
    else:
        right = t.value(node)
    if len(ops) == 1:
        return _comparison(t, ops[0], left, right)
    right = b.keep(right)
    result = b.keep(_comparison(t, ops[0], left, right))
    return flow.branch(
        b,
        conversions.truth(b, result),
        lambda: _comparisons(t, right, ops[1:], operands[1:]),
        lambda: result,
    )


def _comparison(t: Translator, op: ast.cmpop, left: Value, right: Value) -> Value:
    b = t.builder
    if type(op) in comparisons.COMPARISONS:
        return comparisons.compare(b, comparisons.COMPARISONS[type(op)], left, right)
    if isinstance(op, ast.Is | ast.IsNot):
        holds = comparisons.identical(b, left, right)
    elif own := objects.call_special(b, right, "__contains__", left):
        holds = conversions.truth(b, own)
    elif isinstance(right, Record) and right.cls is dict:
        holds = fold.const(messages.constant_string(left) in right.names, Type.BOOL)
    elif isinstance(right, Tuple):
        sought = b.keep(left)
        tests = [functools.partial(comparisons.same_item, b, item, sought) for item in right.items]
        holds = flow.first_true(b, tests)
    elif isinstance(right, Array | Range):
        raise Refusal(
            f"`in` takes a tuple in a kernel, not {describe(right)}",
            "write any(v == item for item in items), or low <= v < high",
        )
    else:
        raise unexpected(right, "a tuple after `in`")
    return weak(holds if isinstance(op, ast.Is | ast.In) else fold.negation(holds))
