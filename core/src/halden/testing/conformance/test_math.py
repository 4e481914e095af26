"""Every math function keeps its documented error bound, and C's special values.

Subnormal numbers count like any others, except in a type for which the device says it flushes them.
"""

import math

import numpy as np
import pytest

import halden as hal
from halden.testing import accuracy

CASES, TINY_CASES = 700, 200


@hal.kernel
def exponentials(out, x, y):
    i = hal.global_id(0)
    out[0, i] = np.exp(x[0, i])
    out[1, i] = np.exp2(x[1, i])
    out[2, i] = np.expm1(x[2, i])
    out[3, i] = np.sinh(x[3, i])
    out[4, i] = np.cosh(x[4, i])
    out[5, i] = np.tanh(x[5, i])
    out[6, i] = np.log(x[6, i])
    out[7, i] = np.log2(x[7, i])
    out[8, i] = np.log10(x[8, i])
    out[9, i] = np.log1p(x[9, i])
    out[10, i] = np.arcsinh(x[10, i])
    out[11, i] = np.arccosh(x[11, i])
    out[12, i] = np.arctanh(x[12, i])


@hal.kernel
def angles(out, x, y):
    i = hal.global_id(0)
    out[0, i] = np.sin(x[0, i])
    out[1, i] = np.cos(x[1, i])
    out[2, i] = np.tan(x[2, i])
    out[3, i] = np.arcsin(x[3, i])
    out[4, i] = np.arccos(x[4, i])
    out[5, i] = np.arctan(x[5, i])
    out[6, i] = np.arctan2(x[6, i], y[6, i])


@hal.kernel
def powers(out, x, y):
    i = hal.global_id(0)
    out[0, i] = np.power(x[0, i], y[0, i])
    out[1, i] = np.cbrt(x[1, i])
    out[2, i] = np.hypot(x[2, i], y[2, i])
    out[3, i] = np.fmod(x[3, i], y[3, i])
    out[4, i] = np.copysign(x[4, i], y[4, i])
    out[5, i] = np.nextafter(x[5, i], y[5, i])


@hal.kernel
def special_functions(out, x, y):
    i = hal.global_id(0)
    out[0, i] = math.erf(x[0, i])
    out[1, i] = math.erfc(x[1, i])
    out[2, i] = math.gamma(x[2, i])
    out[3, i] = math.lgamma(x[3, i])


FAMILIES = {
    "exponentials": (
        exponentials,
        "exp exp2 expm1 sinh cosh tanh log log2 log10 log1p asinh acosh atanh",
    ),
    "angles": (angles, "sin cos tan asin acos atan atan2"),
    "powers": (powers, "pow cbrt hypot fmod copysign nextafter"),
    "special_functions": (special_functions, "erf erfc tgamma lgamma"),
}
DTYPES = ["float32", pytest.param("float64", marks=pytest.mark.needs(hal.Feature.FLOAT64))]


def cases_of(name, dtype):
    drawn = accuracy.arguments(name, dtype, CASES), accuracy.tiny_arguments(name, dtype, TINY_CASES)
    return [np.concatenate([spread[:CASES], tiny]) for spread, tiny in zip(*drawn, strict=True)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_functions_keep_their_error_bounds(device, family, dtype):
    kernel, names = FAMILIES[family][0], FAMILIES[family][1].split()
    cases = [cases_of(name, dtype) for name in names]
    x, y = (hal.array(np.stack([args[n] for args in cases])) for n in (0, -1))
    out = hal.empty(x.shape, dtype)
    kernel(out, x, y, over=CASES + TINY_CASES)

    faults = []
    for name, args, found in zip(names, cases, out.numpy(), strict=True):
        errors = accuracy.device_errors(name, args, found, dtype in device.info.flushes_subnormals)
        bound = accuracy.BOUNDS[name][dtype == "float64"]
        if dtype == "float64":
            # The reference is itself rounded to float64.
            errors -= 0.5
        if errors.max() > bound:
            worst, true = errors.argmax(), accuracy.c_library(name, args)
            call = f"{name}({', '.join(str(arg[worst]) for arg in args)})"
            faults.append(f"{call} is {found[worst]!s}, not {true[worst]}: over {bound} ULP")
    assert not faults, "\n".join(faults)


@hal.kernel
def basic_operations(out, left, right):
    i = hal.global_id(0)
    x, y = left[i], right[i]
    out[0, i] = x + y
    out[1, i] = x - y
    out[2, i] = x * y
    out[3, i] = x / y
    out[4, i] = np.sqrt(x)
    out[5, i] = np.floor(x)
    out[6, i] = x < y
    out[7, i] = x == y


BASIC_OPERATIONS = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide,
    "sqrt": lambda x, y: np.sqrt(x), "floor": lambda x, y: np.floor(x),
    "<": np.less, "==": np.equal,
}  # fmt: skip


@pytest.mark.parametrize(
    "dtype", [pytest.param("float16", marks=pytest.mark.needs(hal.Feature.FLOAT16)), *DTYPES]
)
def test_subnormal_numbers_are_kept_unless_the_device_says_otherwise(device, dtype):
    args = accuracy.tiny_arguments("hypot", dtype, TINY_CASES)
    out = hal.empty((len(BASIC_OPERATIONS), TINY_CASES), dtype)
    basic_operations(out, *map(hal.array, args), over=TINY_CASES)

    flushes = dtype in device.info.flushes_subnormals
    for (name, operation), found in zip(BASIC_OPERATIONS.items(), out.numpy(), strict=True):
        with np.errstate(all="ignore"):
            allowed = [operation(*each).astype(dtype) for each in accuracy.readings(args, flushes)]
        right = accuracy.is_among(found, allowed, flushes)
        if name in ("/", "sqrt"):
            # A backend may be a few units off in these two.
            right |= np.isclose(found, allowed, *tolerances(dtype)).any(axis=0)
        x, y, result, true = (each[right.argmin()] for each in (*args, found, allowed[0]))
        assert right.all(), f"{name} of {x!s} and {y!s} is {result!s}, not {true!s}"


def tolerances(dtype):
    limits = np.finfo(dtype)
    return 3 * limits.eps, limits.smallest_subnormal
