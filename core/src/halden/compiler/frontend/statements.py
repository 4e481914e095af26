"""Translates Python statements, and holds the state of one translation."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import FunctionType

import attrs

from halden.compiler import fold, ir
from halden.compiler.frontend import (
    assignment,
    attributes,
    calls,
    expressions,
    flow,
    gathering,
    loops,
    messages,
    objects,
    operators,
    sequences,
    values,
)
from halden.compiler.frontend.builder import Builder, PathEnded, Position
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal, unsupported
from halden.compiler.frontend.source import Definition, Source
from halden.compiler.frontend.values import (
    NONE,
    UNNAMED,
    Array,
    Scalar,
    Static,
    Tuple,
    Value,
    is_none,
)

#: Every so many levels of a Python expression get a variable, so that IR trees stay shallow.
_TREE_LEVELS = 6


class KernelTranslator:
    """Implements `translator.Translator`, which describes the public methods."""

    def __init__(self, builder: Builder, kernel: FunctionType) -> None:
        self.builder = builder
        self.kernel = kernel
        self.sources: dict[FunctionType, Source] = {kernel: builder.scope.source}
        builder.call = functools.partial(calls.apply, self)

    @contextlib.contextmanager
    def at(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        b = self.builder
        outer = b.position
        b.position = Position(outer.scope, node, outer.caller)
        b.step()
        yield
        b.position = outer

    def value(self, node: ast.expr) -> Value:
        b = self.builder
        outer = b.position
        b.position = Position(outer.scope, node, outer.caller, outer.depth + 1)
        b.step()
        result = expressions.translate(self, node)
        if not isinstance(node, ast.Name):  # What computes with a variable is to blame.
            b.note_float64(result)
        if isinstance(result, Scalar) and b.position.depth % _TREE_LEVELS == 0:
            result = b.share(result)
        b.position = outer
        return result

    def condition(self, node: ast.expr) -> ir.Expr:
        with self.at(node):
            return expressions.condition(self, node)

    def items(self, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
        return expressions.items(self, nodes)

    def sequence(self, node: ast.expr) -> Value:
        if not isinstance(node, ast.List | ast.ListComp):
            return self.value(node)
        with self.at(node):
            if isinstance(node, ast.ListComp):
                return calls.collect(self, node)
            return Tuple(self.items(node.elts))

    def body(self, function: Definition) -> None:
        if isinstance(function, ast.Lambda):
            self._return(self.value(function.body))
        else:
            self.block(function.body)

    def block(self, body: Sequence[ast.stmt]) -> Value:
        for node in body:
            with self.at(node):
                self._statement(node)
        return NONE

    def if_else(self, test: ir.Expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        flow.branch(self.builder, test, lambda: self.block(body), lambda: self.block(orelse))

    def _statement(self, node: ast.stmt) -> None:
        b = self.builder
        match node:
            case ast.Expr():
                self.value(node.value)
            case ast.Assign():
                kept = any(isinstance(target, ast.Name | ast.Attribute) for target in node.targets)
                value = self.value(node.value) if kept else self.sequence(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign():
                if node.value:
                    self.assign(node.target, self.value(node.value))
            case ast.AugAssign():
                self._update(node)
            case ast.If():
                self.if_else(self.condition(node.test), node.body, node.orelse)
            case ast.For():
                loops.for_loop(self, node)
            case ast.While():
                loops.while_loop(self, node)
            case ast.Break():
                loops.leave(b, ir.Break())
            case ast.Continue():
                loops.leave(b, ir.Continue())
            case ast.Return():
                self._return(self.value(node.value) if node.value else NONE)
            case ast.Assert():
                self._assert(node)
            case ast.Raise(ast.expr() as error, None):
                self._raise(error)
            case ast.FunctionDef():
                b.scope.variables[node.name] = calls.closure(self, node)
            case ast.Pass():
                pass
            case _:
                raise unsupported(node)

    def assign(self, target: ast.expr, value: Value) -> None:
        b = self.builder
        with self.at(target):
            match target:
                case ast.Name():
                    if isinstance(value, Array) and value.name in UNNAMED:
                        value = attrs.evolve(value, name=target.id)
                    b.scope.variables[target.id] = b.keep(value, target.id)
                case ast.Subscript():
                    array = self.value(target.value)
                    assignment.assign(b, array, expressions.key(self, array, target.slice), value)
                case ast.Tuple() | ast.List():
                    self._unpack(target.elts, value)
                case _:
                    assert isinstance(target, ast.Attribute)
                    objects.set_attribute(b, self.value(target.value), target.attr, value)

    def _unpack(self, targets: list[ast.expr], value: Value) -> None:
        if any(isinstance(target, ast.Starred) for target in targets):
            raise Refusal("a starred target makes a list, and a kernel has none", "slice the tuple")
        items = sequences.items_of(self.builder, value, len(targets))
        if len(items) != len(targets):
            raise Refusal(f"expected {len(targets)} values to unpack, but got {len(items)}")
        for target, item in zip(targets, items, strict=True):
            self.assign(target, item)

    def _update(self, node: ast.AugAssign) -> None:
        b, ufunc, target = self.builder, operators.BINARY[type(node.op)], node.target

        def updated(old: Value) -> Value:
            return operators.in_place(b, ufunc, old, self.value(node.value))

        if isinstance(target, ast.Name):
            self.assign(target, updated(self.value(target)))
        elif isinstance(target, ast.Attribute):
            with self.at(target):
                owner = self.value(target.value)
                old = b.keep(attributes.attribute(b, owner, target.attr))
            objects.set_attribute(b, owner, target.attr, updated(old))
        else:
            with self.at(target):
                owner = self.value(target.value)
                key = b.keep(expressions.key(self, owner, target.slice))
                place = None
                if isinstance(owner, Array) and not gathering.applies(owner, key):
                    place = sequences.view(b, owner, key)
                    old = sequences.read(b, owner, key, place)
                else:
                    old = expressions.subscript(b, owner, key)
            if place is None:
                assignment.assign(b, owner, key, updated(old))
            elif (new := updated(old)) is not old:
                assignment.store(b, place, new)

    def _return(self, value: Value) -> None:
        b, scope = self.builder, self.builder.scope
        if scope.returned is None:
            if not is_none(value):
                raise Refusal(
                    f"a kernel returns nothing, but this returns {describe(value)}",
                    "write results to an array argument",
                )
            b.may_have_returned = True
            b.emit(ir.Return())
            raise PathEnded
        # The caller may loop over an iterator, but cannot keep it either.
        kept = value if isinstance(value, values.Iterator) else b.keep(value, scope.name)
        scope.returns.append(b.edge(kept))
        b.emit(ir.Assign(scope.returned, fold.TRUE))
        if scope.loops:
            b.emit(ir.Break())
        raise PathEnded

    def _assert(self, node: ast.Assert) -> None:
        def fail() -> Value:
            message = self.value(node.msg) if node.msg else Static("assertion failed")
            messages.fail(self.builder, AssertionError, [message])
            raise PathEnded

        # Under `python -O` the live function has no asserts either.
        if __debug__:
            flow.branch(self.builder, self.condition(node.test), lambda: NONE, fail)

    def _raise(self, node: ast.expr) -> None:
        kind = self.value(node.func if isinstance(node, ast.Call) else node)
        exception = kind.value if isinstance(kind, Static) else None
        if not isinstance(exception, type) or not issubclass(exception, BaseException):
            raise unexpected(kind, "an exception class")
        if isinstance(node, ast.Call) and node.keywords:
            raise Refusal("an exception takes no keywords in a kernel", "give it one message")
        args = self.items(node.args) if isinstance(node, ast.Call) else ()
        messages.fail(self.builder, exception, args)
        raise PathEnded

    def fail_unbound(self, name: str, bound: ir.Expr) -> None:
        message = f"cannot access local variable '{name}' where it is not associated with a value"
        self.builder.check(bound, UnboundLocalError, message)
        if bound == fold.FALSE:
            raise PathEnded
