"""Which variables a function binds, and which of them each loop must carry."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

from halden.compiler.frontend.source import Definition

Names: TypeAlias = frozenset[str]
_NOTHING: Names = frozenset()
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp, ast.ListComp)


@attrs.frozen
class LoopNames:
    """The names that a loop assigns, and of those the ones read from its top or after it."""

    assigned: Names
    at_top: Names
    after: Names


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node under `roots`, without entering nested functions."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def assigned(roots: Iterable[ast.AST]) -> Names:
    names = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
    return frozenset(names)


def _read(node: ast.AST) -> Names:
    return frozenset(
        name.id
        for name in ast.walk(node)
        if isinstance(name, ast.Name) and not isinstance(name.ctx, ast.Store)
    )


class Variables:
    """The variables of one function."""

    def __init__(self, node: Definition) -> None:
        body = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        parameters = {arg.arg for arg in own_nodes([node.args]) if isinstance(arg, ast.arg)}
        self.local = assigned(body) | parameters
        self.loops: dict[ast.stmt, LoopNames] = {}
        # A nested function may read these at any time.
        self._captured = _NOTHING.union(
            *(_read(inner) for inner in own_nodes(body) if isinstance(inner, _SCOPES[:2]))
        )
        self._block(body, _NOTHING, (_NOTHING, _NOTHING), record=True)

    def _block(
        self, body: Sequence[ast.stmt], live: Names, exits: tuple[Names, Names], record: bool
    ) -> Names:
        """The names live before `body`. `exits` are those live after a break and a continue."""
        for node in reversed(body):
            match node:
                case ast.If():
                    arms = (self._block(a, live, exits, record) for a in (node.body, node.orelse))
                    live = _read(node.test).union(*arms)
                case ast.For() | ast.While():
                    live = self._loop(node, live, exits, record)
                case ast.Break():
                    live = exits[0]
                case ast.Continue():
                    live = exits[1]
                case ast.Return() | ast.Raise():
                    live = _read(node)
                case ast.Assign():
                    live = live - assigned(node.targets) | _read(node)
                case ast.AugAssign():
                    live = live | assigned([node.target]) | _read(node)
                case _:
                    live = live | _read(node)
        return live

    def _loop(
        self, node: ast.For | ast.While, after: Names, exits: tuple[Names, Names], record: bool
    ) -> Names:
        exhausted = self._block(node.orelse, after, exits, record)
        top = self._block(node.body, _NOTHING, (after, _NOTHING), record=False)
        head = node.target if isinstance(node, ast.For) else node.test
        if isinstance(node, ast.For):
            top = top - assigned([head]) | _read(head) | exhausted
        elif isinstance(head, ast.Constant) and head.value:
            exhausted = _NOTHING
        else:
            top = top | _read(head) | exhausted
        if record:
            self._block(node.body, top, (after, top), record)
            names = assigned([head, *node.body])
            self.loops[node] = LoopNames(
                names, names & (top | self._captured), names & (after | exhausted | self._captured)
            )
        return top | _read(node.iter) if isinstance(node, ast.For) else top


@functools.lru_cache(maxsize=256)
def variables(node: Definition) -> Variables:
    return Variables(node)
