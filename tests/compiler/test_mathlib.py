"""The math library against mpmath, under each arithmetic that a backend may give it."""

import functools
import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from mpmath import mp

from halden.compiler import ir, mathlib
from halden.compiler.evaluator import evaluate
from halden.compiler.mathlib import tables
from halden.compiler.signature import Type
from halden.compiler.verifier import verify
from halden.testing import accuracy

ROOT = Path(__file__).parents[2]
NAMES = sorted(ir.LIBRARY_MATH)
DTYPES = ["float32", "float64"]
UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
    "neg": np.negative, "not": np.invert, "abs": np.abs,
    "sqrt": np.sqrt, "floor": np.floor, "rint": np.rint,
}  # fmt: skip
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class Lanes:
    """Runs expanded IR over whole arrays.

    "fused" joins every sum with a product that feeds it. "loose" moves each inexact quotient and
    root to a neighbouring float, as a Vulkan device may. "flushing" turns subnormal operands and
    results into zeros. "partly flushing" spares comparisons, which a compiler may do on the bits.
    """

    def __init__(self, arithmetic):
        self.arithmetic = arithmetic
        self.values = {}
        self.products = {}
        self.random = np.random.default_rng(0)

    def expr(self, expr):
        match expr:
            case ir.Const():
                return np.array([expr.value], expr.type.dtype)
            case ir.Var():
                return self.values[expr]
            case ir.Cast():
                return self.expr(expr.value).astype(expr.type.dtype)
            case ir.Bitcast():
                return self.expr(expr.value).view(expr.type.dtype)
            case ir.Select():
                return np.where(*map(self.expr, (expr.condition, expr.then, expr.otherwise)))
            case ir.Unary():
                return UFUNCS[expr.op](self.expr(expr.value))
            case ir.Math():
                return self.apply(expr.name, self.expr(expr.args[0]))
        left, right = self.expr(expr.left), self.expr(expr.right)
        if expr.op in ("shl", "shr"):
            assert np.all((right >= 0) & (right < expr.type.bits))
        if expr.op in ("add", "sub") and expr.left in self.products:
            return fma(*self.products[expr.left], right if expr.op == "add" else -right)
        if expr.op in ("add", "sub") and expr.right in self.products:
            a, b = self.products[expr.right]
            return fma(a if expr.op == "add" else -a, b, left)
        return self.apply(expr.op, left, right)

    def apply(self, op, *operands):
        spared = self.arithmetic == "partly flushing" and op in COMPARISONS
        if self.arithmetic.endswith("flushing") and operands[0].dtype.kind == "f" and not spared:
            result = UFUNCS[op](*map(accuracy.flushed, operands))
            return result if op in COMPARISONS else accuracy.flushed(result)
        result = UFUNCS[op](*operands)
        if self.arithmetic == "loose" and op in ("div", "sqrt"):
            towards = self.random.choice([0, np.inf], len(result)).astype(result.dtype) * result
            inexact = np.isfinite(result) & (abs(np.frexp(result)[0]) > 0.5)
            result = np.where(inexact, np.nextafter(result, towards), result)
        return result

    def run(self, block, active):
        """Gives the lanes that did not break."""
        for statement in block:
            match statement:
                case ir.Assign(target, value):
                    new = self.expr(value)
                    self.values[target] = np.where(active, new, self.values.get(target, new))
                    fuses = self.arithmetic == "fused" and target.type.is_float
                    if fuses and isinstance(value, ir.Binary) and value.op == "mul":
                        self.products[target] = self.expr(value.left), self.expr(value.right)
                case ir.If(condition, then):
                    taken = active & self.expr(condition)
                    active = active & ~taken | self.run(then, taken)
                case ir.Loop(body):
                    looping = active
                    while looping.any():
                        looping = self.run(body, looping)
                case ir.Break():
                    active = np.zeros_like(active)
        return active


def fma(a, b, c):
    if a.dtype == np.float32:
        return (a.astype(float) * b + c).astype(np.float32)
    return np.frompyfunc(accuracy.c_function("fma", 3, Type.F64), 3, 1)(a, b, c).astype(float)


def expand(name, variables):
    numbers = itertools.count()
    return mathlib.expand(name, variables, lambda kind: ir.Var(f"m{next(numbers)}", kind))


def compute(name, args, arithmetic="plain"):
    variables = tuple(ir.Var(f"x{n}", Type(arg.dtype.name)) for n, arg in enumerate(args))
    block, result = expand(name, variables)
    lanes = Lanes(arithmetic)
    lanes.values.update(zip(variables, args, strict=True))
    with np.errstate(all="ignore"):
        lanes.run(block, np.ones(len(args[0]), bool))
    return lanes.values[result]


def truth(name, args):
    """The true values, and the units in their last place that float64 cannot hold."""
    values = accuracy.c_library(name, args)
    rest = np.zeros_like(values)
    if args[0].dtype == np.float32 or accuracy.BOUNDS[name][1] == 0:
        return values, rest
    function = {
        "exp2": lambda x: mp.power(2, x),
        "log2": lambda x: mp.log(x, 2),
        "pow": lambda x, y: mp.power(x, y).real,
        "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
        "tgamma": mp.gamma,
        "lgamma": lambda x: mp.loggamma(x).real,
    }.get(name) or getattr(mp, name)
    ordinary = np.all([np.isfinite(v) & (v != 0) for v in (values, *args)], axis=0)
    with mp.workprec(160):
        for n in np.flatnonzero(ordinary):
            exact = function(*(mp.mpf(float(arg[n])) for arg in args))
            rest[n] = (exact - float(values[n])) / math.ulp(values[n])
    return values, rest


@functools.cache
def documented_bounds():
    """For each function, the four numbers in its row of the manual's table."""
    rows = {}
    page = (ROOT / "docs/math.md").read_text(encoding="utf-8")
    for line in page.partition("## Fast math")[0].splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if line.startswith("| `") and len(cells) == 5:
            for name in cells[0].replace("`", "").split(", "):
                rows[name] = tuple(map(float, cells[1:]))
    return rows


def assert_within(bound, name, args, found, true, rest):
    errors = accuracy.errors(name, args, found, true, rest, lgamma_floor=1)
    worst = errors.argmax()
    where = ", ".join(repr(arg[worst]) for arg in args)
    assert errors[worst] <= bound, f"{name}({where}) is {found[worst]!r}, not {true[worst]!r}"


def test_the_manual_gives_the_bounds_that_devices_are_held_to():
    assert {name: row[2:] for name, row in documented_bounds().items()} == accuracy.BOUNDS
    assert set(accuracy.BOUNDS) == ir.LIBRARY_MATH


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_errors_stay_within_the_documented_bounds(name, dtype):
    column = DTYPES.index(dtype)
    args = accuracy.arguments(name, dtype, [20_000, 1500][column])
    true, rest = truth(name, args)
    own, anywhere = documented_bounds()[name][column::2]
    for arithmetic, bound in [("plain", own), ("fused", own), ("loose", anywhere)]:
        assert_within(bound, name, args, compute(name, args, arithmetic), true, rest)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_flushing_loses_only_subnormal_arguments_and_results(name, dtype):
    drawn = accuracy.arguments(name, dtype, 300), accuracy.tiny_arguments(name, dtype, 600)
    args = list(map(np.concatenate, zip(*drawn, strict=True)))
    bound = documented_bounds()[name][DTYPES.index(dtype)] + 0.5 * (dtype == "float64")
    for arithmetic in ("plain", "flushing", "partly flushing"):
        found = compute(name, args, arithmetic)
        errors = accuracy.device_errors(name, args, found, flushes=arithmetic != "plain")
        worst = errors.argmax()
        assert errors[worst] <= bound, (arithmetic, [arg[worst] for arg in args], found[worst])


@pytest.mark.parametrize(
    ("name", "argument", "found", "allowed"),
    [
        ("log", 1e-40, -math.inf, True),
        ("log", 1e-40, -104.7, False),
        ("log", 2e-38, -math.inf, False),
        ("exp", -90, 0.0, True),
        ("exp", -90, -0.0, False),
        ("exp", -90, 1e-40, False),
        ("exp", -87, 0.0, False),
        ("asin", 2, 0.0, False),
    ],
)
def test_a_device_that_flushes_is_allowed_that_and_no_more(name, argument, found, allowed):
    args, found = [np.float32([argument])], np.float32([found])
    assert (accuracy.device_errors(name, args, found, flushes=True) <= 3) == allowed
    assert accuracy.device_errors(name, args, found, flushes=False) > 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_angles_nearest_to_multiples_of_a_right_angle(dtype):
    """For each exponent, continued fractions give the significands that cancel the most."""
    limits = np.finfo(dtype)
    angles = []
    with mp.workprec(limits.maxexp + 300):
        for exponent in range(-limits.nmant, limits.maxexp - limits.nmant):
            rest, earlier, best = mp.frac(mp.ldexp(2 / mp.pi, exponent)), 0, 1
            while (following := int(1 / rest) * best + earlier) < 2 ** (limits.nmant + 1):
                rest, earlier, best = mp.frac(1 / rest), best, following
            angles.append(math.ldexp(best, exponent))
    args = [np.array(angles, dtype)]
    for name in ("sin", "cos", "tan"):
        bound = documented_bounds()[name][DTYPES.index(dtype)]
        assert_within(bound, name, args, compute(name, args), *truth(name, args))


@pytest.mark.parametrize("arithmetic", ["plain", "fused"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_people_expect_to_be_exact(dtype, arithmetic):
    limits = np.finfo(dtype)
    twos = range(limits.minexp - limits.nmant, limits.maxexp)
    powers = [(b, n, b**n) for b in range(-40, 41) for n in range(30) if abs(b**n) < 2**24]
    cases = {
        "exp": [(0, 1)],
        "exp2": [(n, 2.0**n) for n in twos],
        "log": [(1, 0)],
        "log2": [(2.0**n, n) for n in twos],
        "log10": [(10**n, n) for n in range(11)],
        "pow": powers + [(n * n, 0.5, n) for n in range(999)] + [(2, n, 2.0**n) for n in twos],
        "cbrt": [(n**3, n) for n in range(-255, 256)],
        "hypot": [(3, 4, 5), (5, -12, 13)],
        "cos": [(0, 1), (math.pi, -1)],
        "sin": [(math.pi / 2, 1)],
        "cosh": [(0, 1)],
        "asin": [(1, math.pi / 2)],
        "acos": [(1, 0), (0, math.pi / 2), (-1, math.pi)],
        "atan": [(1, math.pi / 4), (math.inf, math.pi / 2)],
        "atan2": [(1, 1, math.pi / 4), (0, -1, math.pi), (1, 0, math.pi / 2)],
        "erfc": [(0, 1), (-30, 2)],
        "tgamma": [(n + 1, math.factorial(n)) for n in range(14)],
        "lgamma": [(1, 0), (2, 0)],
    }
    for name, rows in cases.items():
        *args, wanted = np.array(rows, dtype).T.copy()
        np.testing.assert_array_equal(compute(name, args, arithmetic), wanted, name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_expansions_are_valid_low_level_ir(sketch, name, dtype):
    args = accuracy.arguments(name, dtype, 20)
    out = np.zeros_like(args[0])
    k = sketch(out, *args)
    item, variables = ir.Id("global"), tuple(k.var(Type(dtype)) for _ in args)
    loads = [ir.Load(v, memory, item) for v, memory in zip(variables, k.memory[1:], strict=True)]
    block, result = expand(name, variables)
    kernel = k.kernel(*loads, *block, ir.Store(k.memory[0], item, result))
    verify(kernel, lowered=True)
    assert dtype == "float64" or "float64" not in repr(block)
    evaluate(kernel, k.launch(len(out)))
    np.testing.assert_array_equal(out, compute(name, args))


def test_the_float32_tables_are_what_the_generator_derives():
    with mp.workprec(mp.prec):
        generator = runpy.run_path(str(ROOT / "core/tools/generate_math_tables.py"))
        for fit in generator["fits"](24):
            assert getattr(tables, fit.name)[Type.F32] == tuple(generator["solve"](fit, 24))
