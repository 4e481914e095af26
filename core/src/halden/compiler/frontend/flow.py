"""Splitting the path being translated, and joining paths again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import attrs

from halden.compiler import fold, ir
from halden.compiler.frontend import elements, forms, iteration
from halden.compiler.frontend.blocks import Block, Branch, is_pure
from halden.compiler.frontend.builder import Builder, PathEnded
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.values import (
    FLOATS,
    Array,
    Complex,
    Edge,
    Either,
    Heap,
    Kind,
    Scalar,
    Value,
    options_of,
    tag_of,
)

Arm = Callable[[], Value]
_JOINED = "which array a variable holds depends on the path taken"


def follow(b: Builder, block: Block, arm: Arm) -> Edge | None:
    """Translates `arm` into `block`, with a copy of the variables. None if it jumps away."""
    outer, position, variables, heap = b.block, b.position, b.scope.variables, b.heap
    b.block, b.scope.variables = block, dict(variables)
    try:
        edge: Edge | None = b.edge(arm())
    except PathEnded:
        edge = None
    b.block, b.position, b.heap = outer, position, heap
    b.scope.variables = variables
    return edge


def leaves_at(b: Builder, block: Block, form: forms.Form, value: Value | None) -> forms.Leaves:
    """The leaves of `value` at the end of `block`, where any element that they need is loaded."""
    outer, b.block = b.block, block
    leaves = forms.leaves(form, value, functools.partial(elements.load, b))
    b.block = outer
    return leaves


def copy_at(b: Builder, block: Block, copies: Sequence[tuple[Array, Array | None]]) -> None:
    """Makes `forms.copies` all at once: one's source may be another's place."""
    places = {place.memory for place, _ in copies}
    with iteration.inside(b, block):
        moves = [
            (place, iteration.copy(b, source, _JOINED) if source.memory in places else source)
            for place, source in copies
            if source is not None and source != place
        ]
        for place, source in moves:
            iteration.move(b, place, source, _JOINED)


def join(
    b: Builder, edges: Sequence[Edge], found: Sequence[Value | None], hint: str = ""
) -> Value | None:
    """The value that is `found[n]` after `edges[n]`."""
    if all(value is found[0] for value in found):
        return found[0]
    form = forms.with_memory(b, forms.common(b, [forms.form_of(b, value) for value in found]))
    for edge, value in zip(edges, found, strict=True):
        copy_at(b, edge.tail, list(forms.copies(form, value)))
    pairs = zip(edges, found, strict=True)
    columns = zip(*(leaves_at(b, edge.tail, form, value) for edge, value in pairs), strict=True)
    exprs = []
    for scalar_type, column in zip(forms.leaf_types(form), columns, strict=True):
        first = next(filter(None, column), None)
        # A constant also serves the paths on which the leaf is never read.
        same = (first, None) if isinstance(first, ir.Const) else (first,)
        if first is not None and all(leaf in same for leaf in column):
            exprs.append(first)
            continue
        variable = b.variable(scalar_type, hint)
        for edge, leaf in zip(edges, column, strict=True):
            edge.tail.items.append(ir.Assign(variable, leaf or fold.const(0, scalar_type)))
        exprs.append(variable)
    return forms.build(form, iter(exprs))


def join_variables(b: Builder, edges: Sequence[Edge], names: Iterable[str]) -> dict[str, Value]:
    joined = {
        name: join(b, edges, [edge.variables.get(name) for edge in edges], name) for name in names
    }
    return {name: value for name, value in joined.items() if value is not None}


def join_heaps(b: Builder, edges: Sequence[Edge]) -> Heap:
    """Keeps the objects that exist on every path."""
    heaps = [edge.heap for edge in edges]
    if all(heap is heaps[0] for heap in heaps):
        return heaps[0]
    everywhere = set.intersection(*({owner for owner, _ in heap} for heap in heaps))
    keys = dict.fromkeys(key for heap in heaps for key in heap if key[0] in everywhere)
    joined = {key: join(b, edges, [heap.get(key) for heap in heaps], key[1]) for key in keys}
    return {key: value for key, value in joined.items() if value is not None}


def join_values(b: Builder, edges: Sequence[Edge], hint: str = "") -> Value:
    value = join(b, edges, [edge.value for edge in edges], hint)
    assert value is not None
    return value


def pick(b: Builder, condition: ir.Expr, first: Value, second: Value) -> Value:
    """`first if condition else second`, for values that are both already computed."""
    if isinstance(condition, ir.Const):
        return first if condition.value else second
    condition = b.bind(condition)
    form = forms.with_memory(b, forms.common(b, [forms.form_of(b, x) for x in (first, second)]))
    blocks = Block(b.block), Block(b.block)
    sides = [
        leaves_at(b, block, form, value)
        for block, value in zip(blocks, (first, second), strict=True)
    ]
    # An element is loaded, and an array is copied, only on its own path.
    if blocks[0].items or blocks[1].items or any(forms.copies(form, first)):
        edges = [Edge(Block(b.block), {}, b.heap, value) for value in (first, second)]
        b.emit(Branch(condition, edges[0].tail, edges[1].tail))
        return join_values(b, edges)
    pairs = zip(*sides, strict=True)
    exprs = [
        b.bind(fold.select(condition, x, y) if x and y else x or y or fold.const(0, scalar_type))
        for scalar_type, (x, y) in zip(forms.leaf_types(form), pairs, strict=True)
    ]
    return forms.build_bound(form, iter(exprs))


def branch(
    b: Builder, condition: ir.Expr, then: Arm, otherwise: Arm, speculate: bool = True
) -> Value:
    """Translates an `if`, as a statement or an expression, and returns the arms' joined value.

    Arms that only compute are both computed, unless that is too costly to `speculate` on.
    """
    if isinstance(condition, ir.Const):
        return then() if condition.value else otherwise()
    scope = b.scope
    returns = len(scope.returns)
    blocks = Block(b.block), Block(b.block)
    first, second = follow(b, blocks[0], then), follow(b, blocks[1], otherwise)
    # Outside a loop, a helper's `return` is no jump: the code after it goes where it cannot reach.
    must_skip = len(scope.returns) > returns and not scope.loops

    if first and second:
        names = {**first.variables, **second.variables}
        same = all(first.variables.get(name) is second.variables.get(name) for name in names)
        same = same and first.heap is second.heap
        if same and speculate and not must_skip and is_pure(blocks):
            b.block.items += blocks
            return pick(b, condition, first.value, second.value)
        b.emit(Branch(condition, *blocks))
        scope.variables = join_variables(b, [first, second], names)
        b.heap = join_heaps(b, [first, second])
        value = join_values(b, [first, second])
        if must_skip:
            skip_if_returned(b)
        return value

    survivor = first or second
    if survivor is None:
        b.emit(Branch(condition, *blocks))
        raise PathEnded
    if must_skip:
        b.emit(Branch(condition, *blocks))
        b.block = survivor.tail
    elif first:
        _leave_if(b, fold.negation(condition), blocks[1])
        b.emit(blocks[0])
    else:
        _leave_if(b, condition, blocks[0])
        b.emit(blocks[1])
    scope.variables, b.heap = survivor.variables, survivor.heap
    return survivor.value


def _leave_if(b: Builder, condition: ir.Expr, exit: Block) -> None:
    """A branch that only raises is a check, which passes can hoist and backends vectorise."""
    last = exit.items[-1] if exit.items else None
    if isinstance(last, ir.Check) and last.condition == fold.FALSE and is_pure(exit.items[:-1]):
        b.block.items += exit.items[:-1]
        b.emit(attrs.evolve(last, condition=fold.negation(condition)))
    else:
        b.emit(Branch(condition, exit, Block(b.block)))


def first_true(
    b: Builder, tests: Iterable[Callable[[], ir.Expr]], found: ir.Expr = fold.FALSE
) -> ir.Expr:
    """Whether any test holds, or one was already `found`. After that no test is made."""
    for test in tests:

        def untried(test: Callable[[], ir.Expr] = test) -> Value:
            return Scalar(test())

        result = branch(b, found, lambda: Scalar(fold.TRUE), untried)
        assert isinstance(result, Scalar)
        found = b.bind(result.expr)
    return found


def skip_if_returned(b: Builder) -> None:
    """Keeps the paths on which the current helper has returned from what is translated next."""
    returned = b.scope.returned
    assert returned is not None
    inside = Block(b.block)
    if b.scope.loops:
        inside.items.append(ir.Break())
        b.emit(Branch(returned, inside, Block(b.block)))
    else:
        b.emit(Branch(fold.negation(returned), inside, Block(b.block)))
        b.block = inside


def dispatch(b: Builder, operation: Callable[..., Value], *operands: Value) -> Value:
    """`operation(*operands)`, translated once for each type that the operands may have."""
    b.step()
    operands = tuple(elements.operand(b, operand) for operand in operands)
    either = next((operand for operand in operands if isinstance(operand, Either)), None)
    if either is None:
        return operation(*operands)
    option, *others = either.options
    rest = others[0] if len(others) == 1 else Either(either.tag, tuple(others))

    def given(value: Value) -> Arm:
        known = [value if operand is either else operand for operand in operands]
        return lambda: _unadoptable(dispatch(b, operation, *known))

    taken = fold.compare("eq", either.tag, tag_of(option.kind))
    # The float64 path is there to keep Python's meaning, and is usually the rare one.
    with b.incidental_float64(either.mixes_widths):
        return branch(b, taken, given(option), given(rest), speculate=not either.mixes_widths)


def _unadoptable(value: Value) -> Value:
    """The join after a dispatch is none of the user's, so no constant changes its type there."""
    if isinstance(value, Scalar) and not value.fits.isdisjoint(FLOATS):
        return attrs.evolve(value, fits=value.fits - FLOATS)
    return value


def towards(value: Value, kind: Kind) -> Value:
    """A number that is about to be converted to `kind`. That may spare a test of its type."""
    if isinstance(value, Either) and (rounded := value.rounded) and rounded.kind == kind:
        return rounded
    return value


def beside(value: Value, other: Value) -> Value:
    """An operand of arithmetic, in which a Python number takes the type of the `other`."""
    return towards(value, other.kind) if isinstance(other, Scalar | Complex) else value


def on_numbers(b: Builder, operation: Callable[..., Value], *operands: Value) -> Value:
    """Like `dispatch`, for an operation that takes only real numbers."""
    operands = tuple(elements.operand(b, operand) for operand in operands)
    for operand in operands:
        for option in options_of(operand):
            if isinstance(option, Complex):
                raise unexpected(option, "a real number")
    return on_any_numbers(b, operation, *operands)


def on_any_numbers(b: Builder, operation: Callable[..., Value], *operands: Value) -> Value:
    """Likewise, if it takes complex numbers too."""
    operands = tuple(elements.operand(b, operand) for operand in operands)
    for operand in operands:
        if not options_of(operand):
            raise unexpected(operand, "a number")
    return dispatch(b, operation, *operands)


def as_expr(b: Builder, conversion: Callable[[Scalar], ir.Expr], value: Value) -> ir.Expr:
    """A number, through a conversion that gives one type whatever the number's is."""
    result = on_numbers(b, lambda scalar: Scalar(conversion(scalar)), value)
    assert isinstance(result, Scalar)
    return result.expr
