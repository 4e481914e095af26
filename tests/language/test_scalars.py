"""Every operator and scalar function, over pairs of types, against Python and NumPy themselves.

HALDEN_TEST_ALL_TYPES=1 takes every pair of types instead of a seeded sample.
"""

import itertools
import math
import os
import random

import numpy as np
import pytest

from halden.compiler.frontend import ufuncs
from halden.compiler.signature import Type
from halden.errors import CompileError
from halden.testing.conformance.kernel_oracle import edge_values

VALUES = {kind.value: list(edge_values(kind.dtype)) for kind in Type} | {
    "Python bool": [False, True],
    "Python int": [0, 1, 2, -1, -3, 7, 63, 127, 128, -129, 300, 70000],
    "Python float": [0.0, -0.0, 1.0, 0.1, -2.5, 3.5, 300.7, 1e10, math.inf, math.nan],
}
EVERY_TYPE = bool(os.environ.get("HALDEN_TEST_ALL_TYPES"))
EXACT_UFUNCS = """
    add subtract multiply true_divide floor_divide remainder fmod left_shift right_shift invert
    bitwise_and bitwise_or bitwise_xor bitwise_count logical_and logical_or logical_xor logical_not
    negative positive absolute fabs sign signbit square isnan isinf isfinite floor ceil trunc rint
    sqrt copysign equal not_equal less less_equal greater greater_equal
""".split()  # noqa: SIM905


def ufunc_call(ufunc):
    return f"np.{ufunc.__name__}({', '.join('ab'[: ufunc.nin])})"


def is_integer(value):
    return isinstance(value, int | np.integer | np.bool_)


def is_documented_difference(text, args, found, wanted):
    a, b = args[0], args[-1]
    if wanted is ZeroDivisionError:
        return "**" in text or not all(map(is_integer, args))
    if found is ZeroDivisionError:
        return b == 0 and all(map(is_integer, args))
    if isinstance(wanted, str) and wanted.lstrip("-").isdigit():
        wrapped = (int(wanted) + 2**63) % 2**64 - 2**63
        return wrapped != int(wanted) and found in (str(wrapped), OverflowError)
    # NumPy leaves open the sign of a zero minimum, and casts of floats that do not fit.
    if any(name in text for name in ("minimum", "maximum", "fmin", "fmax", "clip")):
        return isinstance(found, str) and found.replace("-0.0", "0.0") == wanted.replace(
            "-0.0", "0.0"
        )
    return "int" in text and isinstance(a, np.floating) and not 0 <= a < 128 and "np." in text


@pytest.fixture
def compare(define, as_kernel, as_python):
    def run(text, same=lambda found, wanted: found == wanted, keep=lambda *args: True, pairs=10):
        names = "ab" if "b)" in text or text.endswith("b") else "a"
        function = define(f"def f({', '.join(names)}): return {text}")
        rng, compared = random.Random(text), 0
        combinations = list(itertools.product(VALUES, repeat=len(names)))
        if len(names) == 2 and not EVERY_TYPE:
            combinations = rng.sample(combinations, pairs) + [(k, k) for k in list(VALUES)[-3:]]
        for kinds in combinations:
            cases = [c for c in itertools.product(*(VALUES[kind] for kind in kinds)) if keep(*c)]
            try:
                kernel = as_kernel(function, *(VALUES[kind][0] for kind in kinds))
            except CompileError:
                assert {as_python(function, *case) for case in cases} <= {TypeError}, kinds
                continue
            for args in cases if EVERY_TYPE else rng.sample(cases, min(len(cases), 40)):
                found, wanted = kernel(*args), as_python(function, *args)
                # A kernel may take what NumPy's scalars lack a method for.
                if wanted is not TypeError:
                    compared += 1
                    assert same(found, wanted) or is_documented_difference(
                        text, args, found, wanted
                    ), f"{text} of {args!r} is {found}, not {wanted}"
        assert compared

    return run


@pytest.mark.parametrize(
    "text",
    [
        *(f"a {op} b" for op in ["+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>", "/"]),
        *(f"a {op} b" for op in ["<", "<=", "==", "!=", ">", ">="]),
        *["-a", "+a", "~a", "not a", "abs(a)", "divmod(a, b)", "a ** 2", "a ** 0", "a + 1"],
        *["a * 0.1", "3 - a", "a < -1", "a == 300", "a // -2", "a % 3", "a << 2", "1 >> a"],
        *["int(a)", "float(a)", "bool(a)", "round(a)", "math.trunc(a)", "math.isnan(a)"],
        *["math.fabs(a)", "math.copysign(a, b)", "np.round(a)", "np.clip(a, -1, 200)"],
        *[f"np.{kind.value}(a)" for kind in Type],
        *[ufunc_call(getattr(np, name)) for name in EXACT_UFUNCS],
        *[f"np.{name}(a, b)" for name in ("minimum", "maximum", "fmin", "fmax")],
    ],
)
def test_the_value_and_type_are_pythons(compare, text):
    def small_shift(*args):
        return "<<" not in text or not isinstance(args[-1], int) or args[-1] <= 300

    compare(text, keep=small_shift)


@pytest.mark.parametrize("text", ["math.floor(a)", "math.ceil(a)"])
def test_rounding_to_an_int(compare, text):
    compare(text, keep=lambda a: not isinstance(a, np.integer) or abs(int(a)) <= 2**53)


@pytest.mark.parametrize("text", ["min(a, b)", "max(a, b)", "a or b", "a and b"])
def test_a_choice_keeps_the_type_of_the_chosen(compare, text):
    compare(text, pairs=30)


def close(found, wanted):
    if not isinstance(found, str) or not isinstance(wanted, str):
        return found is wanted or (wanted in (ValueError, OverflowError) and "n" in str(found))
    x, y = (eval(text, {"np": np, "inf": math.inf, "nan": math.nan}) for text in (found, wanted))
    if type(x) is not type(y) or is_integer(x):
        return found == wanted
    return bool(np.isclose(x, y, rtol=8 * np.finfo(type(x)).eps, atol=0, equal_nan=True))


@pytest.mark.parametrize(
    "text",
    [
        *sorted(
            ufunc_call(ufunc)
            for ufunc in ufuncs.OPERATIONS
            if ufunc.__name__ not in [*EXACT_UFUNCS, "divide", "reciprocal", "nextafter"]
        ),
        *[f"math.{name}(a)" for name in ("sqrt", "exp", "log", "sin", "atan", "erf", "gamma")],
        *["math.degrees(a)", "math.atan2(a, b)", "math.hypot(a, b)", "math.pow(a, b)"],
        *["a ** b", "abs(a) ** 0.5", "a ** -1.0", "a ** 3"],
    ],
)
def test_a_math_function_has_pythons_type_and_nearly_its_value(compare, text):
    def real_and_small(*args):
        a, b = args[0], args[-1]
        if a == -math.inf and float(b) == -(2**63):
            return False  # The evaluator uses powl, which glibc gets wrong for this on x86-64.
        if text != "a ** b" or isinstance(a, np.generic) or isinstance(b, np.generic):
            # NumPy's function, unlike its operator, takes a square root for this.
            return "power" not in text or a != -math.inf
        return b <= 63 and (b >= 0 if is_integer(a) and is_integer(b) else a > 0)

    compare(text, close, real_and_small, pairs=4)


@pytest.mark.parametrize("dtype", [kind.value for kind in Type])
def test_a_store_converts_as_numpy_does(define, as_kernel, as_python, dtype):
    function = define("""
        def f(cell, a):
            cell[0] = a
            return cell[0]
    """)
    cell = np.zeros(1, dtype)
    for values in VALUES.values():
        kernel = as_kernel(function, cell, values[0])
        for a in values:
            if not (dtype[0] == "u" and isinstance(a, np.floating) and not 0 <= a < 256):
                assert kernel(cell, a) == as_python(function, cell, a), repr(a)


@pytest.mark.parametrize("op", ["+", "-", "*", "/", "//", "%", "<<", ">>", "**", "<", "=="])
def test_constants_fold_to_what_runs(define, as_kernel, op):
    rng = random.Random(op)
    function = define(f"def f(a, b): return a {op} b")
    for _ in range(40):
        a, b = (rng.choice(VALUES[rng.choice(list(VALUES))]) for _ in range(2))
        if op == "**" and not (b >= 0 and is_integer(a) and is_integer(b)):
            continue
        try:
            running = as_kernel(function, a, b)(a, b)
        except CompileError:
            continue
        folded = define(f"def f():\n a, b = A, B\n return a {op} b", A=a, B=b)
        assert as_kernel(folded)() == running, (a, b)
