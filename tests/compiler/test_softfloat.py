"""float64 in integer arithmetic, run by the evaluator, against the host's own floats."""

import itertools
import math
import operator
import os

import numpy as np
import pytest

from halden.compiler import ir, walk
from halden.compiler.evaluator import evaluate
from halden.compiler.passes.lowering import lower
from halden.compiler.signature import Type
from halden.compiler.softfloat import emulate_float64
from halden.testing import accuracy

#: `HALDEN_SOFTFLOAT_CASES=5000 pytest tests/compiler/test_softfloat.py` searches longer.
COUNT = int(os.environ.get("HALDEN_SOFTFLOAT_CASES", "300"))
TINY, LEAST_NORMAL, HUGE = 5e-324, 2.0**-1022, 1.7976931348623157e308
SIZES = [
    *(0, TINY, 3 * TINY, LEAST_NORMAL - TINY, LEAST_NORMAL, 2.0**-537, 0.1, 0.5 - 2**-54, 0.5),
    *(1 - 2**-53, 1, 1 + 2**-52, 1.5, 2 - 2**-52, 3, 2.0**52 + 1, 2.0**970, HUGE, math.inf),
]
EDGES = np.array([math.nan, *SIZES, *(-float(size) for size in SIZES)])


def floats(seed, exponents):
    """Significands with long runs of equal bits, where ties and carries are, or with none."""
    random = np.random.default_rng(seed)
    plain = random.integers(0, 1 << 52, COUNT)
    ends = 1 << random.integers(0, 53, (3, COUNT))
    kinds = [
        plain,
        plain & -ends[0],
        plain | ends[0] - 1,
        (ends[0] ^ ends[1] - ends[2]) % (1 << 52),
    ]
    significands = np.choose(random.integers(0, 4, COUNT), kinds) + (1 << 52)
    with np.errstate(all="ignore"):
        sizes = np.ldexp(significands.astype(float), random.choice(exponents, COUNT) - 52)
    return sizes * random.choice([-1, 1], COUNT)


def pairs():
    """Every pair of edges, then pairs whose results cancel, overflow, vanish or do neither."""
    ranges = [
        (range(-2, 3), range(-2, 3)),
        (range(-60, 60), range(1)),
        (range(-1074, 1024), range(-1074, 1024)),
        ([*range(-1074, -1015), 1022, 1023], [*range(-3, 4), *range(-1030, -1020), 1023]),
    ]
    drawn = [[floats([n, side], each[side]) for n, each in enumerate(ranges)] for side in (0, 1)]
    edges = np.array(list(itertools.product(EDGES, repeat=2))).T
    return [np.concatenate([edges[side], *drawn[side]]) for side in (0, 1)]


def singles():
    powers = [range(-3, 66), range(-1074, 1024), range(-152, -124), range(-27, 17), [127, 128]]
    return np.concatenate([EDGES, *(floats(n, each) for n, each in enumerate(powers))])


@pytest.fixture
def emulated(sketch):
    """`emulated(expression, *arrays)` applies a function that makes IR to each element."""

    def run(expression, *arrays, lowered=True):
        kinds = [Type(array.dtype.name) for array in arrays]
        operands = [ir.Var(f"x{n}", kind) for n, kind in enumerate(kinds)]
        result = expression(*operands)
        out = np.zeros(len(arrays[0]), result.type.dtype)
        s = sketch(*(a.view("uint64") if a.dtype == "float64" else a for a in (out, *arrays)))
        body, i = [], ir.Id("global")
        for operand, memory in zip(operands, s.memory[1:], strict=True):
            raw = s.var(memory.type)
            value = ir.Bitcast(raw, Type.F64) if operand.type is Type.F64 else raw
            body += [ir.Load(raw, memory, i), ir.Assign(operand, value)]
        result = ir.Bitcast(result, Type.U64) if result.type is Type.F64 else result
        kernel = emulate_float64(s.kernel(*body, ir.Store(s.memory[0], i, result)))
        kernel = lower(kernel) if lowered else kernel
        roots = [root for each in walk.statements(kernel.body) for root in walk.expressions(each)]
        assert Type.F64 not in {expr.type for expr in walk.subexpressions(*roots)}
        evaluate(kernel, s.launch(len(out)))
        return out

    return run


def assert_same(found, function, *args):
    with np.errstate(all="ignore"):
        wanted = function(*args)
    bits = f"u{found.itemsize}"
    wrong = (found.view(bits) != wanted.view(bits)) & ((found == found) | (wanted == wanted))
    shown = [(*(arg[n] for arg in args), found[n], wanted[n]) for n in np.flatnonzero(wrong)[:5]]
    assert not shown, "the operands, what was found, and what is right"


BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@pytest.mark.parametrize("op", BINARY)
def test_arithmetic_gives_the_hosts_bits(emulated, op):
    x, y = pairs()
    assert_same(emulated(lambda a, b: ir.Binary(op, a, b), x, y), BINARY[op], x, y)


@pytest.mark.parametrize("op", BINARY)
def test_a_constant_operand_changes_nothing(emulated, op):
    x = singles()[::7].copy()
    for value in (-0.0, 0.25, -0.1, TINY, math.inf):
        c = ir.Const(value, Type.F64)
        found = emulated(lambda a, c=c: ir.Binary(op, a, c), x, lowered=False)
        assert_same(found, BINARY[op], x, np.full_like(x, value))
        found = emulated(lambda a, c=c: ir.Binary(op, c, a), x, lowered=False)
        assert_same(found, BINARY[op], np.full_like(x, value), x)


def test_a_result_that_overflowed_or_vanished_is_right_as_an_operand(emulated):
    def chain(a, b):
        product, quotient = ir.Binary("mul", a, b), ir.Binary("div", a, b)
        total = ir.Binary("add", product, ir.Math("floor", (quotient,)))
        return ir.Binary("div", ir.Math("sqrt", (total,)), ir.Binary("sub", quotient, a))

    x, y = pairs()
    found = emulated(chain, x, y)
    assert_same(found, lambda a, b: np.sqrt(a * b + np.floor(a / b)) / (a / b - a), x, y)


@pytest.mark.parametrize("op", ["eq", "ne", "lt", "ge"])
def test_comparisons(emulated, op):
    x, y = (each[: len(EDGES) ** 2 + COUNT] for each in pairs())
    assert_same(emulated(lambda a, b: ir.Compare(op, a, b), x, y), getattr(operator, op), x, y)


@pytest.mark.parametrize("name", ["sqrt", "floor", "ceil", "trunc", "rint"])
def test_roots_and_whole_numbers_give_the_hosts_bits(emulated, name):
    squares = np.square(floats(9, range(-20, 20)).astype("float32"), dtype=float)
    x = np.concatenate([singles(), squares, np.nextafter(squares, 0)])
    assert_same(emulated(lambda a: ir.Math(name, (a,)), x), getattr(np, name), x)


@pytest.mark.parametrize("kind", [kind for kind in Type if kind is not Type.F64], ids=str)
def test_conversions_both_ways(emulated, kind):
    x = singles()
    if kind.is_integer:
        limits = np.iinfo(kind.dtype)
        x = x[(x >= limits.min) & (x < limits.max + 1)]
    assert_same(emulated(lambda a: ir.Cast(a, kind), x), lambda a: a.astype(kind.dtype), x)
    with np.errstate(all="ignore"):
        narrow = x.astype(kind.dtype)
    if kind.is_integer:
        # Past 2**53 these are the ties, and their neighbours.
        halves = (np.spacing(abs(x)) // 2).astype(kind.dtype)
        ends = np.array([limits.min, limits.max], kind.dtype)
        narrow = np.concatenate([ends, narrow + halves, narrow + halves + 1])
    assert_same(emulated(lambda a: ir.Cast(a, Type.F64), narrow), np.float64, narrow)


#: Those written for integers, and two that emulate the math library's code.
QUICK = [
    *("exp", "exp2", "log", "log2", "log10", "pow", "sin", "cos", "tan", "fmod", "copysign"),
    *("nextafter", "hypot"),
]


@pytest.mark.parametrize("name", accuracy.BOUNDS if COUNT > 300 else QUICK)
def test_functions_keep_their_error_bounds(emulated, name):
    args = accuracy.arguments(name, "float64", COUNT // 2)
    if name in ("sin", "cos", "tan"):
        # Of all floats, this is the nearest to a multiple of pi/2.
        args = [np.append(args[0], 6381956970095103 * 2.0**797)]
    found = emulated(lambda *xs: ir.Math(name, xs), *args, lowered=False)
    errors = accuracy.errors(name, args, found, accuracy.c_library(name, args))
    assert errors.max() <= accuracy.BOUNDS[name][1], [arg[errors.argmax()] for arg in args]


def test_powers_and_logarithms_that_a_float_holds_are_exact(emulated):
    k = np.arange(23.0)
    for base in (2.0, 3.0, -10.0, 0.5):
        bases, exact = np.full_like(k, base), np.array([base**n for n in range(23)])
        assert (emulated(lambda *xs: ir.Math("pow", xs), bases, k, lowered=False) == exact).all()
    for name, base in (("log2", 2), ("log10", 10)):
        powers = np.array([float(base**n) for n in range(23)])
        found = emulated(lambda x, name=name: ir.Math(name, (x,)), powers, lowered=False)
        assert (found == k).all()
