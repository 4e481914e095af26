"""Writes the expressions of random kernels.

NumPy itself tells the type of each, so nothing here shares a rule with the compiler.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import random
from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np

from halden.runtime.base.element_types import as_dtype

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
#: The extent of every input's axes, and of each work item's row of each output.
LENGTH = 8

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
#: None without `ml_dtypes`. Its scalars are no `np.floating`.
BFLOAT16 = as_dtype("bfloat16").type if importlib.util.find_spec("ml_dtypes") else None
#: What every random module may name, besides `hal`.
NAMESPACE = {"np": np, "math": math, "bfloat16": BFLOAT16}


@attrs.frozen
class Expression:
    text: str
    kinds: Kinds

    @property
    def is_integer(self) -> bool:
        return all(kind is int or issubclass(kind, np.integer) for kind in self.kinds)


def kinds_of(*kinds: type) -> Kinds:
    return frozenset(kinds)


def scalar(dtype: str) -> type:
    return np.dtype(dtype).type


def is_float(kind: type) -> bool:
    """Whether it is one of NumPy's float types."""
    return issubclass(kind, np.floating) or kind is BFLOAT16


def spelled(kind: type) -> str:
    return ("np." if kind.__module__ == "numpy" else "") + kind.__name__


@functools.cache
def result(template: str, operands: tuple[Kinds, ...]) -> Kinds | None:
    """What `template` may give, found by trying it. None if Python refuses some case."""
    function = eval("lambda a, b, c: " + template.format("a", "b", "c"), dict(NAMESPACE))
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
    return not (kinds & {int, float} and any(map(is_float, kinds)))


class ExpressionWriter:
    def __init__(self, rng: random.Random, inputs: tuple[str, ...], float64: bool) -> None:
        self.rng = rng
        self.inputs = inputs
        self.float64 = float64
        self.readable: dict[str, Kinds] = {}
        self.helpers: dict[str, tuple[tuple[Kinds, ...], Kinds]] = {}
        #: Further ways to write a leaf, which the kernel's topics add.
        self.leaves: list[Callable[[], Expression]] = []

    def leaf(self, depth: int) -> Expression:
        rng, roll = self.rng, self.rng.random()
        if self.leaves and rng.random() < 0.35:
            return rng.choice(self.leaves)()
        if roll < 0.5:
            name = rng.choice(list(self.readable))
            return Expression(name, self.readable[name])
        if roll < 0.8:
            number = rng.randrange(len(self.inputs))
            index = ", ".join(self.index(depth) for _ in range(1 + (number == 0)))
            return Expression(f"x{number}[{index}]", kinds_of(scalar(self.inputs[number])))
        value = rng.choice(
            [rng.randint(0, 9), rng.randint(-4, 100), rng.randint(-20, 20) / 10, True]
        )
        return Expression(f"({value})", kinds_of(type(value)))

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
            kinds = result(template, tuple(each.kinds for each in operands))
            if kinds and (self.float64 or kinds.isdisjoint([np.float64, np.complex128])):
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
        kinds = kinds_of(self.rng.choice([float, np.float16, np.float32, widest]))
        return Expression(self.of(kinds, depth), kinds)

    def integer(self, depth: int, numpy: bool = False) -> Expression:
        for _ in range(6):
            found = self.expression(depth)
            if found.is_integer and not (numpy and int in found.kinds):
                return found
        return Expression("m", kinds_of(np.int32))

    def of(self, kinds: Kinds, depth: int) -> str:
        """An expression whose value has one of these classes, and is small if a Python int."""
        kind = self.rng.choice(sorted(kinds, key=repr))
        if kind is int:
            return f"(int({self.integer(depth).text} % 113) - {self.rng.choice([0, 0, 50])})"
        found = self.integer(depth, numpy=True) if issubclass(kind, np.integer) else None
        found = found or self.expression(depth)
        if found.kinds <= kinds - {int}:
            return found.text
        return f"{spelled(kind)}({found.text})"

    def constant(self, kind: type) -> str:
        value = (
            self.rng.uniform(-9, 9) if kind is float or is_float(kind) else self.rng.randint(0, 9)
        )
        return repr(kind(value)) if kind in (int, float, bool) else f"{spelled(kind)}({value:.3g})"

    def some_number(self) -> type:
        """A class that sums and differences stay in, and cannot overflow."""
        return self.rng.choice([float, *[scalar(name) for name in self.inputs if name != "bool"]])

    def some_kinds(self) -> Kinds:
        choices = [int, int, float, bool, *map(scalar, self.inputs)]
        choices += [] if self.float64 else [float, float]
        kinds = kinds_of(*self.rng.sample(choices, self.rng.choice([1, 1, 2])))
        return kinds if _is_exact(kinds) else self.some_kinds()
