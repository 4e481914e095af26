"""Matrix products, asynchronous copies and aligned addresses, in the passes and the evaluator."""

import itertools

import attrs
import numpy as np
import pytest
from passes_products import LOCAL, Product, address, aligned, kernel_over, launch

import halden as hal
from halden.backend import codegen, ir
from halden.compiler.cpp.runs import find_runs
from halden.compiler.passes.shorthand import FALSE, TRUE, add, i64, mul, u32
from halden.compiler.signature import Type
from halden.compiler.verifier import InvalidKernelError
from halden.testing import mock

PLAIN, SWIZZLED = mock.PLAIN_TILES.matrix_units[0], mock.SWIZZLED_TILES.matrix_units[0]
SHARED = ir.Scratch("shared0", Type.U32, 96, "shared")
SUMS = ir.Scratch("sums0", Type.F32, 8, "local")
AT, VALUE = ir.Var("at0", Type.U64), ir.Var("value0", Type.U32)
MATRIX = ir.Matrix(SHARED, i64(0), 8)
MULTIPLY = ir.MatrixMultiply(PLAIN, (8, 8, 8), SUMS, MATRIX, MATRIX)
WRITE = ir.Store(SHARED, LOCAL, u32(1))


def small(build):
    """One team, over an array of 32 words."""
    return kernel_over([Type.U32], 8, lambda words: (build(words), [SHARED, SUMS]))


def run(kernel):
    words = aligned(np.arange(32, dtype=np.uint32))
    launch(codegen.PreparedKernel(kernel), words)
    return words


def copy(source, present=TRUE):
    return ir.AsyncCopy(SHARED, mul(LOCAL, 4), ir.Global(source, Type.U32), present)


def with_left(**changes):
    return attrs.evolve(MULTIPLY, left=attrs.evolve(MATRIX, **changes))


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("unit", mock.SWIZZLED_TILES.matrix_units, ids=lambda unit: unit.dtype)
def test_a_lowered_and_stored_product_matches_numpy(unit, transposed):
    shape = (64 if transposed[0] else 16, 8 if transposed[1] else 64, 64)
    storage = Type.U16 if unit.dtype == "float16" else Type.U32
    product = Product(unit, shape if unit.swizzled else (16, 24, 16), transposed, storage)
    lowered = codegen.lower(product.kernel())
    stored = codegen.kernel_from_bytes(codegen.kernel_to_bytes(lowered))
    assert stored == lowered
    arrays, wanted = product.data()
    launch(codegen.PreparedKernel(stored), *arrays)
    np.testing.assert_array_equal(arrays[0], wanted)


def test_an_address_with_no_claim_is_stored_as_it_was_released():
    kernel = small(lambda words: [ir.Store(ir.Global(words, Type.U32), LOCAL, u32(1))])
    assert b'["Global",["Var","w2","uint64"],"uint32",false]' in codegen.kernel_to_bytes(kernel)


@pytest.mark.parametrize(
    "prepare", [lambda kernel: kernel, codegen.lower], ids=["plain", "lowered"]
)
def test_a_copy_lands_only_when_its_batch_is_awaited(prepare):
    def build(words):
        yield copy(words)
        for row, pending in enumerate([1, 1]):
            yield ir.AwaitCopies(pending)
            yield ir.Load(VALUE, SHARED, add(mul(LOCAL, 4), 3))
            yield ir.Store(ir.Global(words, Type.U32), add(LOCAL, 16 + 8 * row), VALUE)

    assert run(prepare(small(build)))[16:].tolist() == [2**32 - 1] * 8 + [3] * 8


def test_an_absent_copy_may_have_a_constant_for_its_address():
    def build(words):
        yield from (ir.Assign(AT, ir.Const(1, Type.U64)), copy(AT, FALSE), ir.AwaitCopies(0))
        yield ir.Load(VALUE, SHARED, mul(LOCAL, 4))
        yield ir.Store(ir.Global(words, Type.U32), LOCAL, VALUE)

    assert run(codegen.lower(small(build)))[:9].tolist() == [0] * 8 + [8]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ([ir.Load(VALUE, ir.Global(AT, Type.U32, alignment=16), i64(2))], "not aligned to 16"),
        ([copy(AT)], "not aligned to 16"),
        ([attrs.evolve(copy(AT, FALSE), offset=i64(2))], "misaligned or out of range"),
        ([attrs.evolve(copy(AT, FALSE), offset=i64(96))], "misaligned or out of range"),
        ([copy(AT, FALSE), copy(AT, FALSE), ir.AwaitCopies(0)], "under way"),
        ([with_left(offset=i64(4))], "misaligned or out of range"),
        ([with_left(offset=i64(-8))], "misaligned or out of range"),
        ([with_left(offset=i64(136))], "misaligned or out of range"),
        ([with_left(offset=mul(LOCAL, 8))], "disagree"),
        ([WRITE, MULTIPLY, ir.Barrier()], "no barrier"),
        ([MULTIPLY, WRITE], "no barrier"),
        ([ir.If(ir.Compare("eq", LOCAL, i64(0)), (MULTIPLY,))], "together"),
    ],
)
def test_the_evaluator_finds_what_only_a_run_can_show(body, fault):
    kernel = small(lambda words: [address(AT, words, i64(8)), *body])
    codegen.verify(kernel)
    with pytest.raises(InvalidKernelError, match=fault):
        run(kernel)


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        (attrs.evolve(MULTIPLY, shape=(8, 8, 12)), "not a multiple"),
        (attrs.evolve(MULTIPLY, shape=(16, 8, 8)), "sums must be 16"),
        (attrs.evolve(MULTIPLY, unit=SWIZZLED), "teams of 16"),
        (attrs.evolve(MULTIPLY, unit=attrs.evolve(PLAIN, elements=PLAIN.items)), "each sum once"),
        (attrs.evolve(MULTIPLY, unit=attrs.evolve(PLAIN, swizzled=True)), "multiple of 512"),
        (attrs.evolve(MULTIPLY, memory=SHARED), "needs local"),
        (with_left(stride=12), "multiple of 8"),
        (with_left(memory=SUMS), "needs shared"),
        (ir.Store(SUMS, LOCAL, ir.Const(0.0, Type.F32)), "not constant"),
        (ir.AwaitCopies(-1), "pending"),
        (ir.Load(VALUE, ir.Global(AT, Type.U32, alignment=12), LOCAL), "alignment of 12"),
    ],
)
def test_the_verifier_refuses_a_broken_rule(statement, fault):
    with pytest.raises(InvalidKernelError, match=fault):
        codegen.verify(small(lambda words: [ir.Assign(AT, words), statement, MULTIPLY]))


def test_the_mock_takes_only_what_it_offered():
    driver, kernel = mock.MockDriver(), small(lambda _: [MULTIPLY])
    device, binary = driver.open(driver.describe(0)), driver.compile(kernel, "evaluator")
    assert PLAIN in device.tile_support().matrix_units
    device.load_kernel(binary, kernel.info)
    device.tiles = mock.NO_TILES
    with pytest.raises(hal.DeviceLostError, match="did not offer"):
        device.load_kernel(binary, kernel.info)


WIDE = ir.Global(AT, Type.U32, alignment=16)
LOADS = [ir.Load(VALUE, WIDE, i64(n)) for n in range(8)]
STORES = [ir.Store(WIDE, i64(n), VALUE) for n in range(8)]
OTHER = ir.Global(ir.Var("other0", Type.U64), Type.U32)


@pytest.mark.parametrize(
    ("block", "runs"),
    [
        (LOADS[::-1], {(7, 6, 5, 4), (3, 2, 1, 0)}),
        (LOADS[1:7], {(1, 2), (3, 4)}),
        ([LOADS[0], ir.Load(VALUE, OTHER, LOCAL), WRITE, LOADS[1]], {(0, 3)}),
        ([STORES[0], STORES[4], STORES[1], STORES[5]], {(0, 2), (1, 3)}),
        ([STORES[0], STORES[0], STORES[1]], {(1, 2)}),
        ([LOADS[0], STORES[1], LOADS[1]], set()),
        ([STORES[0], LOADS[0], STORES[1]], set()),
        ([STORES[0], ir.Load(VALUE, OTHER, LOCAL), STORES[1]], set()),
        ([LOADS[0], ir.Store(OTHER, LOCAL, VALUE), LOADS[1]], set()),
        ([LOADS[0], ir.Assign(AT, OTHER.address), LOADS[1]], set()),
        ([STORES[0], ir.If(TRUE, (ir.Return(),)), STORES[1]], set()),
        ([ir.Load(VALUE, OTHER, i64(n)) for n in range(4)], set()),
    ],
)
def test_aligned_accesses_join_only_where_nothing_can_tell(block, runs):
    assert {run.positions for run in find_runs(tuple(block)).values()} == runs
