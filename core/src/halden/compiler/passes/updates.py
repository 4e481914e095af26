"""Finds the atomic updates of an `over=` kernel that may be combined and applied later.

Items run in any order, and an atomic orders no other access. So if no item uses an update's old
value, and nothing else in the kernel touches its element, nobody can tell when it is applied. Any
two arrays may overlap, so the second condition is a test of their addresses at run time.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import attrs

from halden.compiler import ir, walk
from halden.compiler.passes.shorthand import (
    add,
    all_of,
    binary,
    bits,
    cast,
    combine,
    compare,
    i64,
    mul,
    sub,
)
from halden.compiler.passes.values import type_span
from halden.compiler.signature import ArrayType, Type

#: Each accumulator costs registers, and each that is not `single` costs a table and much code.
_MAX_SINGLE, _MAX_TABLES, _MAX_TABLE_UPDATES = 32, 4, 8
#: The most operators in an offset that is worked out from the words alone.
_MAX_OFFSET_SIZE = 64
_OPS = ("add", "min", "max", "and", "or", "xor")
_Access = ir.Load | ir.Store | ir.Atomic


@attrs.frozen(eq=False)
class Accumulator:
    """The updates of one array by one operator. Its expressions are lowered, and read only words.

    - `memory`, `op`: those of the updates.
    - `single`: whether all of them go to the one element at `first`.
    - `first`, `count`: the run of offsets that they may go to. Some may lie in gaps of a view, so
      only an element that was updated may be touched.
    - `allowed`: a bool. Where it is false, each update must be applied at once.
    """

    memory: ir.Global
    op: ir.AtomicOp
    single: bool
    first: ir.Expr
    count: ir.Expr
    allowed: ir.Expr

    @property
    def identity(self) -> ir.Const:
        """The value that changes nothing. For a float sum that is -0.0, since -0.0 + 0.0 is 0.0."""
        kind = self.memory.type
        if kind.is_float:
            return ir.Const({"min": math.inf, "max": -math.inf}.get(self.op, -0.0), kind)
        low, high = type_span(kind)
        ones = -1 if kind.is_signed else high
        return ir.Const({"min": high, "max": low, "and": ones}.get(self.op, 0), kind)

    def combine(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        """The value of one update that does what two do. A nan wins "min" and "max"."""
        if self.op in ("min", "max") and a.type.is_float:
            better = compare("lt" if self.op == "min" else "gt", b, a)
            return ir.Select(binary("or", better, compare("ne", b, b)), b, a)
        assert self.op not in ("exchange", "cas", "load")
        return binary(self.op, a, b)

    def matters(self, total: ir.Expr) -> ir.Expr:
        """Whether `total` is not the identity."""
        return compare("ne", bits(total), bits(self.identity))


def mark_updates(kernel: ir.Kernel) -> tuple[ir.Kernel, dict[ir.Memory, Accumulator]]:
    """The kernel with such updates marked, and the accumulator that each mark stands for.

    A marked update is an atomic "add" to a memory that exists only as a key of the result. Passes
    carry it along like any other, and the caller must replace it afterwards.
    """
    statements = list(walk.statements(kernel.body))
    has_atomics = any(isinstance(each, ir.Atomic) for each in statements)
    if kernel.info.group_size is not None or not has_atomics or _may_wait(statements):
        return kernel, {}
    offsets, used = _Offsets(kernel, statements), walk.reads(kernel.body)
    accesses = [
        cast("_Access", each) for each in statements if isinstance(walk.memory(each), ir.Global)
    ]
    arrays = dict(_arrays(kernel))
    if any(_global(each).address not in arrays for each in accesses):
        return kernel, {}

    def operator(access: _Access) -> tuple[ir.AtomicOp, Type] | None:
        """Updates with equal operators can be applied in any order, even to one element."""
        if isinstance(access, ir.Atomic) and access.op in _OPS and access.target not in used:
            return access.op, access.memory.type
        return None

    updates: dict[tuple[ir.Global, ir.AtomicOp, ir.Expr | None], list[_Access]] = {}
    for access in accesses:
        if (own := operator(access)) and not offsets.is_own(access):
            key = _global(access), own[0], offsets.fixed(access.offset)
            updates.setdefault(key, []).append(access)

    accumulators: dict[ir.Memory, Accumulator] = {}
    marks: dict[int, ir.Memory] = {}
    room = {True: _MAX_SINGLE, False: _MAX_TABLES}
    for (memory, op, offset), members in updates.items():
        single = offset is not None
        if not room[single] or (not single and len(members) > _MAX_TABLE_UPDATES):
            continue
        others = dict.fromkeys(
            (_global(each), offsets.fixed(each.offset))
            for each in accesses
            if operator(each) != (op, memory.type)
        )
        allowed = _apart(memory, offset, list(others), arrays)
        if allowed is None:
            continue
        room[single] -= 1
        first, count = _elements(arrays[memory.address], memory.type)
        if offset is not None:
            first, count = offset, i64(1)
        mark = ir.Scratch(f"mark_{len(accumulators)}", memory.type, 0, "shared")
        accumulators[mark] = Accumulator(memory, op, single, first, count, allowed)
        marks.update(dict.fromkeys(map(id, members), mark))

    def marked(block: ir.Block) -> ir.Block:
        return tuple(
            attrs.evolve(each, op="add", memory=marks[id(each)])
            if isinstance(each, ir.Atomic) and id(each) in marks
            else walk.map_blocks(each, marked)
            for each in block
        )

    return attrs.evolve(kernel, body=marked(kernel.body)), accumulators


def _global(access: _Access) -> ir.Global:
    assert isinstance(access.memory, ir.Global)
    return access.memory


def _may_wait(statements: Sequence[ir.Statement]) -> bool:
    """Whether an item may wait for the host or for another item, which must then not be held up."""
    for statement in statements:
        if isinstance(statement, ir.HostCall):
            return True
        if isinstance(statement, ir.Loop):
            seen = walk.reads(statement.body)
            inside = walk.statements(statement.body)
            if any(isinstance(each, ir.Atomic) and each.target in seen for each in inside):
                return True
    return False


class _Offsets:
    """Tells how an offset depends on the work item."""

    def __init__(self, kernel: ir.Kernel, statements: Sequence[ir.Statement]) -> None:
        self._ids = frozenset(ir.Id("global", axis) for axis in range(kernel.info.rank))
        #: What is computed from words alone, with its size as a tree.
        self._fixed: dict[ir.Expr, tuple[ir.Expr, int]] = {w: (w, 1) for w in kernel.words}
        #: Sums of multiples of ids, with those ids.
        self._sums: dict[ir.Expr, frozenset[ir.Id]] = {}
        self._repeated: set[int] = set()
        assignments = Counter(map(walk.target, statements))
        for each in statements:
            if isinstance(each, ir.Assign) and assignments[each.target] == 1:
                if found := self._inlined(each.value):
                    self._fixed[each.target] = found
                elif ids := self._summed(each.value):
                    self._sums[each.target] = ids
            elif isinstance(each, ir.For | ir.Loop) and id(each) not in self._repeated:
                self._repeated.update(map(id, walk.statements(each.body)))

    def fixed(self, offset: ir.Expr) -> ir.Expr | None:
        """The offset in terms of the words, if every item has the same."""
        found = self._inlined(offset)
        return found[0] if found else None

    def is_own(self, access: _Access) -> bool:
        """Whether each item goes once to an element of its own, so that nothing would combine."""
        return id(access) not in self._repeated and self._summed(access.offset) == self._ids

    def _inlined(self, expr: ir.Expr) -> tuple[ir.Expr, int] | None:
        match expr:
            case ir.Const():
                return expr, 1
            case ir.Var():
                return self._fixed.get(expr)
            # These are not lowered, or are defined only after a check.
            case ir.Id() | ir.Math() | ir.InBounds():
                return None
            case ir.Binary("div" | "rem" | "floordiv" | "mod" | "shl" | "shr"):
                return None
        parts, size = [], 1
        for operand in walk.operands(expr):
            if not (found := self._inlined(operand)):
                return None
            parts.append(found[0])
            size += found[1]
        if size > _MAX_OFFSET_SIZE:
            return None
        if isinstance(expr, ir.Wrap):
            index, extent = parts
            return ir.Select(compare("lt", index, 0), add(index, extent), index), 3 * size
        return walk.with_operands(expr, parts), size

    def _summed(self, expr: ir.Expr) -> frozenset[ir.Id] | None:
        match expr:
            case ir.Id():
                return frozenset({expr})
            case ir.Var() if expr in self._sums:
                return self._sums[expr]
            case ir.Wrap(index):
                return self._summed(index)
            case ir.Binary("add" | "sub" | "mul", left, right):
                a, b = self._summed(left), self._summed(right)
                if a is None or b is None or (expr.op == "mul" and a and b):
                    return None
                return a | b
        return frozenset() if self._inlined(expr) else None


@attrs.frozen
class _Span:
    """The bytes from `start` up to `stop`, counted from an array's address."""

    start: ir.Expr
    stop: ir.Expr


def _arrays(kernel: ir.Kernel) -> Iterator[tuple[ir.Var, _Span]]:
    """The address of each array argument, and what `KernelInfo.spans` gives for it."""
    for parameter, first in zip(kernel.info.parameters, kernel.info.first_words, strict=True):
        kind = parameter.type
        if not isinstance(kind, ArrayType):
            continue
        address, *rest = kernel.words[first : first + len(kind.word_types)]
        shape, strides = rest[: kind.ndim], rest[kind.ndim :]
        start: ir.Expr = i64(0)
        stop = combine("mul", [i64(1), *shape[len(strides) :]])
        for extent, stride in zip(shape, strides, strict=False):
            reach = mul(stride, sub(extent, 1))
            start, stop = add(start, binary("min", reach, 0)), add(stop, binary("max", reach, 0))
        yield address, _Span(mul(start, kind.type.size), mul(stop, kind.type.size))


def _elements(span: _Span, kind: Type) -> tuple[ir.Expr, ir.Expr]:
    shift = kind.size.bit_length() - 1
    return binary("shr", span.start, shift), binary("shr", sub(span.stop, span.start), shift)


def _apart(
    memory: ir.Global,
    offset: ir.Expr | None,
    others: Sequence[tuple[ir.Global, ir.Expr | None]],
    arrays: dict[ir.Var, _Span],
) -> ir.Expr | None:
    """Whether an element, or without an offset a whole array, overlaps none of the others.

    It is None if there is no hope of that.
    """

    def span(array: ir.Global, at: ir.Expr | None) -> _Span:
        if at is None:
            return arrays[array.address]
        return _Span(mul(at, array.type.size), mul(add(at, 1), array.type.size))

    own = span(memory, offset)
    tests: dict[ir.Expr, None] = {}
    for other, at in others:
        if other.address != memory.address:
            distance = cast(sub(other.address, memory.address), Type.I64)
            whole = arrays[other.address]
            theirs = _Span(add(distance, whole.start), add(distance, whole.stop))
        elif offset is None or at is None or (other, at) == (memory, offset):
            return None
        else:
            theirs = span(other, at)
        before, after = compare("le", own.stop, theirs.start), compare("le", theirs.stop, own.start)
        tests[binary("or", before, after)] = None
    return all_of(list(tests))
