"""Writes random expressions of whole arrays, as Python source.

Every number is whole, and each expression carries a bound on its magnitude. One that a float could
not hold exactly is thrown away, so sums give the same bits in any order. NumPy itself says what
dtype an expression has, by evaluating it on zeros.
"""

from __future__ import annotations

import math
import random
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from halden.testing.random_expressions import BFLOAT16, NAMESPACE

Shape: TypeAlias = tuple[int, ...]
#: The bound of the arguments, and of every array that may be written.
SMALL = 8
MAX_ELEMENTS = 4200
_EXACT = {"float16": 1 << 11, "bfloat16": 1 << 8, "float32": 1 << 24, "float64": 1 << 24}
_UNSIGNED = ("uint8", "uint32")
_INTEGERS = ("bool", "int8", "int16", "int32", "int64", *_UNSIGNED)
HALVES = ("float16", *["bfloat16"] * bool(BFLOAT16))
#: For the module that the expressions are in.
HELPERS = """\
def small(x, dtype):
    low = x.astype(np.int32) & 7
    return (low if np.dtype(dtype).kind == "u" else low - 3).astype(dtype)
"""
_LOAD = types.SimpleNamespace(load=lambda array, start, shape, fill=0: np.zeros(shape, array.dtype))


class Unfit(Exception):  # noqa: N818
    """The choices made so far give no valid and exact expression."""


@attrs.frozen
class Term:
    text: str
    shape: Shape
    dtype: str
    bound: int
    #: Whether it is a view of an argument or a variable, and if so whether that may be written.
    is_view: bool = False
    writable: bool = False


class Terms:
    """Makes expressions of any shape from the `arrays` and the Python `integers` in scope."""

    def __init__(self, rng: random.Random, lengths: Sequence[int], float64: bool) -> None:
        self.rng, self.lengths = rng, lengths
        self.dtypes = [*_INTEGERS, *HALVES, *["float32"] * 6, *["float64"] * float64]
        self.arrays: dict[str, Term] = {}
        #: None is negative, or more than `SMALL`.
        self.integers = ["i"]
        self._namespace: dict[str, Any] = {**NAMESPACE, "hal": _LOAD}
        exec(HELPERS, self._namespace)

    def term(self, text: str, bound: int, view_of: Term | None = None) -> Term:
        zeros = {name: np.zeros(each.shape, each.dtype) for name, each in self.arrays.items()}
        try:
            sample = eval(text, self._namespace | zeros | dict.fromkeys(self.integers, 0))
        except (TypeError, ValueError, OverflowError):
            raise Unfit from None
        dtype = sample.dtype.name
        if dtype not in self.dtypes or bound > _EXACT.get(dtype, bound):
            raise Unfit
        if dtype == "bool":
            bound = 1
        elif dtype in _INTEGERS and bound > np.iinfo(dtype).max:
            bound = 1 << np.iinfo(dtype).bits
        is_view = view_of is not None and view_of.is_view and bool(sample.shape)
        writable = is_view and view_of is not None and view_of.writable
        return Term(text, sample.shape, dtype, bound, is_view, writable)

    def shape(self, rank: int | None = None) -> Shape:
        while True:
            count = rank or self.rng.choice([1, 1, 2, 2, 2, 3])
            shape = tuple(self.rng.choices([*self.lengths] * 3 + [1, 2], k=count))
            if math.prod(shape) <= MAX_ELEMENTS:
                return shape

    def index(self, length: int) -> str:
        """One that lies inside, and may be negative or known only at run time."""
        constant = self.rng.randrange(-length, length)
        varying = f"({self.rng.choice(self.integers)} * 5 + {constant}) % {length}"
        return self.rng.choice([str(constant), varying])

    def start(self, shape: Shape, block: Shape) -> str:
        """That of a block which may reach past any edge."""
        starts = []
        for extent, length in zip(shape, block, strict=True):
            first = self.rng.choice([0, 0, 8, self.rng.randint(-length, extent)])
            step = self.rng.choice([1, 8, length])
            starts.append(
                f"{first}" + f" + {step} * {self.rng.choice(self.integers)}" * (step < 40)
            )
        return f"({', '.join(starts)},)"

    def converted(self, x: Term, dtype: str) -> Term:
        """A new array whose bound is `SMALL`."""
        if x.bound <= SMALL and (dtype not in _UNSIGNED or x.dtype in _UNSIGNED):
            return self.term(f"{x.text}.astype({dtype!r})", x.bound)
        return self.term(f"small({x.text}, {dtype!r})", SMALL)

    def small(self, shape: Shape, dtype: str, depth: int) -> Term:
        x = self.of(shape, depth)
        return x if x.dtype == dtype and x.bound <= SMALL else self.converted(x, dtype)

    def narrower(self, shape: Shape) -> Shape:
        """One that broadcasts to it."""
        if self.rng.random() < 0.5:
            return shape
        kept = shape[self.rng.randint(0, len(shape)) :]
        return tuple(self.rng.choice([n, n, 1]) for n in kept)

    def of(self, shape: Shape, depth: int) -> Term:
        """An expression of that shape, which is a NumPy scalar if the shape is empty."""
        if math.prod(shape) > MAX_ELEMENTS or len(shape) > 3:
            raise Unfit
        makers: list[Callable[[Shape, int], Term]] = [*[self._named] * 6, self._block, self._made]
        if depth > 0:
            makers = [self._named, *[self._binary, self._reduced] * 3, self._unary, self._where]
            makers += [self._part, self._product]
            makers += [self._running, self._rearranged, self._gathered, self._joined] * bool(shape)
        while True:
            try:
                found = self.rng.choice(makers)(shape, depth - 1)
            except Unfit:
                continue
            assert found.shape == shape, found
            return found

    def view(self, x: Term, shape: Shape) -> Term:
        rng = self.rng
        if x.shape == shape and rng.random() < 0.7:
            return x
        if len(x.shape) > 1 and rng.random() < 0.3:
            order = rng.sample(range(len(x.shape)), len(x.shape))
            suffix = rng.choice(["T", f"transpose({tuple(order)})"])
            x = self.term(f"{x.text}.{suffix}", x.bound, x)
        wanted = [n for n in shape if n > 1]
        if len(wanted) > len(x.shape):
            raise Unfit
        sliced = sorted(rng.sample(range(len(x.shape)), len(wanted)))
        keys, lengths = [], list(shape)
        for axis, extent in enumerate(x.shape):
            while axis in sliced and lengths[0] == 1:
                keys.append("None")
                del lengths[0]
            keys.append(
                self._slice(extent, lengths.pop(0)) if axis in sliced else self.index(extent)
            )
        if lengths and not wanted:  # NumPy would copy one element to give it axes.
            keys.append("...")
        return self.term(f"{x.text}[{', '.join(keys + ['None'] * len(lengths))}]", x.bound, x)

    def _slice(self, extent: int, length: int) -> str:
        if length > extent:
            raise Unfit
        step = self.rng.choice([1, 1, 2]) if 2 * length <= extent else 1
        first = self.rng.randint(0, extent - (length - 1) * step - 1)
        last = first + (length - 1) * step
        if self.rng.random() < 0.25:
            return f"{last}:{first - 1 if first else ''}:{-step}"
        return ":" if length == extent else f"{first}:{last + 1}:{step}"

    def _named(self, shape: Shape, depth: int) -> Term:
        arrays = list(self.arrays.values())
        return self.view(self.rng.choices(arrays, range(1, len(arrays) + 1))[0], shape)

    def _block(self, shape: Shape, depth: int) -> Term:
        x = self.rng.choice(list(self.arrays.values()))
        if len(x.shape) != len(shape):
            raise Unfit
        start, fill = self.start(x.shape, shape), self.rng.choice([0, 0, 1])
        return self.term(f"hal.load({x.text}, {start}, {shape}, {fill})", max(x.bound, 1))

    def _made(self, shape: Shape, depth: int) -> Term:
        dtype, size, number = self.rng.choice(self.dtypes), math.prod(shape), self.integers[-1]
        if not shape:
            return self.term(f"np.dtype({dtype!r}).type({number})", SMALL)
        if self.rng.random() < 0.3:
            return self.term(f"np.full({shape}, {number}, {dtype!r})", SMALL)
        return self.term(f"np.arange({size}, dtype='int32').reshape({shape})", size)

    def _operands(self, shape: Shape, depth: int) -> list[Term]:
        x, other = self.of(shape, depth), self.narrower(shape)
        y = self.small(other, x.dtype, depth) if self.rng.random() < 0.4 else self.of(other, depth)
        self.term(f"np.maximum({x.text}, {y.text})", max(x.bound, y.bound))
        return self.rng.sample([x, y], 2)

    def _binary(self, shape: Shape, depth: int) -> Term:
        x, y = self._operands(shape, depth)
        wraps = 1 << 64 if {x.dtype, y.dtype} <= {"bool", *_UNSIGNED} else 0
        text, bound = self.rng.choice(
            [("({} + {})", x.bound + y.bound)] * 2
            + [("({} - {})", x.bound + y.bound + wraps), ("({} * {})", x.bound * y.bound)]
            + [("np.maximum({}, {})", max(x.bound, y.bound)), ("({} < {})", 1)]
        )
        return self.term(text.format(x.text, y.text), bound)

    def _unary(self, shape: Shape, depth: int) -> Term:
        x = self.of(shape, depth)
        if self.rng.random() < 0.4:
            return self.converted(x, self.rng.choice(self.dtypes))
        text, bound = self.rng.choice(
            [("abs({})", x.bound), ("({} * 2 + 1)", 2 * x.bound + 1), ("np.clip({}, 0, 5)", 5)]
        )
        return self.term(text.format(x.text), bound)

    def _where(self, shape: Shape, depth: int) -> Term:
        test, (x, y) = self.of(self.narrower(shape), 0), self._operands(shape, depth)
        text = f"np.where({test.text} > 1, {x.text}, {y.text})"
        return self.term(text, max(x.bound, y.bound))

    def _reduced(self, shape: Shape, depth: int) -> Term:
        rng, whole = self.rng, list(shape)
        name = rng.choice(["sum"] * 5 + ["max", "min", "argmax", "argmin", "any", "all"])
        if 1 in shape and rng.random() < 0.7:
            whole[axis := shape.index(1)] = rng.choice(self.lengths)
            arguments = f"axis={axis}, keepdims=True"
        else:
            whole.insert(axis := rng.randint(0, len(shape)), rng.choice(self.lengths))
            arguments = str(rng.choice([axis, axis - len(whole)]))
            if rng.random() < 0.3 and not (shape and name.startswith("arg")):
                whole.append(rng.choice(self.lengths))
                arguments = f"({axis}, -1)" if shape else ""
        x, count = self.of(tuple(whole), depth), math.prod(whole) // math.prod(shape)
        bound = x.bound * count if name == "sum" else count if "arg" in name else x.bound
        if name == "sum" and x.dtype in HALVES and bound > _EXACT[x.dtype]:
            arguments += ", " * bool(arguments) + "dtype=np.float32"
        return self.term(f"{x.text}.{name}({arguments})", bound)

    def _running(self, shape: Shape, depth: int) -> Term:
        x, axis = self.of(shape, depth), self.rng.randrange(len(shape))
        return self.term(f"np.cumsum({x.text}, {axis})", x.bound * shape[axis])

    def _product(self, shape: Shape, depth: int) -> Term:
        inner = self.rng.choice(self.lengths)
        left, right = (*shape[:-1], inner), (inner, *shape[-1:])
        if len(shape) == 1 and self.rng.random() < 0.5:
            left, right = right[::-1], left
        if self.rng.random() < 0.3:
            x, y = self.of(left, depth), self.of(right, depth)
        else:
            dtype = self.rng.choice([*HALVES, "float32"])
            x, y = self.small(left, dtype, depth), self.small(right, dtype, depth)
        text = f"({x.text} @ {y.text})"
        if x.dtype in HALVES and y.dtype == x.dtype:
            text = f"np.matmul({x.text}, {y.text}, dtype=np.float32)"
        return self.term(text, x.bound * y.bound * inner)

    def _part(self, shape: Shape, depth: int) -> Term:
        larger = [n + self.rng.choice([0, 0, 1, n]) for n in shape]
        if not shape or self.rng.random() < 0.3:
            larger.insert(self.rng.randint(0, len(shape)), self.rng.choice([2, *self.lengths]))
        return self.view(self.of(tuple(larger), depth), shape)

    def _rearranged(self, shape: Shape, depth: int) -> Term:
        if self.rng.random() < 0.5:
            x = self.of(shape[::-1], depth)
            return self.term(f"{x.text}.T", x.bound, x)
        size = math.prod(shape)
        rows = self.rng.choice([n for n in range(1, size + 1) if size % n == 0])
        x = self.of(self.rng.choice([(size,), (rows, size // rows)]), depth)
        return self.term(f"{x.text}.reshape({shape})", x.bound, x)

    def _gathered(self, shape: Shape, depth: int) -> Term:
        axis, extent = self.rng.randrange(len(shape)), self.rng.choice(self.lengths)
        x = self.of((*shape[:axis], extent, *shape[axis + 1 :]), depth)
        chosen = f"{self.of(shape[axis : axis + 1], 0).text}.astype('int32') * 11 % {extent}"
        return self.term(f"{x.text}[{':, ' * axis}{chosen}]", x.bound)

    def _joined(self, shape: Shape, depth: int) -> Term:
        axis = self.rng.randrange(len(shape))
        if shape[axis] < 2:
            raise Unfit
        cut = self.rng.randrange(1, shape[axis])
        first, second = ((*shape[:axis], n, *shape[axis + 1 :]) for n in (cut, shape[axis] - cut))
        x = self.of(first, depth)
        y = self.small(second, x.dtype, 0)
        return self.term(f"np.concatenate(({x.text}, {y.text}), {axis})", max(x.bound, y.bound))
