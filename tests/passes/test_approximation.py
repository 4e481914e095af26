"""Which operators `fast_math` leaves in lowered IR. The conformance suite tests their errors."""

import math
from collections import Counter

import numpy as np
import pytest

import halden as hal
from halden.backend import ArrayType, Type, codegen, ir
from halden.backend.codegen import walk
from halden.compiler import frontend, printer
from halden.compiler.arguments import Signature
from halden.compiler.softfloat import emulate_float64
from halden.compiler.translation import Options

EVERYTHING = ir.LIBRARY_MATH | ir.APPROXIMATE_MATH


def translate(formula, fast_math=True, kind=Type.F32):
    def kernel(out, x, y):
        i = hal.global_id(0)
        out[i] = formula(x[i], y[i])

    signature = Signature((ArrayType(kind, 1),) * 3, rank=1)
    return frontend.translate(kernel, signature, Options(False, fast_math)).kernel


def slow_operators(kernel, native=EVERYTHING):
    lowered = codegen.lower(kernel, native)
    codegen.verify(lowered, lowered=True)
    roots = [expr for each in walk.statements(lowered.body) for expr in walk.expressions(each)]
    return Counter(
        expr.name if isinstance(expr, ir.Math) else "div"
        for expr in walk.subexpressions(*roots)
        if isinstance(expr, ir.Math) or (getattr(expr, "op", "") == "div" and expr.type.is_float)
    )


def cubed_root(x, y):
    distance = np.sqrt(y)
    return x / (distance * distance * distance)


def root_of_product(x, y):
    square = x * y
    return x / (np.sqrt(square) * square)


def root_of_an_old_value(x, y):
    root = np.sqrt(y)
    if x > 0:
        y = y + 1
    return x / (y * root)


def everything(x, y):
    return np.sin(x) / np.sqrt(y) + np.tanh(x) * np.log(y) + x**y + x**-1.5 + np.exp(x) / y


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x, y: 1 / np.sqrt(y), "rsqrt"),
        (lambda x, y: x / np.sqrt(y), "rsqrt"),
        (lambda x, y: x / (y * np.sqrt(y)), "rsqrt"),
        (lambda x, y: x / np.sqrt(y) ** 3, "rsqrt"),
        (cubed_root, "rsqrt"),
        (root_of_product, "rsqrt"),
        (lambda x, y: y**-0.5, "rsqrt"),
        (lambda x, y: x * y**-1.5, "rsqrt"),
        (lambda x, y: x / y, "rcp"),
        (lambda x, y: x**-2, "rcp"),
        (lambda x, y: x / 10, ""),
        (lambda x, y: x / (x * np.sqrt(y)), "rcp sqrt"),
        (root_of_an_old_value, "rcp sqrt"),
        (lambda x, y: math.exp(x), "exp2"),
        (lambda x, y: np.sin(x) * np.cos(y) * np.log10(x), "sin cos log2"),
        (lambda x, y: np.tanh(x), "exp2 rcp"),
    ],
)
def test_each_spelling_takes_the_fewest_instructions(formula, expected):
    assert slow_operators(translate(formula)) == {f"approx_{name}": 1 for name in expected.split()}


def test_approximations_need_the_kernels_leave_and_the_backends():
    for kernel, native in [
        (translate(everything, fast_math=False), EVERYTHING),
        (translate(everything, kind=Type.F64), EVERYTHING),
        (translate(everything), ir.LIBRARY_MATH),
        (translate(everything), frozenset()),
    ]:
        assert ir.APPROXIMATE_MATH.isdisjoint(slow_operators(kernel, native))
    for name in ir.APPROXIMATE_MATH:
        used = slow_operators(translate(everything), ir.LIBRARY_MATH | {name})
        assert ir.APPROXIMATE_MATH & used.keys() <= {name}


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x // y + x % y,
        lambda x, y: np.floor(x / y + 0.5),
        lambda x, y: int(abs(x / y)),
        lambda x, y: np.ceil(np.log2(x)),
        lambda x, y: float(x / y) // 2,
        lambda x, y: np.arctan2(x, y) + np.cbrt(x) + np.hypot(x, y) + np.fmod(x, y),
    ],
)
def test_what_is_rounded_and_the_librarys_own_steps_stay_exact(formula):
    kernel = translate(formula)
    for version in (kernel, emulate_float64(kernel)):
        assert ir.APPROXIMATE_MATH.isdisjoint(slow_operators(version, ir.APPROXIMATE_MATH))


def test_the_option_changes_the_caches_key_and_is_serialised():
    exact, fast = (translate(everything, fast_math) for fast_math in (False, True))
    assert exact.body == fast.body
    assert printer.digest(exact) != printer.digest(fast)
    assert codegen.kernel_from_bytes(codegen.kernel_to_bytes(fast)).info.fast_math


def test_a_quotient_of_float64_is_exact_even_on_its_way_to_float32():
    @hal.kernel(fast_math=True)
    def divide(x):
        x[0] = np.float64(x[0]) / np.float64(x[1])

    with hal.use("mock"):
        assert "cast<float64>" in divide.ir(np.ones(2, "float32"), over=1)
