"""Chooses the calls of the math library that are worth a copy of the function.

A call costs up to half as much again as a short function, since it saves no vector register. A
copy costs a quarter of a millisecond of compiling for each operator.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import TypeGuard

from halden.backend import Type, codegen, ir
from halden.backend.codegen import walk

#: What lowering leaves to this backend. `copysign` is no longer than its call.
CALLED = ir.LIBRARY_MATH - {"copysign"}
#: The most operators that are copied into one body: about 7 sines, or 11 exponentials.
_BUDGET = 400
#: Beside a function of more operators, such as `pow`, the call costs nothing that can be measured.
_SHORT = 100


def inline_math(kernel: ir.Kernel, setup: ir.Block, body: ir.Block) -> ir.Block:
    """Copies the functions of the innermost loops, and then of those around them, while they fit.

    The new variables differ from the kernel's words and arrays, and from those of `setup`.
    """
    sizes: Counter[int] = Counter()
    for depth, call in _calls(body, 0):
        sizes[depth] += _usual_case(call.name, call.type)[1]
    depths, left = set(), _BUDGET
    for depth in sorted(sizes, reverse=True):
        if sizes[depth] <= left:
            depths.add(depth)
            left -= sizes[depth]
    if not depths:
        return body
    names = walk.Names(ir.Kernel(kernel.info, kernel.words, setup + body, kernel.scratch))

    def visit(block: ir.Block, depth: int) -> ir.Block:
        out: list[ir.Statement] = []

        def copy(expr: ir.Expr) -> ir.Expr:
            if not _is_short_call(expr):
                return expr
            routine = _usual_case(expr.name, expr.type)[0]
            own = (*routine.parameters, *walk.assigned(routine.body))
            fresh = {each: names.fresh(each.type, "math") for each in own}
            out.extend(map(ir.Assign, (fresh[each] for each in routine.parameters), expr.args))
            out.extend(walk.substitute(routine.body, dict(fresh.items())))
            return fresh[routine.result]

        for statement in block:
            if depth in depths:
                statement = walk.map_expressions(statement, lambda expr: walk.rewrite(expr, copy))
            inner = functools.partial(visit, depth=_inner_depth(statement, depth))
            out.append(walk.map_blocks(statement, inner))
        return tuple(out)

    return visit(body, 0)


def _inner_depth(statement: ir.Statement, depth: int) -> int:
    return depth + isinstance(statement, ir.For | ir.Loop)


def _is_short_call(expr: ir.Expr) -> TypeGuard[ir.Math]:
    if not isinstance(expr, ir.Math) or expr.name not in CALLED:
        return False
    return _usual_case(expr.name, expr.type)[1] <= _SHORT


def _calls(block: ir.Block, depth: int) -> Iterator[tuple[int, ir.Math]]:
    """Each call of a short function, with the number of loops around it."""
    for statement in block:
        for expr in walk.subexpressions(*walk.expressions(statement)):
            if _is_short_call(expr):
                yield depth, expr
        for inner in walk.blocks(statement):
            yield from _calls(inner, _inner_depth(statement, depth))


@functools.cache
def _usual_case(name: str, kind: Type) -> tuple[codegen.Routine, int]:
    """The routine, and how many operators it has, with a call in place of its rare branch.

    That branch is most of a sine. Lanes that would take it get the called function's result.
    """
    routine = codegen.math_routine(name, kind)
    again = ir.Assign(routine.result, ir.Math(name, routine.parameters))
    body: list[ir.Statement] = []
    calls: list[ir.Statement] = []
    for statement in routine.body:
        if isinstance(statement, ir.If):
            rare = ir.Var(f"rare{len(calls)}", Type.BOOL)
            calls.append(ir.If(rare, (again,)))
            statement = ir.Assign(rare, statement.condition)
        body.append(statement)
    roots = (expr for each in walk.statements(body) for expr in walk.expressions(each))
    size = sum(bool(walk.operands(expr)) for expr in walk.subexpressions(*roots))
    return codegen.Routine(routine.parameters, (*body, *calls), routine.result), size
