"""Each operation of the IR against NumPy, bit for bit, with and without the device's abilities.

The portable target builds division, square root, float16 and narrow stores from integers.
"""

import ctypes
from fractions import Fraction

import numpy as np
import pytest

from halden.backend import ArrayType, KernelInfo, Launch, Parameter, Type, codegen, ir
from halden.records import Frame
from halden_vulkan.spirv.emitter import compile_kernel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [Type.F16, Type.F32, Type.F64]
INTEGERS = [each for each in Type if each.is_integer]
COUNT = 60_000
SEEN_TO_FLUSH = {}


def elementwise_kernel(types, write):
    """A kernel that stores each expression that `write` makes of an element of each input."""
    loaded = [ir.Var(f"x{n}", kind) for n, kind in enumerate(types)]
    results = write(*loaded)
    words, parameters, body = [ir.Var("status0", Type.U64), ir.Var("n0", Type.I64)], [], []
    for n, each in enumerate([*loaded, *results]):
        words += [ir.Var(f"address{n}", Type.U64), ir.Var(f"length{n}", Type.I64)]
        memory, is_input = ir.Global(words[-2], each.type), n < len(loaded)
        parameters.append(Parameter(f"a{n}", ArrayType(each.type, 1), is_input, not is_input))
        index = ir.Id("global")
        body.append(ir.Load(each, memory, index) if is_input else ir.Store(memory, index, each))
    info = KernelInfo("elementwise", tuple(parameters), 1, None, Frame("", 1, "", ""))
    return ir.Kernel(info, tuple(words), tuple(body))


@pytest.fixture(params=["own", "portable"])
def apply(request, device):
    """`apply(write, *arrays)` gives the arrays that `elementwise_kernel` stores."""
    backend = device.backend
    target = backend.info.target if request.param == "own" else "portable"
    stream = backend.create_stream("normal")

    def run(write, *inputs):
        kernel = elementwise_kernel([Type(each.dtype.name) for each in inputs], write)
        codegen.verify(kernel)
        function = backend.load_kernel(compile_kernel(kernel, target), kernel.info)
        count = len(inputs[0])
        dtypes = [each.type.type.dtype for each in kernel.info.parameters]
        blocks = [backend.allocator.allocate(count * each.itemsize, "mapped") for each in dtypes]
        views = [
            np.frombuffer((ctypes.c_char * block.nbytes).from_address(block.host), dtype)
            for block, dtype in zip(blocks, dtypes, strict=True)
        ]
        for view, values in zip(views, inputs, strict=False):
            view[:] = values
        arrays = [word for block in blocks for word in (block.address, count)]
        stream.execute(Launch(function, (0, count, *arrays)))
        event = stream.record()
        while not event.wait(0.1):
            pass
        results = [view.copy() for view in views[len(inputs) :]]
        function.close()
        for block in blocks:
            backend.allocator.free(block)
        return results

    yield run
    stream.close()


@pytest.fixture
def assert_same(device, apply):
    """`assert_same(actual, expected, *inputs)` compares bits.

    It passes over subnormal numbers only if the device both may flush them and is seen to.
    """

    def flushes(dtype):
        if dtype.name not in device.info.flushes_subnormals:
            return False
        if (device, dtype) not in SEEN_TO_FLUSH:
            least = np.full(1, np.finfo(dtype).smallest_subnormal)
            (total,) = apply(lambda x, y: [ir.Binary("add", x, y)], least, least)
            SEEN_TO_FLUSH[device, dtype] = total[0] == 0
        return SEEN_TO_FLUSH[device, dtype]

    def check(actual, expected, *inputs):
        bits = f"u{actual.itemsize}"
        expected = np.asarray(expected).astype(actual.dtype)
        wrong = actual.view(bits) != expected.view(bits)
        if actual.dtype.kind == "f":
            wrong &= ~(np.isnan(actual) & np.isnan(expected))
        for values in (*inputs, expected):
            if wrong.any() and flushes(values.dtype):
                wrong &= ~((values != 0) & (abs(values) <= np.finfo(values.dtype).tiny))
        shown = [each[wrong][:4] for each in (*inputs, actual, expected)]
        assert not wrong.any(), f"{wrong.sum()} differ; inputs, result and truth: {shown}"

    return check


def samples(kind, seed):
    """All pairs of edge values (for seeds 0 and 1), then random bits, then short significands."""
    rng, dtype = np.random.default_rng(seed), kind.dtype
    bits = rng.integers(0, 256, COUNT * kind.size, np.uint8).view(f"u{kind.size}")
    if kind.is_float:
        limits = np.finfo(dtype)
        edges = [0, 1, 3, 0.5, 1.5, 2.5, np.inf, np.nan, limits.max, limits.tiny, 1 - limits.epsneg]
        edges += [
            limits.smallest_subnormal,
            limits.tiny - limits.smallest_subnormal,
            65520,
            2.0**-25,
        ]
        edges = np.array([*edges, *(-each for each in edges)]).astype(dtype)
        shifts = rng.integers(0, limits.nmant, COUNT // 2).astype(bits.dtype)
        bits[COUNT // 2 :] = bits[COUNT // 2 :] >> shifts << shifts
        bits.view(dtype)[-COUNT // 4 :] = rng.integers(-4000, 4000, COUNT // 4) / 16
        bits[COUNT // 8 : COUNT // 4] = (
            (100 * rng.standard_normal(COUNT // 8)).astype(dtype).view(bits.dtype)
        )
    else:
        limits = np.iinfo(dtype)
        edges = np.array([0, 1, 2, 7, limits.max, limits.min, limits.max - 1], dtype)
        edges = np.concatenate([edges, -edges])
        bits[COUNT // 2 :] >>= rng.integers(0, kind.bits, COUNT // 2).astype(bits.dtype)
    values = bits.view(dtype)
    pairs = np.repeat(edges, len(edges)) if seed else np.tile(edges, len(edges))
    values[: len(pairs)] = pairs
    return values


@pytest.mark.parametrize("kind", FLOATS, ids=str)
def test_float_arithmetic_is_correctly_rounded(apply, assert_same, kind):
    a, b = samples(kind, 0), samples(kind, 1)
    zero = ir.Const(0.0, kind)

    def write(x, y):
        total = ir.Binary("add", x, y)
        return [
            *(ir.Binary(op, x, y) for op in ("add", "sub", "mul", "div")),
            *(ir.Binary("div", x, ir.Const(each, kind)) for each in (4.0, 3.0)),
            *(ir.Unary(op, x) for op in ("neg", "abs")),
            *(ir.Compare(op, x, y) for op in ("eq", "ne", "lt", "ge")),
            ir.Binary("sub", total, x),
            ir.Binary("add", x, zero),
            ir.Binary("mul", x, zero),
            ir.Binary("sub", x, x),
            ir.Compare("ne", x, x),
        ]

    expected = [a + b, a - b, a * b, a / b, a / 4, a / 3, -a, abs(a), a == b, a != b, a < b, a >= b]
    expected += [a + b - a, a + 0, a * 0, a - a, np.isnan(a)]
    for actual, truth in zip(apply(write, a, b), expected, strict=True):
        assert_same(actual, truth, a, b, a + b)


@pytest.mark.parametrize("kind", FLOATS[1:], ids=str)
def test_roots_and_roundings_are_exact(apply, assert_same, kind):
    a, names = samples(kind, 0), ("sqrt", "floor", "ceil", "trunc", "rint")
    results = apply(lambda x: [ir.Math(name, (x,)) for name in names], a)
    for name, actual in zip(names, results, strict=True):
        assert_same(actual, getattr(np, name)(a), a)


@pytest.mark.parametrize("kind", FLOATS[1:], ids=str)
def test_roundings_are_exact_beside_ties_of_every_size(apply, assert_same, kind):
    """Without AVX-512, lavapipe's own float64 roundings miss ties and stop at 2 ** 24."""
    powers = np.ldexp(1.0, np.arange(-2, 66))
    a = np.add.outer(powers, np.arange(-8, 9) / 4).astype(kind.dtype).ravel()
    a = np.concatenate([a, np.nextafter(a, -np.inf), np.nextafter(a, np.inf)])
    a, names = np.concatenate([a, -a]), ("floor", "ceil", "trunc", "rint")
    results = apply(lambda x: [ir.Math(name, (x,)) for name in names], a)
    for name, actual in zip(names, results, strict=True):
        assert_same(actual, getattr(np, name)(a), a)


def fused(x, y, z):
    """The float nearest to x * y + z, found among the neighbours of the exact value."""
    dtype = type(x)
    if not (np.isfinite([x, y, z]).all() and x and y):
        return z if np.isfinite([x, y]).all() and not np.isfinite(z) else x * y + z
    exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
    if exact == 0:
        return dtype(0)
    limits = np.finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    rounded = abs(round(exact / unit) * unit)
    magnitude = np.inf if rounded > float(limits.max) else float(rounded)
    return dtype(magnitude if exact > 0 else -magnitude)


@pytest.mark.parametrize("kind", FLOATS[1:], ids=str)
def test_a_fused_multiply_add_rounds_once(apply, assert_same, kind):
    chosen = np.r_[:900, 900:COUNT:20]
    a, b, c = (samples(kind, seed)[chosen] for seed in range(3))
    c[:900] = np.random.default_rng(0).permutation(c[:900])
    # Sums that cancel, wholly or in part, show the bits that a separate product loses.
    c[::3] = -(a * b)[::3]
    c[1::6] = (a * b)[1::6] * np.ldexp(-1.0, np.arange(len(c[1::6])) % 140 - 70).astype(c.dtype)
    (actual,) = apply(lambda *xyz: [ir.Math("fma", xyz)], a, b, c)
    assert_same(actual, np.array(list(map(fused, a, b, c)), kind.dtype), a, b, c)


@pytest.mark.parametrize("kind", [*FLOATS, *INTEGERS], ids=str)
def test_conversions_match_numpy(apply, assert_same, kind):
    a = samples(kind, 0)
    if kind is Type.F64:
        a[2000:6000] = samples(Type.F32, 1)[2000:6000] * (1 + 2.0**-24)
        a[6000:7000] = samples(Type.F16, 1)[6000:7000].astype("f8") * (1 + 2.0**-11 + 2.0**-40)
    targets = [each for each in Type if each is not kind]
    results = apply(lambda x: [ir.Cast(x, each) for each in targets], a)
    for target, actual in zip(targets, results, strict=True):
        fits = np.ones(len(a), bool)
        if kind.is_float and target.is_integer:
            limits = np.iinfo(target.dtype)
            fits = (a.astype("f8") >= limits.min) & (a.astype("f8") < limits.max)
        assert_same(actual[fits], a[fits].astype(target.dtype), a[fits])


# Only the stores differ between targets, and the conversions above test those.
@pytest.mark.parametrize("apply", ["own"], indirect=True)
@pytest.mark.parametrize("kind", INTEGERS, ids=str)
def test_integer_arithmetic_wraps(apply, assert_same, kind):
    a, b = samples(kind, 0), samples(kind, 1)
    count = b & (kind.bits - 1)
    binary = {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide,
        "mod": np.mod, "xor": np.bitwise_xor, "min": np.minimum, "max": np.maximum,
    }  # fmt: skip
    unsigned = a.view(f"u{kind.size}")
    lengths = np.array([each.bit_length() for each in unsigned.tolist()])
    unary = {"neg": -a, "not": ~a, "abs": abs(a), "popcount": np.bitwise_count(unsigned)}
    unary["clz"] = kind.bits - lengths

    def write(x, y, n):
        results = [ir.Binary(op, x, y) for op in binary] + [ir.Unary(op, x) for op in unary]
        results += [ir.Binary("shl", x, n), ir.Binary("shr", x, n)]
        # Widening shows any bits that a narrow result has left in its register.
        return [ir.Cast(each, Type.I64) if kind.bits < 32 else each for each in results]

    expected = [*(f(a, b) for f in binary.values()), *unary.values(), a << count, a >> count]
    for actual, truth in zip(apply(write, a, b, count), expected, strict=True):
        assert_same(actual, truth, a, b)


@pytest.mark.parametrize("kind", [Type.I32, Type.U32], ids=str)
def test_widened_integers_compare_with_constants(apply, assert_same, kind):
    """Drivers narrow such comparisons again, and lavapipe 22 gets that wrong."""
    a = samples(kind, 0)[:1000]
    cases = [(Type.I64, value) for value in (0, -7, 2**32 - 2, -(2**32))] + [(Type.U64, 2**31)]

    def write(x):
        pairs = [(ir.Cast(x, wide), ir.Const(value, wide)) for wide, value in cases]
        return [ir.Compare(op, *pair) for pair in pairs for op in ("lt", "gt")]

    widened = [(a.astype(wide.dtype), value) for wide, value in cases]
    expected = [test(*pair) for pair in widened for test in (np.less, np.greater)]
    for actual, truth in zip(apply(write, a), expected, strict=True):
        assert_same(actual, truth, a)
