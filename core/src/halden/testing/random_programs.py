"""Writes random kernels as Python source.

Each stays inside the part of the language where a kernel and plain Python must agree bit for bit:
Python ints stay small, no divisor is zero, no product feeds a sum that it could fuse with, and no
Python number meets a NumPy float at a join. NumPy itself tells the type of each expression, so
nothing here shares a rule with the compiler.

A program for a device without float64 has Python floats, but no np.float64.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
#: The extent of every input's axes, and of each work item's row of each output.
LENGTH = 8
RECORDS = 24
_SMALL_CHARACTERS = 750

#: The Python classes that an expression's value may have.
Kinds: TypeAlias = frozenset[type]

_ANY = (
    *("({0} + {1})", "({0} - {1})", "({0} + {1})", "({0} - {1})", "(-{0})", "abs({0})"),
    *("({0} // ({1} or 3))", "({0} % ({1} or 7))", "({0} / ({1} or 2))"),
    *("divmod({0}, {1} or 5)[0]", "divmod({0}, {1} or 5)[1]", "({0} * 2)", "({0} * 0.5)"),
    *("min({0}, {1})", "max({0}, {1})", "({0} and {1})", "({0} or {1})", "({0} if {2} else {1})"),
    *("(np.minimum({0}, {1}) + 0)", "(np.maximum({0}, {1}) + 0)", "({0}, {1})[not {2}]"),
    *("np.sign({0})", "np.floor({0})", "np.rint({0})", "np.sqrt(abs({0}))", "float({0})"),
    *("np.float16({0})", "np.float32({0})", "np.float64({0})", "math.sqrt(math.fabs({0}))"),
    *(f"{name}(np.fmod({{0}}, 100.0))" for name in ("int", "round", "math.floor", "math.ceil")),
)
#: `np.fmod` makes an np.float64 of a Python number, and of a wide integer.
_ANY_WITHOUT_FLOAT64 = tuple(template.replace("np.fmod", "math.fmod") for template in _ANY)
_FLOATS = ("abs({0} * {1})", "np.floor({0} * {1})")
_INTEGERS = (
    *("({0} & {1})", "({0} | {1})", "({0} ^ {1})", "(~{0})", "({0} * {1} % 101)"),
    *("({0} << ({1} & 7))", "({0} >> ({1} & 71))", "({0} ** ({1} & 3) % 97)", "int({0} % 119)"),
    *("({0} // -3)", "({0} % -5)", "({0} // 4)", "({0} % 8)", "np.bitwise_count({0})"),
    *(f"np.{name}({{0}})" for name in DTYPES[1:9]),
)
_NUMPY_INTEGERS = ("({0} * {1})", "({0} << {1})", "({0} >> {1})", "({0} ** 3)")
_TESTS = (
    *(f"({{0}} {op} {{1}})" for op in ("<", "<=", "==", "!=", ">", ">=")),
    *("({0} < {1} <= {2})", "(not {0})", "({0} in (1, -2, 3))", "({0} % 2 == 0)"),
)
_PIECES = """\
def pieces(v):
    rest = float(v) - float(np.float32(float(v)))
    return float(v), rest, rest - float(np.float32(rest))
"""
_NAMESPACE = {"np": np, "math": math}


@attrs.frozen
class Expression:
    text: str
    kinds: Kinds

    @property
    def is_integer(self) -> bool:
        return all(kind is int or issubclass(kind, np.integer) for kind in self.kinds)


def _kinds(*kinds: type) -> Kinds:
    return frozenset(kinds)


def _scalar(dtype: str) -> type:
    return np.dtype(dtype).type


@functools.cache
def _result(template: str, operands: tuple[Kinds, ...]) -> Kinds | None:
    """What `template` may give, found by trying it. None if Python refuses some case."""
    function = eval("lambda a, b, c: " + template.format("a", "b", "c"), _NAMESPACE)
    samples = [[kind(n) for kind in kinds for n in (0, 1, 3)] for kinds in operands]
    samples += [[0]] * (3 - len(samples))
    found: set[type] = set()
    for args in itertools.product(*samples):
        try:
            with np.errstate(all="ignore"):
                found.add(type(function(*args)))
        except (TypeError, OverflowError):
            return None
    return frozenset(found) if _is_exact(frozenset(found)) and len(found) <= 3 else None


def _is_exact(kinds: Kinds) -> bool:
    return not (kinds & {int, float} and any(issubclass(kind, np.floating) for kind in kinds))


@attrs.frozen
class Program:
    """The source of a module with a function `kernel`, and the dtypes of its arrays.

    The parameters are `ints`, `floats` and `cells`, with a row for each work item; the inputs;
    then a Python int, a Python float and an np.int32. Without float64, each record in `floats` is
    three float32 values, which together show every bit of a Python float.
    """

    source: str
    inputs: tuple[str, ...]
    cells: str


class _Writer:
    def __init__(self, rng: random.Random, large: bool, float64: bool) -> None:
        self.rng = rng
        self.large = large
        self.float64 = float64
        dtypes = [name for name in DTYPES if float64 or name != "float64"]
        self.inputs = tuple(rng.choices(dtypes, k=4))
        self.cells = rng.choice(dtypes)
        self.lines: list[str] = []
        self.indent = 0
        #: What may be read, and of that what may be assigned.
        self.readable: dict[str, Kinds] = {}
        self.assignable: list[str] = []
        self.helpers: dict[str, tuple[tuple[Kinds, ...], Kinds]] = {}
        self.returns: Kinds | None = None
        self.loops = 0
        self.names = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    def leaf(self, depth: int) -> Expression:
        rng, roll = self.rng, self.rng.random()
        if roll < 0.5:
            name = rng.choice(list(self.readable))
            return Expression(name, self.readable[name])
        if roll < 0.8:
            number = rng.randrange(len(self.inputs))
            index = ", ".join(self.index(depth) for _ in range(1 + (number == 0)))
            return Expression(f"x{number}[{index}]", _kinds(_scalar(self.inputs[number])))
        value = rng.choice(
            [rng.randint(0, 9), rng.randint(-4, 100), rng.randint(-20, 20) / 10, True]
        )
        return Expression(f"({value})", _kinds(type(value)))

    def index(self, depth: int) -> str:
        if depth > 0 and self.rng.random() < 0.4:
            # One in twenty can go just past either end.
            reach = LENGTH + (self.rng.random() < 0.05)
            return f"int({self.integer(depth - 1).text} % {2 * reach}) - {reach}"
        return self.rng.choice(["i % 8", "i % 8 - 8", "-1 - i % 8", "i // 3", "-3", "0", "7"])

    def combine(self, templates: tuple[str, ...], operand: Callable[[], Expression]) -> Expression:
        for _ in range(8):
            template = self.rng.choice(templates)
            operands = [operand() for n in range(3) if f"{{{n}}}" in template]
            kinds = _result(template, tuple(each.kinds for each in operands))
            if kinds and (self.float64 or np.float64 not in kinds):
                return Expression(template.format(*(each.text for each in operands)), kinds)
        return operand()

    def expression(self, depth: int) -> Expression:
        roll = self.rng.random()
        if depth <= 0 or roll < 0.15:
            return self.leaf(depth)
        if roll < 0.55:
            templates = _ANY if self.float64 else _ANY_WITHOUT_FLOAT64
            return self.combine(templates, lambda: self.expression(depth - 1))
        if roll < 0.62:
            return self.combine(_FLOATS, lambda: self.real(depth - 1))
        if roll < 0.8:
            return self.combine(_INTEGERS, lambda: self.integer(depth - 1))
        if roll < 0.86:
            return self.combine(_NUMPY_INTEGERS, lambda: self.integer(depth - 1, numpy=True))
        if roll < 0.93 and self.helpers:
            return self.call(depth)
        return self.test(depth)

    def call(self, depth: int) -> Expression:
        name = self.rng.choice(list(self.helpers))
        parameters, kinds = self.helpers[name]
        first, second = (self.of(each, depth - 1) for each in parameters)
        return Expression(f"{name}(i, x0, x1, x2, x3, {first}, q={second})", kinds)

    def test(self, depth: int) -> Expression:
        return self.combine(_TESTS, lambda: self.expression(depth - 1))

    def real(self, depth: int) -> Expression:
        widest = np.float64 if self.float64 else float
        kinds = _kinds(self.rng.choice([float, np.float16, np.float32, widest]))
        return Expression(self.of(kinds, depth), kinds)

    def integer(self, depth: int, numpy: bool = False) -> Expression:
        for _ in range(6):
            found = self.expression(depth)
            if found.is_integer and not (numpy and int in found.kinds):
                return found
        return Expression("m", _kinds(np.int32))

    def of(self, kinds: Kinds, depth: int) -> str:
        """An expression whose value has one of these classes, and is small if a Python int."""
        kind = self.rng.choice(sorted(kinds, key=repr))
        if kind is int:
            return f"(int({self.integer(depth).text} % 113) - {self.rng.choice([0, 0, 50])})"
        found = self.integer(depth, numpy=True) if issubclass(kind, np.integer) else None
        found = found or self.expression(depth)
        if found.kinds <= kinds - {int}:
            return found.text
        return f"{'np.' * issubclass(kind, np.generic)}{kind.__name__}({found.text})"

    def some_kinds(self) -> Kinds:
        choices = [int, int, float, bool, *map(_scalar, self.inputs)]
        choices += [] if self.float64 else [float, float]
        kinds = _kinds(*self.rng.sample(choices, self.rng.choice([1, 1, 2])))
        return kinds if _is_exact(kinds) else self.some_kinds()

    def declare(self, depth: int) -> None:
        name, kinds = f"v{next(self.names)}", self.some_kinds()
        small = int in kinds and self.rng.random() < 0.5
        self.line(f"{name} = {self.rng.randint(0, 5) if small else self.of(kinds, depth)}")
        self.readable[name] = kinds
        self.assignable.append(name)

    def record(self, value: Expression, column: int | None = None) -> None:
        column = self.rng.randrange(RECORDS // 2) if column is None else column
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
            self.readable[loop] = _kinds(int)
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
        kind = _scalar(self.inputs[number])
        is_float = issubclass(kind, np.floating)
        self.line(f"{name} = {self.rng.choice(['0', '0.0']) if is_float else '0'}")
        self.line(f"for k in range(-2, int({self.integer(1).text} % 9) - 3):")
        self.line(f"    if {self.test(1).text}: {name} += x{number}[k]")
        if is_float:
            self.line(f"{name} += x{number}[0]")
        self.readable[name] = (
            _kinds(kind) if is_float else _kinds(int, np.result_type(kind, 0).type)
        )

    def statement(self, depth: int) -> None:
        rng, roll = self.rng, self.rng.random()
        name = rng.choice(self.assignable)
        if depth > 0 and roll < 0.22:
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

    def function(self, head: str, parameters: dict[str, Kinds], statements: int) -> None:
        self.line(head)
        self.indent = 1
        self.readable = {"i": _kinds(int), "n": _kinds(int), "m": _kinds(np.int32), **parameters}
        self.assignable = []
        self.line("n, m = 3, np.int32(-7)" if self.returns else "i = hal.global_id(0)")
        for _ in range(1 if self.returns else 2 + self.large):
            self.declare(1)
        for _ in range(statements):
            self.statement(2)

    def program(self) -> Program:
        for number in range(self.rng.choice([0, 1, 1, 2] if self.large else [0, 1])):
            self.returns, parameters = self.some_kinds(), (self.some_kinds(), self.some_kinds())
            head = f"def helper{number}(i, x0, x1, x2, x3, p, *, q):"
            self.function(head, dict(zip("pq", parameters, strict=True)), self.rng.randint(1, 2))
            self.line(f"return {self.of(self.returns, 2)}")
            self.helpers[f"helper{number}"] = parameters, self.returns
            self.indent = 0
        self.returns = None
        head = "def kernel(ints, floats, cells, x0, x1, x2, x3, n, w, m):"
        self.function(head, {"w": _kinds(float)}, self.rng.randint(3, 6) if self.large else 2)
        if self.helpers:
            self.record(self.call(1))
        variables = [name for name in self.readable if name[-1].isdigit()]
        for column, name in enumerate(variables, RECORDS // 2):
            self.record(Expression(name, self.readable[name]), column)
        return Program("\n".join(self.lines) + "\n", self.inputs, self.cells)


def write_program(rng: random.Random, large: bool, float64: bool = True) -> Program:
    """Compiling is what takes the time, so a kernel that is not `large` is about a dozen lines."""
    while True:
        program = _Writer(rng, large, float64).program()
        text = program.source
        branches = any(word in text for word in (" for ", " while ", "  if "))
        if branches and (large or len(text) <= _SMALL_CHARACTERS):
            return program if float64 else attrs.evolve(program, source=_PIECES + text)


def random_values(rng: random.Random, dtype: str, shape: tuple[int, ...]) -> Any:
    """Mostly small numbers of both signs, with some at the ends of an integer type."""
    kind = np.dtype(dtype)

    def one() -> float:
        if kind.kind == "b":
            return rng.random() < 0.5
        if kind.kind == "f":
            return rng.choice([rng.randint(-5, 5), rng.uniform(-4, 4), rng.uniform(-300, 300)])
        info = np.iinfo(kind)
        small = rng.randint(max(info.min, -9), 9)
        return rng.choice([*[small] * 5, rng.randint(info.min, info.max), info.min, info.max])

    return np.array([one() for _ in range(math.prod(shape))], kind).reshape(shape)
