"""Complex numbers and bfloat16, against NumPy, cmath and ml_dtypes themselves."""

import cmath
import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest

import halden as hal
from halden.compiler.frontend import complex_numbers
from halden.testing.conformance.kernel_oracle import complex_error, run

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, math.inf, -math.inf, math.nan]
EXACT = "add subtract negative positive conjugate rint equal not_equal less less_equal greater"
EXACT += " greater_equal minimum maximum fmin fmax isnan isinf isfinite"
bfloat16 = ml_dtypes.bfloat16


def samples(dtype):
    """Special values; then numbers of every size, and some beside the branch points and cuts."""
    rng, info = random.Random(0), np.finfo(dtype)

    def part():
        near = rng.choice([0, 1]) + rng.choice([1, -1]) * 10 ** rng.uniform(-7, -1)
        far = math.exp(rng.uniform(math.log(info.tiny), math.log(info.max)))
        return rng.choice([1, -1]) * rng.choice([near, far, rng.uniform(0, 4), rng.uniform(0, 99)])

    special = [complex(*pair) for pair in itertools.product(SPECIAL, SPECIAL)]
    special += [complex(math.nan, info.max / 9), complex(info.max / 9, math.nan)]
    return np.array(special + [complex(part(), part()) for _ in range(300)], dtype)


def each(out, function, *operands):
    i = hal.global_id(0)
    out[i] = function(*tuple(operand[i] for operand in operands))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("ufunc", complex_numbers.UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_a_ufunc_gives_numpys_values(ufunc, dtype):
    operands = [samples(dtype), np.random.default_rng(0).permutation(samples(dtype))][: ufunc.nin]
    is_power = "power" in ufunc.__name__
    if is_power:  # Elsewhere a last bit of the logarithm decides the result.
        rng = np.random.default_rng(0)
        operands = list((rng.uniform(-3, 3, (2, 300, 2)) @ [1, 1j]).astype(dtype))
        operands[1][:20], operands[0][20:30] = range(-10, 10), 0
    if ufunc in (np.multiply, np.square):  # Whether a product is fused decides what overflows.
        operands = [np.where(np.isfinite(z) & (abs(z) > 1e18), 1, z) for z in operands]
    with hal.use("mock"), np.errstate(all="ignore"):
        wanted = ufunc(*operands)
        found = run(each, np.zeros_like(wanted), ufunc, *operands, over=len(wanted))[0]
        if dtype == "complex64":
            assert (
                "float64" not in hal.kernel(each).ir(wanted, ufunc, *operands, over=1)
                or "float_" in ufunc.__name__
            )
        if ufunc is np.log1p:  # NumPy's own loses the digits of a small number.
            small = abs(operands[0]) < 0.5
            x, y = (
                part[small].astype(np.longdouble) for part in (operands[0].real, operands[0].imag)
            )
            wanted[small] = np.log1p(x * (x + 2) + y * y) / 2 + 1j * np.arctan2(y, x + 1)
    if ufunc.__name__ in EXACT.split():
        np.testing.assert_array_equal(found, wanted)
        return
    errors = complex_error(found, wanted)
    worst = errors.argmax()
    case = [operand[worst] for operand in operands], found[worst], wanted[worst]
    assert errors[worst] <= (40 if is_power else 8), case


@pytest.mark.parametrize("name", ["sqrt", "log", "acos", "asinh", "atanh", "acosh", "asin", "atan"])
def test_the_sign_of_zero_chooses_the_side_of_a_cut(name):
    axis = [complex(x, zero) for x in (-3, -0.5, 0.5, 3) for zero in (0.0, -0.0)]
    points = np.array(axis + [complex(z.imag, z.real) for z in axis])
    with hal.use("mock"):
        found = run(each, np.zeros_like(points), getattr(cmath, name), points, over=len(points))[0]
    wanted = np.array([getattr(cmath, name)(z) for z in points])
    assert complex_error(found, wanted).max() <= 4
    assert np.signbit(found.view("f8")).tolist() == np.signbit(wanted.view("f8")).tolist()


VALUES = [
    *(True, 3, -0.5, 1.5 - 2j, np.True_, np.int8(-3), np.uint8(5), np.int16(3), np.int64(2)),
    *(np.float16(0.5), np.float32(-1.5), np.float64(2), np.complex64(2 + 1j), np.complex128(-1j)),
    bfloat16(1.75),
]
NEW = [value for value in VALUES if np.iscomplexobj(value) or type(value) is bfloat16]


def shown(define, text, names):
    show = "print(v, repr(v), f'{v:9.2f}', isinstance(v, bfloat16))"
    source = f"def f({names}):\n for v in ({text},): {show}"
    return define(source, cmath=cmath, bfloat16=bfloat16)


@pytest.mark.parametrize("a", NEW, ids=lambda value: type(value).__name__)
def test_mixed_arithmetic_has_numpys_types_and_text(define, agree, a):
    text = "a + b, b - a, a * b, b * a / 4, a == b, b != a, +np.where(b, a, b), np.add(a, b)"
    text += ", +np.where(b, b, a)"
    function = shown(define, text + ", a if a == b else b, b and a", "a, b")
    for b in VALUES:
        agree(function, a, b)


@pytest.mark.parametrize("a", VALUES, ids=lambda value: type(value).__name__)
def test_every_number_has_parts_and_converts(define, agree, a):
    text = (
        "a.real, a.imag, np.real(a), np.imag(a), complex(a), np.complex64(a), bool(a), abs(a * 0)"
    )
    text += (
        ", np.conj(a), complex(a.real, 2), np.complex128(a).item(), (a * 1j) ** 2, cmath.isnan(a)"
    )
    text += ", bfloat16(a.real), a.conjugate()" * (type(a) is not np.bool_)
    agree(shown(define, text, "a"), a)


@pytest.mark.parametrize("start", ["0", "0.0", "0j", "0.1"])
@pytest.mark.parametrize("dtype", ["complex64", bfloat16])
def test_a_sum_starts_from_a_python_number(define, agree, start, dtype):
    source = f"def f(x, n):\n s = {start}\n for v in x[:n]: s += v\n print(repr(s), s / 2)"
    for n in (0, 3):
        agree(define(source), np.array([1, 257, 0.1]).astype(dtype), n)


def test_a_complex64_sum_needs_no_float64(define):
    kernel = hal.kernel(define("def f(z): z[0] = sum(z, 0j) * np.exp(1j * z[1].real)"))
    with hal.use("mock"):
        assert "float64" not in kernel.ir(np.zeros(2, "complex64"), over=1)


def test_cmath_works_on_python_complex_numbers(define, agree):
    text = "cmath.sqrt(-a.real), cmath.polar(a.real)[1], cmath.rect(2, 0), cmath.exp(0 * a), 1 / a"
    agree(
        shown(define, text + ", cmath.log(a, a), cmath.phase(-1), a ** -1, cmath.infj", "a"), 4 + 0j
    )


@pytest.mark.parametrize("source", ["float16", "float32", "float64", "int32", "int64", "uint64"])
def test_a_number_is_rounded_to_bfloat16_once(source):
    if np.dtype(source).kind == "f":
        info = np.finfo(source)
        ties = np.array([1 + 2**-8, 1 + 3 * 2**-8, 255.5, 2.0**-134, 3.3961775e38])
        with np.errstate(over="ignore"):
            ties = ties.astype(source)
        near = [np.nextafter(ties, end, dtype=source) for end in (0, np.inf)]
        values = np.concatenate([ties, *near, [0, info.max, np.inf, np.nan]]).astype(source)
    else:
        top = np.iinfo(source).max
        ties = [(257 + 2 * odd) << shift for shift in (0, 16, 21, 40, 54, 55) for odd in (0, 1)]
        values = np.array([0, top, *(t + d for t in ties for d in (-1, 0, 1) if t < top)], source)
    values = np.concatenate([values, -values])
    with hal.use("mock"), np.errstate(all="ignore"):
        found = run(each, np.zeros(len(values), bfloat16), bfloat16, values, over=len(values))[0]
        wanted = values.astype(bfloat16)
    np.testing.assert_array_equal(found.astype("f4"), wanted.astype("f4"))


def test_bfloat16_rounds_after_each_operation(define, agree):
    text = (
        "a * b + a, a / b, a // b, a % b, a ** 2, np.sqrt(abs(a)), a + 0.1, a == 0.1, -a, max(a, b)"
    )
    text += ", a.view(np.uint16), np.uint16(16256).view(bfloat16), a.astype(int), np.clip(a, 0, 1)"
    function, rng = shown(define, text + ", np.round(a), math.floor(a)", "a, b"), random.Random(0)
    for a in [0.1, *(rng.uniform(-300, 300) for _ in range(30))]:
        agree(function, bfloat16(a), bfloat16(rng.uniform(-9, 9)))


@pytest.mark.parametrize(
    "line", ["z < 1j", "z // 2", "float(z)", "math.sin(z)", "np.floor(z)", "range(z)", "~z"]
)
def test_what_takes_no_complex_number_is_refused(define, line):
    with hal.use("mock"), pytest.raises(hal.CompileError, match=r"\.real"):
        hal.kernel(define(f"def f(z): {line}")).ir(1j, over=1)
