"""The math library as routines, for a backend that calls one copy of each from every site."""

from __future__ import annotations

import functools
import itertools

import attrs

from halden.compiler import ir, mathlib
from halden.compiler.passes.dead_code import compact, remove_dead_code
from halden.compiler.signature import Type


@attrs.frozen
class Routine:
    """A function as lowered IR. It touches no memory, ends for any arguments, and has no `Return`.

    - `parameters`: the variables that hold the arguments.
    - `body`: its statements. Their variables' names are unique only within the routine.
    - `result`: the variable that holds the result after them.
    """

    parameters: tuple[ir.Var, ...]
    body: ir.Block
    result: ir.Var


@functools.cache
def math_routine(name: str, type: Type) -> Routine:
    """What `lower` would put in place of the function `name`, of `ir.LIBRARY_MATH`."""
    numbers = itertools.count()

    def fresh(kind: Type) -> ir.Var:
        return ir.Var(f"m{next(numbers)}", kind)

    parameters = tuple(fresh(type) for _ in range(ir.MATH_ARITY[name]))
    statements, value = mathlib.expand(name, parameters, fresh)
    result = fresh(type)
    body = remove_dead_code((*statements, ir.Assign(result, value)), [result])
    return Routine(parameters, compact(body, [result]), result)
