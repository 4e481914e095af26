"""Generator expressions, which a kernel has only where they are at once consumed.

Each is rewritten as the nested function that it stands for.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from halden.compiler.frontend import liveness
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Static, Value

#: What comes before the loops, inside them, and after them.
_PATTERNS: dict[Callable[..., object], tuple[str, str, str]] = {
    sum: ("RESULT = 0 if GIVEN is None else GIVEN", "RESULT = RESULT + ITEM", "return RESULT"),
    math.prod: (
        "RESULT = 1 if GIVEN is None else GIVEN",
        "RESULT = RESULT * ITEM",
        "return RESULT",
    ),
    tuple: ("RESULT = ()", "RESULT = (*RESULT, ITEM)", "return RESULT"),
    any: ("", "if ITEM: return True", "return False"),
    all: ("", "if not ITEM: return False", "return True"),
    **dict.fromkeys(
        (min, max),
        (
            "SEEN = False",
            "NEXT = ITEM; RESULT = REDUCE(RESULT, NEXT) if SEEN else NEXT; SEEN = True",
            (
                "if SEEN: return RESULT\nif GIVEN is not None: return GIVEN\n"
                "raise EMPTY('the sequence is empty')"
            ),
        ),
    ),
}
#: The parameter that holds the outermost iterable, named as Python names it.
ITERABLE = ".0"
#: The parameter that holds the `start` or the `default`, or else None.
GIVEN = ".GIVEN"
_SECOND_ARGUMENTS: dict[object, str] = {
    sum: "start",
    math.prod: "start",
    min: "default",
    max: "default",
}
Comprehension: TypeAlias = ast.GeneratorExp | ast.ListComp


class UnrolledFor(ast.For):
    """A loop that builds a tuple, and so must have a constant length."""


class _Fill(ast.NodeTransformer):
    def __init__(self, holes: dict[str, ast.expr]) -> None:
        self.holes = holes

    def visit_Name(self, node: ast.Name) -> ast.expr:
        # No identifier starts with a dot, so the pattern's variables hide none of the user's.
        return self.holes.get(node.id) or ast.copy_location(ast.Name(f".{node.id}", node.ctx), node)


def reduces(callee: Value) -> bool:
    """Whether it is one of the built-ins that only iterate over their argument."""
    return isinstance(callee, Static) and any(callee.value is function for function in _PATTERNS)


def reduction(callee: Value, node: ast.Call) -> tuple[Comprehension, ast.expr | None] | None:
    """If this call reduces a generator: that, and the call's second argument."""
    if not (isinstance(callee, Static) and reduces(callee) and node.args):
        return None
    first, *others = node.args
    named = [
        each.value for each in node.keywords if each.arg == _SECOND_ARGUMENTS.get(callee.value, "")
    ]
    second = named + others * (callee.value is sum)
    if isinstance(first, Comprehension) and len(others) + len(node.keywords) == len(second) <= 1:
        return first, next(iter(second), None)
    return None


@functools.lru_cache(maxsize=256)
def rewrite(function: Callable[..., object], node: Comprehension) -> ast.FunctionDef:
    parts = liveness.own_nodes(ast.iter_child_nodes(node))
    if any(isinstance(part, ast.NamedExpr) for part in parts):
        raise Refusal("a generator expression cannot use := in a kernel", "write a `for` loop")

    def parse(text: str) -> list[ast.stmt]:
        tree = ast.parse(text)
        for part in ast.walk(tree):
            ast.copy_location(part, node)
        return tree.body

    constants = {"REDUCE": function, "EMPTY": ValueError}
    holes: dict[str, ast.expr] = {
        name: ast.copy_location(ast.Constant(value), node)  # type: ignore[arg-type]
        for name, value in constants.items()
    }
    fill = _Fill({"ITEM": node.elt, **holes})
    before, body, after = ([fill.visit(s) for s in parse(text)] for text in _PATTERNS[function])
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = [ast.copy_location(ast.If(test, body, []), test)]
        iterable = clause.iter
        if clause is node.generators[0]:
            iterable = ast.copy_location(ast.Name(ITERABLE, ast.Load()), iterable)
        loop = UnrolledFor if function is tuple else ast.For
        body = [ast.copy_location(loop(clause.target, iterable, body, [], None), node)]
    definition = parse("def f(iterable, given): pass")[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.name, definition.body = "<genexpr>", before + body + after
    definition.args.args[0].arg, definition.args.args[1].arg = ITERABLE, GIVEN
    return definition
