"""Matrix products and vector accesses, in hand-written IR, against NumPy."""

import ctypes
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from halden.backend import ArrayType, Feature, KernelInfo, Launch, Parameter, Type, codegen, ir
from halden.records import Frame
from halden_vulkan.spirv.emitter import compile_kernel
from halden_vulkan.spirv.parser import parse

ME = ir.Id("local")


def i64(value):
    return ir.Const(value, Type.I64) if isinstance(value, int) else value


def op(name, left, right):
    return ir.Binary(name, i64(left), i64(right))


def linear(factor, term, constant=0):
    return op("add", op("mul", term, factor), constant)


class Kernel:
    """One group of `items` over NumPy arrays. Statements are added to `body`."""

    def __init__(self, device, items, *arrays):
        self.backend, self.items, self.arrays = device.backend, items, arrays
        self.addresses = [ir.Var(f"address{n}", Type.U64) for n in range(len(arrays))]
        self.types = [Type(each.dtype.name) for each in arrays]
        self.body, self.scratch, self.numbers = [], [], itertools.count()

    def variable(self, kind):
        return ir.Var(f"v{next(self.numbers)}", kind)

    def let(self, value):
        self.body.append(ir.Assign(self.variable(value.type), value))
        return self.body[-1].target

    def array(self, kind, size, space="shared"):
        self.scratch.append(ir.Scratch(f"s{next(self.numbers)}", kind, size, space))
        return self.scratch[-1]

    def argument(self, number, start=0, alignment=0):
        """An array, from its element `start` on."""
        kind = self.types[number]
        skipped = ir.Cast(op("mul", start, kind.size), Type.U64)
        address = self.let(ir.Binary("add", self.addresses[number], skipped))
        return ir.Global(address, kind, alignment=alignment)

    def load(self, memory, offset):
        self.body.append(ir.Load(self.variable(memory.type), memory, i64(offset)))
        return self.body[-1].target

    def store(self, memory, offset, value):
        self.body.append(ir.Store(memory, i64(offset), value))

    def repeat(self, count, write):
        outer, self.body, counter = self.body, [], self.variable(Type.I64)
        write(counter)
        self.body = [*outer, ir.For(counter, i64(count), tuple(self.body))]

    def to_ir(self):
        words = [ir.Var("status0", Type.U64), ir.Var("groups0", Type.I64)]
        for n, address in enumerate(self.addresses):
            words += [address, ir.Var(f"length{n}", Type.I64)]
        parameters = tuple(
            Parameter(f"a{n}", ArrayType(kind, 1), True, True) for n, kind in enumerate(self.types)
        )
        features, place = frozenset({Feature.GROUPS}), Frame("", 1, "", "")
        info = KernelInfo("tiles", parameters, 1, (self.items,), place, (), features, spread=True)
        return ir.Kernel(info, tuple(words), tuple(self.body), tuple(self.scratch))

    def run(self, target=None):
        """Updates the arrays, and gives the name and bytes of each global or shared access."""
        backend, kernel = self.backend, self.to_ir()
        codegen.verify(kernel)
        binary = compile_kernel(kernel, target or backend.info.target)
        function, stream = backend.load_kernel(binary, kernel.info), backend.create_stream("normal")
        blocks = [backend.allocator.allocate(each.nbytes, "mapped") for each in self.arrays]
        words = [0, 1]
        for block, array in zip(blocks, self.arrays, strict=True):
            ctypes.memmove(block.host, array.ctypes.data, array.nbytes)
            words += [block.address, array.size]
        stream.execute(Launch(function, tuple(words)))
        event = stream.record()
        while not event.wait(0.1):
            pass
        for block, array in zip(blocks, self.arrays, strict=True):
            ctypes.memmove(array.ctypes.data, block.host, array.nbytes)
            backend.allocator.free(block)
        function.close()
        stream.close()
        return sorted(accesses(binary.code))


def accesses(code):
    """Those of single 64-bit words are left out, since every kernel has some of its own."""
    parsed = parse(code)
    of = parsed.definitions
    for each in parsed.instructions:
        if each.name not in {"Load", "Store"}:
            continue
        storage, pointee = of[of[each.ids[0]].type].operands
        if storage in {"PhysicalStorageBuffer", "Workgroup"}:
            pointee = of[pointee]
            is_vector = pointee.name == "TypeVector"
            cell, count = (of[pointee.ids[0]], pointee.operands[1]) if is_vector else (pointee, 1)
            if is_vector or cell.operands[0] < 64:
                yield each.name, cell.operands[0] // 8 * count


@pytest.fixture
def units(device):
    return device.backend.tile_support().matrix_units or pytest.skip("it has no matrix units")


def stage(kernel, number, kind, stride, transposed):
    """Copies an argument, which is already padded, to shared memory."""
    size = kernel.arrays[number].size
    shared, source = kernel.array(kind, size), kernel.argument(number)

    def copy(turn):
        index = op("min", linear(kernel.items, turn, ME), size - 1)
        kernel.store(shared, index, kernel.load(source, index))

    kernel.repeat(-(-size // kernel.items), copy)

    def starting_at(row, column):
        line, along = (column, row) if transposed else (row, column)
        return ir.Matrix(shared, linear(stride, line, along), stride, transposed)

    return starting_at


def places_of_sums(unit, m, n):
    """The row and column of each sum of each item of a team, as `MatrixUnit` says."""

    def spread(bits):
        numbers = np.arange(1 << len(bits))[:, None]
        return (numbers >> np.arange(len(bits)) & 1) @ np.array(bits, int).reshape(-1, 2)

    corners = np.array([*itertools.product(range(0, m, unit.shape[0]), range(0, n, unit.shape[1]))])
    places = spread(unit.items)[:, None, None] + corners[:, None] + spread(unit.elements)
    return places[..., 0].ravel(), places[..., 1].ravel()


@pytest.mark.parametrize(
    ("kind", "transposed", "target"),
    [
        (Type.U32, (False, False), None),
        (Type.U32, (True, True), None),
        (Type.U16, (False, True), None),
        (Type.U16, (True, False), "portable"),
    ],
    ids=["pairs", "pairs_transposed", "halves", "halves_in_words"],
)
def test_two_teams_add_products_to_their_sums_in_a_loop(device, units, kind, transposed, target):
    rng = np.random.default_rng(0)
    for unit in units:
        m, n, k = shape = tuple(2 * extent for extent in unit.shape)
        team, dtype = 1 << len(unit.items), getattr(ml_dtypes, unit.dtype, unit.dtype)
        a, b = rng.integers(-9, 10, (2 * m, 3 * k)), rng.integers(-9, 10, (3 * k, n))
        lines = [x.T if flip else x for x, flip in zip((a, b), transposed, strict=True)]
        padded = [np.pad(x, ((0, 0), (0, 8)), constant_values=99).astype(dtype) for x in lines]
        before = rng.integers(-99, 100, (2, m * n)).astype(np.float32)
        after, each = before.copy(), m * n // team

        kernel = Kernel(device, 2 * team, *(x.ravel().view(kind.dtype) for x in padded), after)
        # An array of 6 bytes must not push the operands out of alignment.
        kernel.store(kernel.array(Type.U16, 3), 0, ir.Const(0, Type.U16))
        left, right = (stage(kernel, x, kind, padded[x].shape[1], transposed[x]) for x in (0, 1))
        sums, mine = kernel.array(Type.F32, each, "local"), kernel.argument(2, linear(each, ME), 8)
        for index in range(each):
            kernel.store(sums, index, kernel.load(mine, index))
        kernel.body.append(ir.Barrier())
        row, turn = linear(m, op("div", ME, team)), kernel.variable(Type.I64)
        operands = left(row, linear(k, turn)), right(linear(k, turn), 0)
        kernel.body.append(ir.For(turn, i64(3), (ir.MatrixMultiply(unit, shape, sums, *operands),)))
        for index in range(each):
            kernel.store(mine, index, kernel.load(sums, index))

        assert kernel.run(target).count(("Store", 8)) == each // 2
        rows, columns = places_of_sums(unit, m, n)
        expected = before + (a @ b).reshape(2, m, n)[:, rows, columns]
        np.testing.assert_array_equal(after, expected, err_msg=str(unit))


def test_a_kernel_with_matrices_has_barriers_and_atomics_on_global_memory(device, units):
    unit = units[0]
    (m, n, k), items = unit.shape, 4 << len(unit.items)
    dtype = getattr(ml_dtypes, unit.dtype, unit.dtype)
    ones = np.ones(max(m, n) * k, dtype).view(np.uint32)
    passed, total = np.zeros(items, np.int32), np.zeros(1, np.int32)
    kernel = Kernel(device, items, ones, passed, total)
    left = stage(kernel, 0, Type.U32, k, False)(0, 0)
    right = ir.Matrix(left.memory, i64(0), k, transposed=True)
    sums = kernel.array(Type.F32, 1 << len(unit.elements), "local")
    for index in range(sums.size):
        kernel.store(sums, index, ir.Cast(ME, Type.F32))
    kernel.body += [ir.Barrier(), ir.MatrixMultiply(unit, unit.shape, sums, left, right)]
    kernel.store(kernel.argument(1), ME, ir.Cast(kernel.load(sums, 0), Type.I32))
    kernel.body.append(ir.Barrier())
    theirs, counter = kernel.load(kernel.argument(1), op("sub", items - 1, ME)), kernel.argument(2)
    kernel.body.append(ir.Atomic(kernel.variable(Type.I32), "add", counter, i64(0), theirs))
    kernel.run()
    assert total[0] == sum(range(k, k + items))


@pytest.mark.parametrize(
    ("alignment", "offsets", "sizes"),
    [
        (16, (0, 1, 2, 3), [16]),
        (16, (7, 5, 4, 6), [16]),
        (8, (0, 1, 2, 3), [8, 8]),
        (16, (0, 1, 2), [4, 8]),
        (16, (1, 2), [4, 4]),
        (0, (0, 1, 2, 3), [4, 4, 4, 4]),
    ],
)
def test_aligned_runs_are_one_access(device, alignment, offsets, sizes):
    source = np.arange(40, dtype=np.float32).reshape(5, 8)
    result = np.full((5, 8), -1, np.int32)
    kernel = Kernel(device, 5, source, result)
    read, written = (kernel.argument(n, linear(8, ME), alignment) for n in (0, 1))
    values = [kernel.let(ir.Cast(kernel.load(read, each), Type.I32)) for each in offsets]
    for offset, value in zip(offsets, values, strict=True):
        kernel.store(written, offset, value)
    assert kernel.run() == [(name, size) for name in ("Load", "Store") for size in sizes]
    np.testing.assert_array_equal(result, np.where(np.isin(range(8), offsets), source, -1))


@pytest.mark.parametrize("target", [None, "portable"])
@pytest.mark.parametrize(
    ("dtype", "nbytes"),
    [("int8", 16), ("bool", 4), ("float16", 4), ("float16", 16), ("int16", 8), ("int64", 16)],
)
def test_a_run_of_any_type_keeps_its_elements_apart(device, dtype, nbytes, target):
    """Each is widened, and stored back in the place of its mirror image."""
    count = nbytes // np.dtype(dtype).itemsize
    source = np.random.default_rng(0).integers(-2, 3, (5, count)).astype(dtype)
    mirrored, widened = np.zeros_like(source), np.zeros(source.shape, np.float32)
    kernel = Kernel(device, 5, source, mirrored, widened)
    read, written = (kernel.argument(n, linear(count, ME), nbytes) for n in (0, 1))
    values = [kernel.load(read, n) for n in range(count)]
    for n, value in enumerate(values):
        kernel.store(written, count - 1 - n, value)
    for n, value in enumerate(values):
        kernel.store(kernel.argument(2), linear(count, ME, n), ir.Cast(value, Type.F32))
    assert kernel.run(target) == sorted(
        [("Load", nbytes), ("Store", nbytes), *[("Store", 4)] * count]
    )
    np.testing.assert_array_equal(mirrored, source[:, ::-1])
    np.testing.assert_array_equal(widened, source)


def test_no_access_moves_past_another_to_the_same_element(device):
    data = np.arange(8, dtype=np.uint32)
    kernel = Kernel(device, 1, data, data.copy())
    first, alias = kernel.argument(0, 0, 16), ir.Global(kernel.addresses[0], Type.I32)
    second = kernel.argument(1, 0, 8)
    early = kernel.load(first, 0)
    kernel.store(alias, 1, ir.Const(50, Type.I32))
    late = kernel.load(first, 1)
    kernel.store(first, 2, late)
    seen = kernel.load(alias, 2)
    kernel.store(first, 3, early)
    kernel.store(second, 5, ir.Cast(seen, Type.U32))
    kernel.run()
    assert data[:4].tolist() == [0, 50, 50, 0]
    assert kernel.arrays[1][5] == 50


@pytest.mark.parametrize(("step", "vectors"), [(4, True), (2, False)])
def test_runs_in_shared_memory_are_vectors_only_if_they_stay_aligned(device, step, vectors):
    """The offsets hold a variable that a loop carries, and a negative term."""
    items, rounds = 6, 3
    source = np.arange(4 * items, dtype=np.float32)
    result = np.zeros((rounds, items, 5), np.float32)
    kernel = Kernel(device, items, source, result)
    shared, base = kernel.array(Type.F32, 64), kernel.let(i64(0))

    def reverse(turn):
        read = kernel.argument(0)
        for n, value in enumerate([kernel.load(read, linear(4, ME, n)) for n in range(4)]):
            kernel.store(shared, op("add", base, linear(-4, ME, 4 * items - 4 + n)), value)
        kernel.body.append(ir.Barrier())
        offsets = [*(linear(4, ME, n) for n in range(4)), ME]
        written = kernel.argument(1, linear(5, linear(items, turn, ME)))
        for n, offset in enumerate(offsets):
            kernel.store(written, n, kernel.load(shared, op("add", base, offset)))
        kernel.body += [ir.Barrier(), ir.Assign(base, op("add", base, step))]

    kernel.repeat(rounds, reverse)
    assert [name for name, size in kernel.run() if size == 16] == ["Load", "Store"] * vectors
    backwards = source.reshape(items, 4)[::-1]
    assert (result == np.column_stack([backwards, backwards.ravel()[:items]])).all()


def test_no_shared_access_moves_past_one_that_may_be_to_the_same_element(device):
    result = np.zeros(5, np.int64)
    kernel = Kernel(device, 1, result)
    shared, base, written = kernel.array(Type.I32, 8), kernel.let(linear(4, ME)), kernel.argument(0)
    seen = []
    for n in range(4):
        kernel.store(shared, op("add", base, n), ir.Const(10 + n, Type.I32))
        if n == 1:
            seen.append(kernel.load(shared, op("add", ME, 1)))
    for n in range(4):
        seen.append(kernel.load(shared, op("add", base, n)))
        if n == 1:
            kernel.store(shared, op("add", ME, 2), ir.Const(50, Type.I32))
    for n, value in enumerate(seen):
        kernel.store(written, n, ir.Cast(value, Type.I64))
    kernel.run()
    assert result.tolist() == [11, 10, 11, 50, 13]


def test_a_loop_that_only_reads_global_memory_is_ordered_with_the_writes_around_it(device):
    items, rounds = 128, 4
    data = np.zeros(items, np.int64)
    kernel = Kernel(device, items, data)
    array, total = kernel.argument(0), kernel.let(i64(0))

    def add_anothers(turn):
        kernel.body.append(ir.Barrier())
        theirs = kernel.load(array, op("and", linear(33, turn, ME), items - 1))
        kernel.body += [ir.Assign(total, op("add", total, theirs)), ir.Barrier()]

    kernel.store(array, ME, op("and", op("shr", ME, 2), 15))
    kernel.repeat(rounds, add_anothers)
    kernel.store(array, ME, total)
    kernel.run()
    first = np.arange(items) >> 2 & 15
    np.testing.assert_array_equal(data, sum(np.roll(first, -33 * n) for n in range(rounds)))


def test_fused_float32_sums_keep_special_values_and_their_order(device):
    rows = [
        (-0.0, 1, -0.0, -0.0),
        (math.inf, 0, 1, 0),
        (1, 1, 2.0**30, -(2.0**30)),
        (3, 1, 2.0**24, 0),
    ]
    if "float32" not in device.info.flushes_subnormals:
        rows += [(2.0**-70, 2.0**-70, 0, 0), (2.0**-140, 2.0**40, 0, 0), (0, 0, 2.0**-140, 0)]
    data, result = np.array(rows, np.float32), np.zeros(len(rows), np.float32)
    kernel = Kernel(device, len(rows), data, result)
    mine = kernel.argument(0, linear(4, ME), 16)
    a, b, c, d = (kernel.load(mine, n) for n in range(4))
    kernel.store(kernel.argument(1), ME, op("add", op("add", op("mul", a, b), c), d))
    kernel.run()
    with np.errstate(invalid="ignore"):
        expected = data[:, 0] * data[:, 1] + data[:, 2] + data[:, 3]
    assert repr(result.tolist()) == repr(expected.tolist())
