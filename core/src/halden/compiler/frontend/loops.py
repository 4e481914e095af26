"""Translates loops.

A variable that a loop carries needs one form at the loop's top, which depends on the body, which
depends on that form. So the body is translated again until the forms settle: once or twice for
nearly every loop.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

from halden.compiler import fold, ir
from halden.compiler.frontend import assignment, flow, forms, iteration, liveness, sequences
from halden.compiler.frontend.blocks import Block, Repeat
from halden.compiler.frontend.builder import Builder, PathEnded
from halden.compiler.frontend.forms import Form
from halden.compiler.frontend.generators import UnrolledFor
from halden.compiler.frontend.translator import Translator
from halden.compiler.frontend.values import NONE, Edge, Heap, Instance, Iterator, LoopExits, Value

#: Until then each pass starts afresh, so that types which only an earlier guess had drop out.
#: After it forms only grow, so they must settle.
_FRESH_PASSES = 6
#: What a loop may carry: a variable, or an attribute of an object.
_Key: TypeAlias = str | tuple[Instance, str]


@attrs.frozen
class _Carried:
    """The variables that hold the leaves of one carried variable or attribute."""

    form: Form
    leaves: tuple[ir.Var, ...]

    def value(self) -> Value | None:
        return forms.build(self.form, iter(self.leaves))


def leave(b: Builder, jump: ir.Break | ir.Continue) -> None:
    exits = b.scope.loops[-1]
    (exits.breaks if isinstance(jump, ir.Break) else exits.continues).append(b.edge())
    b.emit(jump)
    raise PathEnded


def for_loop(t: Translator, node: ast.For) -> None:
    b = t.builder
    iterable = t.sequence(node.iter)
    with t.at(node.iter):
        source = sequences.iterator(b, iterable)
        count = sequences.constant_length(source) if _unrolls(node, source) else None
    if count is not None:
        for number in range(count):
            t.assign(node.target, source.item(fold.index(number)))
            t.block(node.body)
        t.block(node.orelse)
        return

    counter = b.variable(sequences.ZERO.type, "round")

    def body() -> Value:
        # The copy may outlive the loop, which the counter may not.
        t.assign(node.target, source.item(b.copy(counter, ast.unparse(node.target))))
        t.block(node.body)
        return NONE

    names = b.scope.analysis.loops[node]
    returns = len(b.scope.returns)
    # A `For` has no place for what happens when it runs out, so every exit uses the top's leaves.
    block, carried, exits = _settle(b, names, names.at_top | names.after, body, breaks_too=True)
    completed = _track_completion(b, node, exits.breaks)
    b.emit(Repeat(block, (counter, source.count)))
    b.scope.variables = _at_top(b.scope.variables, names, carried)
    b.heap = _heap_at_top(b.heap, carried)
    _finish(t, node, returns, completed)


def _unrolls(loop: ast.For, source: Iterator) -> bool:
    """A loop over a tuple is unrolled, since its items may be of any kind, unless it jumps."""
    if isinstance(loop, UnrolledFor) or source.count == sequences.ZERO:
        return True
    statements = list(loop.body)
    for node in statements:
        if isinstance(node, ast.Break | ast.Continue):
            return False
        if isinstance(node, ast.If):
            statements += node.body
        if isinstance(node, ast.If | ast.For | ast.While):
            statements += node.orelse
    return source.mixed and isinstance(source.count, ir.Const)


def while_loop(t: Translator, node: ast.While) -> None:
    b = t.builder
    exhausted: list[Edge] = []

    def stop() -> Value:
        exhausted.append(b.edge())
        b.emit(ir.Break())
        raise PathEnded

    def body() -> Value:
        exhausted.clear()
        flow.branch(b, t.condition(node.test), lambda: NONE, stop)
        t.block(node.body)
        return NONE

    names = b.scope.analysis.loops[node]
    returns = len(b.scope.returns)
    block, _, exits = _settle(b, names, names.at_top, body, breaks_too=False)
    completed = _track_completion(b, node, exits.breaks) if exhausted else fold.FALSE
    b.emit(Repeat(block, None))
    edges = exhausted + exits.breaks
    if not edges:
        if len(b.scope.returns) > returns and b.scope.loops:
            b.emit(ir.Break())
        raise PathEnded
    unchanged = _at_top(b.scope.variables, names, {})
    b.scope.variables = unchanged | flow.join_variables(b, edges, sorted(names.after))
    b.heap = flow.join_heaps(b, edges)
    _finish(t, node, returns, completed)


def _track_completion(b: Builder, node: ast.For | ast.While, breaks: list[Edge]) -> ir.Expr:
    """Whether the loop's `else` is to run."""
    if not node.orelse or not breaks:
        return fold.TRUE
    completed = b.copy(fold.TRUE, "completed")
    for edge in breaks:
        edge.tail.items.append(ir.Assign(completed, fold.FALSE))
    return completed


def _finish(t: Translator, node: ast.For | ast.While, returns: int, completed: ir.Expr) -> None:
    if len(t.builder.scope.returns) > returns:
        flow.skip_if_returned(t.builder)
    if node.orelse:
        t.if_else(completed, node.orelse, [])


def _at_top(
    before: Mapping[str, Value], names: liveness.LoopNames, carried: Mapping[_Key, _Carried]
) -> dict[str, Value]:
    variables = {name: value for name, value in before.items() if name not in names.assigned}
    return variables | {
        key: value for key, c in carried.items() if isinstance(key, str) and (value := c.value())
    }


def _heap_at_top(before: Heap, carried: Mapping[_Key, _Carried]) -> Heap:
    changed = {
        key: value for key, c in carried.items() if isinstance(key, tuple) and (value := c.value())
    }
    return {**before, **changed} if changed else before


def _changed_attributes(top: Heap, edges: list[Edge]) -> list[tuple[Instance, str]]:
    """Those that the body sets, of the objects that are older than the loop."""
    heaps = [edge.heap for edge in edges if edge.heap is not top]
    older = {owner for owner, _ in top} if heaps else set()
    return [
        key
        for heap in heaps
        for key, value in heap.items()
        if key[0] in older and value is not top.get(key)
    ]


def _held(edge: Edge, key: _Key) -> Value | None:
    return edge.variables.get(key) if isinstance(key, str) else edge.heap.get(key)


def _form_at(b: Builder, edge: Edge, key: _Key, older: set[ir.Scratch]) -> Form:
    return forms.outliving(b, forms.form_of(b, _held(edge, key)), older)


def _hint(key: _Key) -> str:
    return key if isinstance(key, str) else key[1]


def _settle(
    b: Builder,
    names: liveness.LoopNames,
    live: liveness.Names,
    body: Callable[[], Value],
    breaks_too: bool,
) -> tuple[Block, dict[_Key, _Carried], LoopExits]:
    """Translates a loop's body, and emits the assignments that enter the loop."""
    scope, before, heap = b.scope, b.scope.variables, b.heap
    returns = len(scope.returns)
    older = set(b.notes.values)
    entry: dict[_Key, Form] = {name: forms.form_of(b, before.get(name)) for name in sorted(live)}
    # Otherwise each pass over an outer loop would take two over this one.
    known = [key for key in b.loop_attributes.get(id(names), ()) if key in heap]
    entry |= {key: forms.form_of(b, heap[key]) for key in known}
    guess = dict(entry)
    for passes in itertools.count(1):
        carried = {
            key: _Carried(
                forms.with_memory(b, form),
                tuple(b.variable(t, _hint(key)) for t in forms.leaf_types(form)),
            )
            for key, form in guess.items()
        }
        block, exits = Block(b.block), LoopExits(live)
        del scope.returns[returns:]
        scope.loops.append(exits)
        scope.variables = _at_top(before, names, carried)
        top = b.heap = _heap_at_top(heap, carried)
        last = flow.follow(b, block, body)
        scope.loops.pop()
        scope.variables, b.heap = before, heap
        edges = exits.continues + ([last] if last else []) + (exits.breaks if breaks_too else [])
        entry |= {key: forms.form_of(b, heap.get(key)) for key in _changed_attributes(top, edges)}
        start = entry if passes < _FRESH_PASSES else entry | guess
        settled = {
            key: forms.common(b, [form, *(_form_at(b, edge, key, older) for edge in edges)])
            for key, form in start.items()
        }
        if settled == guess:
            break
        guess = settled
    b.loop_attributes[id(names)] = [key for key in entry if isinstance(key, tuple)]
    entering = b.edge()
    for key, each in carried.items():
        for place, source in forms.copies(each.form, _held(entering, key)):
            if source is None:  # Its memory must last from here on.
                with iteration.inside(b, entering.tail):
                    assignment.clear(b, place)
    for edge in (entering, *edges):
        _carry(b, edge, carried)
    return block, carried, exits


def _carry(b: Builder, edge: Edge, carried: Mapping[_Key, _Carried]) -> None:
    """Assigns all leaves at once: one's new value may be another's old one."""
    targets = {leaf for each in carried.values() for leaf in each.leaves}
    assignments = []
    for key, each in carried.items():
        exprs = flow.leaves_at(b, edge.tail, each.form, _held(edge, key))
        for target, leaf in zip(each.leaves, exprs, strict=True):
            expr = leaf or fold.const(0, target.type)
            if expr == target:
                continue
            if expr in targets or not isinstance(expr, ir.Var | ir.Const):
                saved = b.variable(target.type, _hint(key))
                edge.tail.items.append(ir.Assign(saved, expr))
                expr = saved
            assignments.append(ir.Assign(target, expr))
    copies = [x for key, c in carried.items() for x in forms.copies(c.form, _held(edge, key))]
    flow.copy_at(b, edge.tail, copies)
    edge.tail.items += assignments
