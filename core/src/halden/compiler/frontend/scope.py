"""One call of a function that is being inlined."""

from __future__ import annotations

from types import FunctionType
from typing import TYPE_CHECKING, Any

import attrs

from halden.compiler import ir
from halden.compiler.frontend.liveness import Names, Variables, variables
from halden.compiler.frontend.source import Definition, Source
from halden.compiler.frontend.values import NONE, Value

if TYPE_CHECKING:
    from halden.compiler.frontend.builder import Block


@attrs.frozen(eq=False)
class Edge:
    """A path on its way to a join. The join's assignments for this path go into `tail`."""

    tail: Block
    variables: dict[str, Value]
    value: Value = NONE


@attrs.define(eq=False)
class LoopExits:
    #: The names that keep their values from one round to the next.
    carried: Names
    breaks: list[Edge] = attrs.field(factory=list)
    continues: list[Edge] = attrs.field(factory=list)


@attrs.define(eq=False)
class Scope:
    name: str
    node: Definition
    source: Source
    #: The live function whose globals and cells are seen, also by functions nested in it.
    function: Any
    analysis: Variables
    #: The values on the path being translated. Each branch works on its own copy.
    variables: dict[str, Value]
    #: The scope that a nested function or generator expression was written in.
    enclosing: Scope | None = None
    #: Set by each `return` of a helper, for the code that it must skip. None in the kernel.
    returned: ir.Var | None = None
    returns: list[Edge] = attrs.field(factory=list)
    loops: list[LoopExits] = attrs.field(factory=list)
    #: It has returned along several paths, so its variables have no one value.
    finished: bool = False

    @classmethod
    def of(cls, source: Source, function: FunctionType) -> Scope:
        node = source.node
        return cls(function.__code__.co_name, node, source, function, variables(node), {})
