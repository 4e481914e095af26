"""Writes the statements and functions of random kernels."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from halden.testing.random_expressions import (
    Expression,
    ExpressionWriter,
    Kinds,
    is_float,
    kinds_of,
    scalar,
)

#: The columns of `ints` and `floats`. The second half takes the last values of the variables.
RECORDS = 32
#: The column of `floats` that is compared with a tolerance.
INEXACT = 0


class Writer(ExpressionWriter):
    def __init__(
        self, rng: random.Random, inputs: tuple[str, ...], cells: str, float64: bool
    ) -> None:
        super().__init__(rng, inputs, float64)
        self.cells = cells
        self.lines: list[str] = []
        self.indent = 0
        #: Those of the readable variables that any statement may assign.
        self.assignable: list[str] = []
        self.returns: Kinds | None = None
        self.loops = 0
        self.names = itertools.count()
        # The rest is what the kernel's topics add.
        #: Text for the top of the module.
        self.definitions: list[str] = []
        #: Further parameters, with the text of their arguments, which may name the arrays.
        self.parameters: dict[str, str] = {}
        #: The dtype of the array `table`, if the kernel takes one.
        self.table: np.dtype[Any] | None = None
        #: Further ways to write a statement.
        self.moves: list[Callable[[], None]] = []
        #: What to record at the end.
        self.results: list[Expression] = []

    def line(self, text: str) -> None:
        self.lines += ["    " * self.indent + line for line in text.split("\n")]

    def add_leaves(self, kind: type, *templates: str) -> None:
        self.leaves.append(lambda: Expression(self.filled(templates, kind), kinds_of(kind)))

    def add_moves(self, kind: type, *templates: str) -> None:
        self.moves.append(lambda: self.line(self.filled(templates, kind)))

    def filled(self, templates: Sequence[str], kind: type) -> str:
        """One of the templates, with new text for each of these words.

        VALUE is a number of the class `kind`, TEST a condition, and INDEX an index into an input.
        """
        # Mostly without the topics' leaves, or the text would grow without bound.
        leaves, self.leaves = self.leaves, self.leaves if self.rng.random() < 0.3 else []
        makers = {
            "VALUE": lambda: self.of(kinds_of(kind), self.rng.randrange(2)),
            "TEST": lambda: self.test(1).text,
            "INDEX": lambda: self.index(0),
        }
        text = re.sub("|".join(makers), lambda word: makers[word[0]](), self.rng.choice(templates))
        self.leaves = leaves
        return text

    def declare(self, depth: int) -> None:
        name, kinds = f"v{next(self.names)}", self.some_kinds()
        small = int in kinds and self.rng.random() < 0.5
        self.line(f"{name} = {self.rng.randint(0, 5) if small else self.of(kinds, depth)}")
        self.readable[name] = kinds
        self.assignable.append(name)

    def record(self, value: Expression, column: int | None = None) -> None:
        column = self.rng.randrange(INEXACT + 1, RECORDS // 2) if column is None else column
        if value.is_integer:
            self.line(f"ints[i, {column}] = np.int64({value.text})")
        elif self.float64:
            self.line(f"floats[i, {column}] = {value.text}")
        elif float in value.kinds:
            self.line(f"floats[i, {column}] = pieces({value.text})")
        else:
            self.line(f"floats[i, {column}, 0] = {value.text}")

    def block(self, head: str, depth: int, *first: str, loop: str = "") -> None:
        saved = dict(self.readable), list(self.assignable)
        self.line(head)
        self.indent += 1
        for text in first:
            self.line(text)
        if loop:
            self.readable[loop] = kinds_of(int)
        self.loops += bool(loop)
        for _ in range(self.rng.randint(1, 3)):
            self.statement(depth)
        if self.rng.random() < 0.3 and not loop:
            self.jump()
        self.loops -= bool(loop)
        self.indent -= 1
        self.readable, self.assignable = saved

    def jump(self) -> None:
        if self.loops and self.rng.random() < 0.8:
            self.line(self.rng.choice(["break", "continue"]))
        elif self.returns:
            self.line(f"return {self.of(self.returns, 2)}")
        elif self.rng.random() < 0.3:
            self.line(self.rng.choice(["return", "return", "raise KeyError(i)"]))

    def loop(self, depth: int) -> None:
        rng, name = self.rng, f"k{next(self.names)}"
        bound = f"int({self.integer(1).text} % 6)"
        if rng.random() < 0.3:
            self.line(f"{name} = 0")
            head = f"while {name} < {bound} and ({self.test(2).text} or {name} < 2):"
            self.block(head, depth, f"{name} += 1", loop=name)
        else:
            span = rng.choice(
                [bound, "4", f"-3, {bound}", f"{bound}, -4, -2", f"-(i % 9), {bound}, n"]
            )
            self.block(f"for {name} in range({span}):", depth, loop=name)
        if rng.random() < 0.2:
            self.block("else:", 0)

    def accumulate(self) -> None:
        """A sum that starts as a Python zero, and continues in the elements' type."""
        number, name = self.rng.randrange(1, len(self.inputs)), f"s{next(self.names)}"
        kind = scalar(self.inputs[number])
        real = is_float(kind)
        self.line(f"{name} = {self.rng.choice(['0', '0.0']) if real else '0'}")
        self.line(f"for k in range(-2, int({self.integer(1).text} % 9) - 3):")
        self.line(f"    if {self.test(1).text}: {name} += x{number}[k]")
        if real:
            self.line(f"{name} += x{number}[0]")
        self.readable[name] = (
            kinds_of(kind) if real else kinds_of(int, np.result_type(kind, 0).type)
        )

    def statement(self, depth: int) -> None:
        rng, roll = self.rng, self.rng.random()
        name = rng.choice(self.assignable)
        if self.moves and rng.random() < (0.15, 0.4, 0.6)[2 - depth]:
            rng.choice(self.moves)()
        elif depth > 0 and roll < 0.22:
            self.block(f"if {self.test(2).text}:", depth - 1)
            for head in rng.choice([[], ["else:"], [f"elif {self.test(1).text}:", "else:"]]):
                self.block(head, depth - 1)
        elif depth > 0 and roll < 0.4:
            self.loop(depth - 1)
        elif roll < 0.45:
            self.declare(2)
        elif roll < 0.5:
            self.accumulate()
        elif roll < 0.58:
            alike = [v for v in self.assignable if self.readable[v] == self.readable[name]]
            other = rng.choice(alike)
            self.line(f"{name}, {other} = {self.of(self.readable[name], 1)}, {name}")
        elif roll < 0.8 or self.returns:
            self.line(f"{name} = {self.of(self.readable[name], 2)}")
        elif roll < 0.87:
            integral = np.dtype(self.cells).kind in "iu"
            value = self.integer(2) if integral else self.expression(2)
            self.line(f"cells[i, {self.index(1)}] = {value.text}")
        else:
            self.record(self.expression(3))

    def begin(self, parameters: dict[str, Kinds], variables: int) -> None:
        """Starts the body of a helper, if `returns` is set, or of the kernel."""
        self.indent = 1
        self.readable = {
            "i": kinds_of(int),
            "n": kinds_of(int),
            "m": kinds_of(np.int32),
            **parameters,
        }
        self.assignable = []
        self.line("n, m = 3, np.int32(-7)" if self.returns else "i = hal.global_id(0)")
        for _ in range(variables):
            self.declare(1)

    def helper(self, name: str) -> None:
        self.returns, parameters = self.some_kinds(), (self.some_kinds(), self.some_kinds())
        self.line(f"def {name}(i, x0, x1, x2, x3, p, *, q):")
        self.begin(dict(zip("pq", parameters, strict=True)), 1)
        for _ in range(self.rng.randint(1, 2)):
            self.statement(2)
        self.line(f"return {self.of(self.returns, 2)}")
        self.helpers[name] = parameters, self.returns
        self.indent, self.returns = 0, None
