"""Group operations at every subgroup width, and atomics on narrow and compound elements."""

import math

import ml_dtypes
import numpy as np
import pytest

import halden as hal
from halden.backend import codegen
from halden.compiler import frontend, ir, walk
from halden.compiler.arguments import Signature
from halden.compiler.interpreter import interpret
from halden.compiler.signature import ArrayType, Type
from halden.compiler.translation import Options
from halden.testing.conformance.kernel_oracle import agrees

KINDS = [
    *(np.int8, np.uint8, np.uint16, np.uint32, np.int64, np.uint64, int, float, complex),
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64),
]
WIDTHS = [0, 1, 4, 8, 32, 64]
SIZES = [(1,), (2,), (17,), (3, 5), (2, 1, 9), (67,), (32,)]


def translated(function, arrays, size, width):
    kinds = tuple(ArrayType(Type(each.dtype.name), each.ndim) for each in arrays)
    options = Options(checked=False, subgroup_size=width)
    translation = frontend.translate(function, Signature(kinds, len(size), size), options)
    codegen.verify(translation.kernel)
    return translation


@pytest.mark.parametrize("number", range(len(KINDS)))
def test_each_type_is_kept_and_combined_as_in_numpy(number):
    kind, width, size = KINDS[number], WIDTHS[number % len(WIDTHS)], SIZES[number % len(SIZES)]
    is_complex = kind in (complex, np.complex64)
    operations = hal.group_add, hal.group_scan, hal.subgroup_scan, hal.subgroup_add
    operations += () if is_complex else (hal.group_min, hal.group_max)

    def kernel(out, x):
        i = hal.global_id()
        value = kind(x[i]) * (1 + 2j if is_complex else 1)
        for column, operation in enumerate(operations):
            result = operation(value)
            assert type(result) is kind
            out[i][column] = result.real, result.imag

    x = np.random.default_rng(number).integers(0, 120, size)
    found, expected = np.zeros((2, *size, len(operations), 2))
    kernel_ir = translated(kernel, (found, x), size, width).kernel
    status = np.zeros(codegen.status.STATUS_WORDS, "u8")
    status[codegen.status.ROUTE] = status.ctypes.data
    words = [status.ctypes.data, *[1] * len(size)]
    for array in found, x:
        words += [array.ctypes.data, *array.shape]
    codegen.PreparedKernel(kernel_ir, subgroup_size=width or 16)(words)
    interpret(kernel, (expected, x), (1,) * len(size), size, subgroup_size=width or 16)
    assert not status[codegen.status.CLAIM]
    np.testing.assert_array_equal(found, expected)
    if np.dtype(kind).kind in "iu":
        sums = np.cumsum(x.astype(kind), dtype=kind)
        assert found[..., 1, 0].ravel().tolist() == sums.tolist()


def many_calls(out, x):
    value = x[hal.local_id(0)]
    for _ in range(3):
        value = hal.group_scan(hal.group_max(value) - value) - hal.group_min(value)
    out[hal.local_id(0)] = hal.group_add(value)


@pytest.mark.parametrize(("width", "nbytes"), [(32, 264), (0, 264 + 4096 + 4224)])
def test_calls_share_their_arrays_and_leave_no_check(width, nbytes):
    kernel = translated(many_calls, [np.zeros(1, "int32")] * 2, (1024,), width).kernel
    assert kernel.info.shared_bytes == nbytes
    assert not walk.contains(kernel.body, ir.Check)
    assert (hal.Feature.SUBGROUPS in kernel.info.features) == bool(width)


def test_python_floats_are_combined_without_float64():
    def kernel(out):
        me = hal.local_id(0)
        out[me] = hal.group_max(me / 3) + hal.group_scan(me / 7) + hal.subgroup_scan(me / 9)

    assert translated(kernel, [np.zeros(1, "float32")], (5,), 4).float64_use is None


def test_items_with_a_python_zero_take_the_type_of_the_others():
    def kernel(out, x):
        me = hal.local_id(0)
        out[me] = hal.group_scan(x[me - 2] if me >= 2 else 0), hal.group_max(me == 3)

    with hal.use("mock"):
        out, _ = agrees(
            kernel, np.zeros((5, 2), "int32"), np.int8([100] * 3), groups=1, group_size=5
        )
    assert out.tolist() == [[0, 1], [0, 1], [100, 1], [-56, 1], [44, 1]]


PACKED = np.dtype([("flag", "u1"), ("mass", "f4")])
MIXED = np.dtype([("flag", "u2"), ("mass", "f4")], align=True)


@pytest.mark.parametrize(
    ("line", "name", "message"),
    [
        ("me and hal.group_add(me)", "hal.group_add", r"reach this hal.group_add\(\)"),
        ("me and hal.group_scan(1j * me)", "hal.group_scan", r"reach this hal.group_scan\(\)"),
        ("me and hal.subgroup_scan(me)", "hal.subgroup_scan", r"this hal.subgroup_scan\(\)"),
        ("hal.group_scan(me) and hal.barrier()", "hal.barrier", r"reach this hal.barrier\(\)"),
        ("hal.group_add(me > 0)", "hal.group_add", "convert it with int"),
        ("hal.group_max(1j * me)", "hal.group_max", "take its .real"),
        ("hal.group_min(cells)", "hal.group_min", "expected a number"),
        ("hal.atomic_add(cells['flag'], 0, 1)", "hal.atomic_add", "16, 32 and 64-bit"),
        ("hal.atomic_add(cells['mass'], 0, 1)", "hal.atomic_add", "align=True"),
        ("hal.atomic_add(cells, 0, 1)", "hal.atomic_add", "cannot compute with"),
        ("hal.atomic_add(hal.shared(2, MIXED)['mass'], 0, 1)", "hal.atomic_add", "of its own"),
        ("hal.atomic_max(hal.shared(2, 'c8'), 0, 1)", "hal.atomic_max", "takes real numbers"),
        ("hal.atomic_or(hal.shared(2, 'f2'), 0, 1)", "hal.atomic_or", "takes integers"),
    ],
)
def test_a_refusal_names_the_call(define, line, name, message):
    function = define(f"def f(cells):\n    me = hal.local_id(0)\n    {line}", MIXED=MIXED)
    with hal.use("mock"), pytest.raises(hal.CompileError, match=message) as caught:
        hal.kernel(function)(hal.zeros(2, PACKED), groups=1, group_size=4)
    (frame,) = caught.value.frames
    assert frame.text[frame.column :].startswith(name)


def test_atomics_take_every_field_of_shared_records():
    record = np.dtype([("least", "i4"), ("pair", "c8"), ("bits", "u4")])

    def kernel(out):
        me, cells = hal.local_id(0), hal.shared(2, record)
        if me < 2:
            cells[me] = out[me]
        hal.barrier()
        hal.atomic_min(cells["least"], me % 2, 3 - me)
        hal.atomic_add(cells["pair"], me % 2, me + 0.5j)
        hal.atomic_or(cells["bits"], me % 2, 1 << me)
        hal.barrier()
        if me < 2:
            out[me] = cells[me]

    with hal.use("mock"):
        (out,) = agrees(kernel, np.ones(2, record), groups=1, group_size=9)
    assert out.tolist() == [(-5, 21 + 2.5j, 0x155), (-4, 17 + 2j, 0xAB)]


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float16, ml_dtypes.bfloat16])
def test_each_16_bit_atomic_gives_the_old_value_at_the_end_of_an_allocation(dtype):
    is_float = np.dtype(dtype).kind not in "iu"
    updates = hal.atomic_add, hal.atomic_min, hal.atomic_max, hal.atomic_exchange
    updates += () if is_float else (hal.atomic_and, hal.atomic_or, hal.atomic_xor)

    def kernel(old, cells, values):
        for row, value in enumerate(values):
            old[row, -1] = hal.atomic_compare_exchange(cells, -1, values[row - 2], value)
            for column, update in enumerate(updates):
                old[row, column] = update(cells, (row + column) % 3, value)

    values = np.array([0, 1, 30001, 30001, 7, 0, 257, 3, 1], dtype)
    if is_float:
        values[4:7] = -2.5, math.inf, math.nan
    with hal.use("mock?allocator=exact"):
        old = np.zeros((len(values), len(updates) + 1), dtype)
        agrees(kernel, old, np.zeros(3, dtype), values, over=1)


def test_threads_that_update_and_store_halves_of_one_word_lose_nothing():
    @hal.kernel
    def kernel(cells, rounds):
        i = hal.global_id(0)
        for turn in range(rounds):
            hal.atomic_add(cells, i % 2, 1)
            hal.atomic_add(cells, 2, 3)
            if i == 0:
                assert cells[3] == np.uint16(turn)
                cells[3] += 1

    with hal.use("cpu"):
        cells = hal.zeros(4, "uint16")
        kernel(cells, 20_000, over=6)
        assert cells.numpy().tolist() == [60_000, 60_000, 360_000 % 2**16, 20_000]


@pytest.mark.parametrize("first", [1700000060.5, "n + 0.5"])
def test_a_python_float_that_every_item_holds_is_not_rounded(define, first):
    function = define(f"""
        def f(out, x, n):
            i = hal.global_id(0)
            t = x[i] if x[i] > 0 else {first}
            out[i, :3] = hal.subgroup_shuffle(t, 1), hal.subgroup_min(t), hal.group_max(t)
            out[i, 3:] = hal.group_add(t), hal.subgroup_scan(t)
    """)
    x = np.array([0, 0, 0, 0, 0, 128, 0, 0], "float32")
    with hal.use("cpu"):
        out, _ = agrees(function, np.zeros((8, 5)), x, 1700000060, groups=2, group_size=4)
    assert out[0].tolist() == [1700000060.5] * 3 + [6800000242, 1700000060.5]


def test_that_costs_nothing_if_the_result_becomes_a_float32(define, translate):
    function = define("def f(x): x[0] = hal.subgroup_add(max(x[hal.local_id(0)], 0.1))")
    kernel = translate(function, np.zeros(4, "float32"), group_size=(4,)).kernel
    assert sum(isinstance(each, ir.Subgroup) for each in walk.statements(kernel.body)) == 1
    assert hal.Feature.FLOAT64 not in kernel.info.features
