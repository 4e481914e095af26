"""Reading and rewriting IR without naming every kind of node.

The functions here do name every kind, so that a new one fails the type check until each handles it.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import assert_never, cast

import attrs

from halden.compiler import ir
from halden.compiler.signature import Type

Rewrite = Callable[[ir.Expr], ir.Expr]
#: Most nodes are leaves, and one test for them is several times quicker than a `match`.
_LEAVES = (ir.Var, ir.Const, ir.Id)
_WITHOUT_BLOCKS = (
    ir.Assign, ir.Load, ir.Store, ir.Check, ir.Atomic, ir.Break, ir.Continue, ir.Return,
    ir.Barrier, ir.Subgroup, ir.Print, ir.HostCall, ir.MatrixMultiply, ir.AsyncCopy, ir.AwaitCopies,
)  # fmt: skip


def operands(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    """The expressions directly under `expr`."""
    if isinstance(expr, _LEAVES):
        return ()
    match expr:
        case ir.Binary() | ir.Compare():
            return expr.left, expr.right
        case ir.Unary() | ir.Cast() | ir.Bitcast():
            return (expr.value,)
        case ir.Select():
            return expr.condition, expr.then, expr.otherwise
        case ir.Math():
            return expr.args
        case ir.Wrap() | ir.InBounds():
            return expr.index, expr.extent
        case _:
            assert_never(expr)


def with_operands(expr: ir.Expr, new: Sequence[ir.Expr]) -> ir.Expr:
    """`expr` over other operands, or `expr` itself if they are the same objects."""
    old = operands(expr)
    if len(old) == len(new) and all(map(operator.is_, old, new)):
        return expr
    match expr:
        case ir.Binary():
            return ir.Binary(expr.op, new[0], new[1])
        case ir.Compare():
            return ir.Compare(expr.op, new[0], new[1])
        case ir.Unary():
            return ir.Unary(expr.op, new[0])
        case ir.Cast() | ir.Bitcast():
            return type(expr)(new[0], expr.type)
        case ir.Select():
            return ir.Select(new[0], new[1], new[2])
        case ir.Math():
            return ir.Math(expr.name, tuple(new))
        case ir.Wrap() | ir.InBounds():
            return type(expr)(new[0], new[1])
        case ir.Var() | ir.Const() | ir.Id():
            return expr
        case _:
            assert_never(expr)


def subexpressions(*roots: ir.Expr) -> Iterator[ir.Expr]:
    """The roots and all under them. An object that they share comes once."""
    seen: set[int] = set()
    stack = list(roots)
    while stack:
        expr = stack.pop()
        if id(expr) not in seen:
            seen.add(id(expr))
            yield expr
            stack.extend(operands(expr))


def rewrite(expr: ir.Expr, change: Rewrite) -> ir.Expr:
    """Applies `change` to every node, operands first."""
    done: dict[int, ir.Expr] = {}

    def visit(node: ir.Expr) -> ir.Expr:
        result = done.get(id(node))
        if result is None:
            under = operands(node)
            rebuilt = with_operands(node, [visit(each) for each in under]) if under else node
            result = done[id(node)] = change(rebuilt)
        return result

    return visit(expr)


def expressions(statement: ir.Statement) -> tuple[ir.Expr, ...]:
    """What the statement itself reads, with the address of global memory that it touches."""
    match statement:
        case ir.Assign():
            return (statement.value,)
        case ir.Load():
            return *_address(statement.memory), statement.offset
        case ir.Store():
            return *_address(statement.memory), statement.offset, statement.value
        case ir.Atomic():
            expected = () if statement.expected is None else (statement.expected,)
            return *_address(statement.memory), statement.offset, statement.value, *expected
        case ir.If():
            return (statement.condition,)
        case ir.For():
            return (statement.count,)
        case ir.Check():
            return statement.condition, *statement.values
        case ir.Print() | ir.HostCall():
            return statement.values
        case ir.Subgroup():
            lane = () if statement.lane is None else (statement.lane,)
            return statement.value, *lane
        case ir.MatrixMultiply():
            return statement.left.offset, statement.right.offset
        case ir.AsyncCopy():
            return statement.source.address, statement.offset, statement.present
        case ir.Loop() | ir.Break() | ir.Continue() | ir.Return() | ir.Barrier() | ir.AwaitCopies():
            return ()
        case _:
            assert_never(statement)


def _address(memory: ir.Memory) -> tuple[ir.Expr, ...]:
    return (memory.address,) if isinstance(memory, ir.Global) else ()


def map_expressions(statement: ir.Statement, change: Rewrite) -> ir.Statement:
    """The statement with `change` applied to each of its `expressions`, but not to its blocks.

    An address stays as it is unless `change` gives a variable for it.
    """
    s = statement
    match s:
        case ir.Assign():
            return ir.Assign(s.target, change(s.value))
        case ir.Load():
            return ir.Load(s.target, _map_memory(s.memory, change), change(s.offset))
        case ir.Store():
            return ir.Store(_map_memory(s.memory, change), change(s.offset), change(s.value))
        case ir.Atomic():
            memory = _map_memory(s.memory, change)
            expected = None if s.expected is None else change(s.expected)
            return ir.Atomic(s.target, s.op, memory, change(s.offset), change(s.value), expected)
        case ir.If():
            return ir.If(change(s.condition), s.then, s.otherwise)
        case ir.For():
            return ir.For(s.counter, change(s.count), s.body)
        case ir.Check():
            return ir.Check(change(s.condition), s.site, tuple(map(change, s.values)))
        case ir.Print() | ir.HostCall():
            return attrs.evolve(s, values=tuple(map(change, s.values)))
        case ir.Subgroup():
            lane = None if s.lane is None else change(s.lane)
            return ir.Subgroup(s.target, s.op, change(s.value), lane)
        case ir.MatrixMultiply():
            left, right = (attrs.evolve(m, offset=change(m.offset)) for m in (s.left, s.right))
            return attrs.evolve(s, left=left, right=right)
        case ir.AsyncCopy():
            source = cast("ir.Global", _map_memory(s.source, change))
            return ir.AsyncCopy(s.memory, change(s.offset), source, change(s.present))
        case ir.Loop() | ir.Break() | ir.Continue() | ir.Return() | ir.Barrier() | ir.AwaitCopies():
            return s
        case _:
            assert_never(s)


def _map_memory(memory: ir.Memory, change: Rewrite) -> ir.Memory:
    if isinstance(memory, ir.Global):
        address = change(memory.address)
        if address is not memory.address and isinstance(address, ir.Var):
            return ir.Global(address, memory.type, memory.system, memory.alignment)
    return memory


def target(statement: ir.Statement) -> ir.Var | None:
    """The variable that the statement itself assigns. A `For` assigns its counter."""
    match statement:
        case ir.Assign() | ir.Load() | ir.Atomic() | ir.Subgroup() | ir.HostCall():
            return statement.target
        case ir.For():
            return statement.counter
        case ir.Store() | ir.If() | ir.Loop() | ir.Check() | ir.Print():
            return None
        case ir.Break() | ir.Continue() | ir.Return() | ir.Barrier():
            return None
        case ir.MatrixMultiply() | ir.AsyncCopy() | ir.AwaitCopies():
            return None
        case _:
            assert_never(statement)


def memory(statement: ir.Statement) -> ir.Memory | None:
    """What the statement itself reads or writes, as its `effects` say."""
    effects, access = statement.effects, cast("ir.Load", statement)
    return access.memory if effects.reads or effects.writes else None


def with_target(statement: ir.Statement, variable: ir.Var) -> ir.Statement:
    """A statement that has a `target`, assigning `variable` instead."""
    match statement:
        case ir.Assign():
            return ir.Assign(variable, statement.value)
        case ir.Load() | ir.Atomic() | ir.Subgroup() | ir.HostCall():
            return attrs.evolve(statement, target=variable)
        case ir.For():
            return ir.For(variable, statement.count, statement.body)
        case _:
            raise TypeError(f"{type(statement).__name__} assigns nothing")


def blocks(statement: ir.Statement) -> tuple[ir.Block, ...]:
    """The blocks directly under the statement."""
    if isinstance(statement, _WITHOUT_BLOCKS):
        return ()
    if isinstance(statement, ir.If):
        return statement.then, statement.otherwise
    if isinstance(statement, ir.For | ir.Loop):
        return (statement.body,)
    assert_never(statement)


def map_blocks(statement: ir.Statement, change: Callable[[ir.Block], ir.Block]) -> ir.Statement:
    """The statement with `change` applied to each of its `blocks`."""
    if isinstance(statement, _WITHOUT_BLOCKS):
        return statement
    match statement:
        case ir.If():
            return ir.If(statement.condition, change(statement.then), change(statement.otherwise))
        case ir.For():
            return ir.For(statement.counter, statement.count, change(statement.body))
        case ir.Loop():
            return ir.Loop(change(statement.body))
        case _:
            assert_never(statement)


def statements(block: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """Every statement at any depth, in program order, each before those under it."""
    stack = list(reversed(block))
    while stack:
        statement = stack.pop()
        yield statement
        if not isinstance(statement, _WITHOUT_BLOCKS):
            for inner in reversed(blocks(statement)):
                stack += reversed(inner)


def contains(block: Sequence[ir.Statement], *kinds: type) -> bool:
    """Whether a statement of one of these classes occurs at any depth."""
    return any(isinstance(statement, kinds) for statement in statements(block))


def has_collective(block: Sequence[ir.Statement]) -> bool:
    """Whether a statement that all items of a group reach together occurs at any depth."""
    return any(statement.effects.collective for statement in statements(block))


def assigned(block: Sequence[ir.Statement]) -> list[ir.Var]:
    """The variables assigned at any depth, each once, in program order."""
    return list(dict.fromkeys(v for s in statements(block) if (v := target(s)) is not None))


def reads(block: Sequence[ir.Statement]) -> set[ir.Var | ir.Id]:
    """The variables and ids read at any depth."""
    return leaves(*(expr for s in statements(block) for expr in expressions(s)))


def leaves(*roots: ir.Expr) -> set[ir.Var | ir.Id]:
    """The variables and ids that the expressions read."""
    found: set[ir.Var | ir.Id] = set()
    seen: set[int] = set()
    stack = list(roots)
    while stack:
        expr = stack.pop()
        if isinstance(expr, _LEAVES):
            if not isinstance(expr, ir.Const):
                found.add(expr)
        elif id(expr) not in seen:
            seen.add(id(expr))
            stack += operands(expr)
    return found


def substitute(block: Sequence[ir.Statement], values: Mapping[ir.Expr, ir.Expr]) -> ir.Block:
    """Replaces variables and ids at any depth. An assigned variable must map to a variable."""

    def leaf(expr: ir.Expr) -> ir.Expr:
        return values.get(expr, expr) if isinstance(expr, ir.Var | ir.Id) else expr

    def visit(statement: ir.Statement) -> ir.Statement:
        statement = map_expressions(statement, lambda expr: rewrite(expr, leaf))
        old = target(statement)
        if old is not None and isinstance(new := values.get(old), ir.Var):
            statement = with_target(statement, new)
        return map_blocks(statement, lambda inner: tuple(map(visit, inner)))

    return tuple(map(visit, block))


class Names:
    """Makes variables whose names are new to a kernel."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._taken = {each.name for each in (*kernel.words, *assigned(kernel.body))}
        self._taken.update(each.name for each in kernel.scratch)
        self._count = 0

    def name(self, hint: str) -> str:
        """A new name that resembles `hint`, which is itself a valid name or a lower-case word."""
        stem = re.sub(r"[_0-9]+$", "", hint)
        while True:
            self._count += 1
            name = f"{stem}_{self._count}"
            if name not in self._taken:
                return name

    def fresh(self, type: Type, hint: str = "t") -> ir.Var:
        return ir.Var(self.name(hint), type)
