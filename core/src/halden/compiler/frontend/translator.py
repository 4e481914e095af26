"""What the translation of an expression, a call or a loop may ask of the whole translation.

Syntax is recursive: a statement holds a call, whose inlined body holds statements. `expressions`,
`calls` and `loops` reach the nested parts through this protocol, and `statements` implements it.
"""

import ast
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Protocol

from halden.compiler import ir
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.source import Definition, Source
from halden.compiler.frontend.values import Value


class Translator(Protocol):
    builder: Builder
    kernel: FunctionType
    #: The source of each function that has been inlined so far, and of the kernel.
    sources: dict[FunctionType, Source]

    def at(self, node: ast.stmt | ast.expr) -> AbstractContextManager[None]:
        """Makes `node` the position. An exception leaves it there, for the error to show."""

    def value(self, node: ast.expr) -> Value:
        """Translates an expression."""

    def condition(self, node: ast.expr) -> ir.Expr:
        """Translates an expression of which only the truth is needed."""

    def items(self, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
        """Translates a tuple's items or a call's arguments, and unpacks the starred ones."""

    def sequence(self, node: ast.expr) -> Value:
        """A value that is only read and at once dropped, so that a list may pass for a tuple."""

    def body(self, function: Definition) -> None:
        """Translates the body of the function whose scope is current."""

    def block(self, body: Sequence[ast.stmt]) -> Value:
        """Translates statements in order. It gives `NONE`, so that it can be a branch's arm."""

    def if_else(self, test: ir.Expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        """Translates both arms of a branch, and joins them."""

    def assign(self, target: ast.expr, value: Value) -> None:
        """Assigns to a name, to an item, to an attribute, or to a tuple of targets."""

    def fail_unbound(self, name: str, bound: ir.Expr) -> None:
        """Raises `UnboundLocalError` in the work item unless `bound` holds."""
