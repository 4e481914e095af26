import itertools
import threading

import numpy as np
import pytest

from halden.compiler import ir, status
from halden.compiler.evaluator import PreparedKernel, evaluate
from halden.compiler.signature import ScalarType, Site, Type
from halden.compiler.verifier import InvalidKernelError

ITEM, LOCAL, GROUP = ir.Id("global"), ir.Id("local"), ir.Id("group")
INTEGERS = [kind for kind in Type if kind.is_integer]
FLOATS = [kind for kind in Type if kind.is_float]


def i64(value):
    return ir.Const(value, Type.I64)


def samples(kind):
    if kind is Type.BOOL:
        return np.array([False, True])
    if kind.is_float:
        limits = np.finfo(kind.dtype)
        values = [0, 1, 0.1, 2.5, 100.75, limits.max, limits.smallest_subnormal, np.inf, np.nan]
        return np.array(values + [-v for v in values], kind.dtype)
    limits = np.iinfo(kind.dtype)
    values = [0, 1, 2, 7, 100, limits.max, limits.max - 1, limits.min, limits.min + 1, -1, -7]
    # Just above a float32 tie, by less than float64 resolves.
    values += [2**60 + 2**36 + 1, -(2**60) - 2**36 - 1]
    return np.array([v for v in values if limits.min <= v <= limits.max], kind.dtype)


@pytest.fixture
def apply(sketch):
    def run(build, *inputs):
        probe = build(*(ir.Var("x0", Type(array.dtype.name)) for array in inputs))
        out = np.zeros(len(inputs[0]), probe.type.dtype)
        k = sketch(out, *inputs)
        values = [k.var(memory.type) for memory in k.memory[1:]]
        loads = [ir.Load(v, memory, ITEM) for v, memory in zip(values, k.memory[1:], strict=True)]
        evaluate(k.kernel(*loads, ir.Store(k.memory[0], ITEM, build(*values))), k.launch(len(out)))
        return out

    return run


def assert_identical(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)
    if found.dtype.kind == "f":
        numbers = ~np.isnan(wanted)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(wanted[numbers]))


@pytest.mark.parametrize("kind", INTEGERS + FLOATS)
def test_arithmetic_matches_numpy(apply, kind):
    left, right = (grid.ravel() for grid in np.meshgrid(samples(kind), samples(kind)))
    functions = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    if kind.is_float:
        functions["div"] = np.divide
    else:
        functions |= {"floordiv": np.floor_divide, "mod": np.mod, "xor": np.bitwise_xor}
        functions |= {"min": np.minimum, "max": np.maximum}
    with np.errstate(all="ignore"):
        for op, function in functions.items():
            found = apply(lambda a, b, op=op: ir.Binary(op, a, b), left, right)
            assert_identical(found, function(left, right))
        assert_identical(apply(lambda a: ir.Unary("neg", a), left), -left)
        assert_identical(apply(lambda a: ir.Unary("abs", a), left), abs(left))
        assert_identical(apply(lambda a, b: ir.Compare("le", a, b), left, right), left <= right)


@pytest.mark.parametrize("kind", INTEGERS)
def test_bit_operations_use_the_types_width(apply, kind):
    values = samples(kind)
    counts = np.resize(np.array([0, 1, kind.bits - 1], kind.dtype), len(values))
    digits = [np.binary_repr(int(v), kind.bits) for v in values]
    assert_identical(apply(lambda a, b: ir.Binary("shl", a, b), values, counts), values << counts)
    assert_identical(apply(lambda a, b: ir.Binary("shr", a, b), values, counts), values >> counts)
    assert_identical(apply(lambda a: ir.Unary("not", a), values), ~values)
    assert list(apply(lambda a: ir.Unary("popcount", a), values)) == [d.count("1") for d in digits]
    assert list(apply(lambda a: ir.Unary("clz", a), values)) == [
        (d + "1").index("1") for d in digits
    ]


def test_division_truncates(apply):
    left, right = np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])
    assert list(apply(lambda a, b: ir.Binary("div", a, b), left, right)) == [3, -3, -3, 3]
    assert list(apply(lambda a, b: ir.Binary("rem", a, b), left, right)) == [1, -1, 1, -1]


@pytest.mark.parametrize(("op", "right"), [("div", 0), ("rem", -1), ("shl", 64), ("shr", -1)])
def test_an_operand_that_the_ir_forbids_is_reported(apply, op, right):
    with pytest.raises(InvalidKernelError, match=f"by {right}"):
        apply(lambda a, b: ir.Binary(op, a, b), np.array([1]), np.array([right]))


def test_casts_match_numpy(apply):
    for source, target in itertools.product(Type, Type):
        values = samples(source)
        if source.is_float and target.is_integer:
            values = values[(values > (-101 if target.is_signed else -1)) & (values < 101)]
        with np.errstate(all="ignore"):
            wanted = values.astype(target.dtype)
        assert_identical(apply(lambda a, target=target: ir.Cast(a, target), values), wanted)


@pytest.mark.parametrize("kind", FLOATS)
def test_a_signalling_nan_keeps_its_bits(apply, kind):
    unsigned = Type(f"uint{kind.bits}")
    bits = np.array([np.inf, -np.inf], kind.dtype).view(unsigned.dtype) | 5
    assert_identical(apply(lambda a: a, bits.view(kind.dtype)).view(unsigned.dtype), bits)
    assert_identical(apply(lambda a: ir.Bitcast(ir.Bitcast(a, kind), unsigned), bits), bits)


def test_fma_rounds_once(apply):
    x = np.array([1 + 2**-23], "float32")
    assert apply(lambda a, b: ir.Math("fma", (a, a, b)), x, -(x * x)) == 2**-46


def test_indexing_follows_python(apply):
    index, extent = np.array([-4, -3, -1, 0, 2, 3]), np.full(6, 3)
    assert list(apply(ir.Wrap, index, extent)) == [-1, 0, 2, 0, 2, 3]
    assert list(apply(ir.InBounds, index, extent)) == [False, True, True, True, True, False]


def test_nesting_beyond_pythons_own_limits(sketch):
    out = np.zeros(8, "int64")
    k = sketch(out, group_size=(8,))
    total, counter = k.var(Type.I64), k.var(Type.I64)
    deep = counter
    for _ in range(150):
        deep = ir.Binary("add", deep, i64(1))
    body = (
        ir.Barrier(),
        ir.If(ir.Compare("eq", counter, i64(1)), (ir.Continue(),)),
        ir.If(ir.Compare("eq", counter, i64(3)), (ir.Break(),)),
        ir.Assign(total, ir.Binary("add", total, deep)),
    )
    for _ in range(110):
        body = (ir.If(ir.Const(True, Type.BOOL), body),)
    body = (ir.For(counter, i64(9), body), ir.Store(k.memory[0], LOCAL, total), ir.Return())
    for _ in range(30):
        body = (ir.Loop(body),)
    evaluate(k.kernel(ir.Assign(total, i64(0)), *body), k.launch(1))
    assert list(out) == [150 + 152] * 8


def test_a_barrier_shows_each_item_the_others_writes(sketch):
    out = np.zeros(12, "int64")
    k = sketch(out, group_size=(4,))
    tile, value = ir.Scratch("s0", Type.I64, 4, "shared"), k.var(Type.I64)
    place = ir.Binary("add", ir.Binary("mul", GROUP, i64(4)), LOCAL)
    kernel = k.kernel(
        ir.Store(tile, LOCAL, place),
        ir.Barrier(),
        ir.Load(value, tile, ir.Binary("sub", i64(3), LOCAL)),
        ir.Store(k.memory[0], place, value),
        scratch=(tile,),
    )
    evaluate(kernel, k.launch(3))
    np.testing.assert_array_equal(out, np.arange(12).reshape(3, 4)[:, ::-1].ravel())


@pytest.mark.parametrize("stray", [ir.Return(), ir.Barrier()])
def test_a_divergent_barrier_is_reported(sketch, stray):
    k = sketch(group_size=(4,))
    kernel = k.kernel(ir.If(ir.Compare("eq", LOCAL, i64(2)), (stray,), (ir.Barrier(),)))
    with pytest.raises(InvalidKernelError, match="together"):
        evaluate(kernel, k.launch(1))


@pytest.mark.parametrize("width", [1, 8, 32])
@pytest.mark.parametrize("op", ["add", "min", "max", "ballot", "shuffle"])
def test_subgroups_of_any_width_with_a_partial_last_one(sketch, op, width):
    out = np.zeros(20, "uint64" if op == "ballot" else "int64")
    k = sketch(out, group_size=(20,))
    result = k.var(k.memory[0].type)
    value = ir.Compare("ne", LOCAL, i64(9)) if op == "ballot" else LOCAL
    lane = ir.Id("subgroup_size") if op == "shuffle" else None
    kernel = k.kernel(ir.Subgroup(result, op, value, lane), ir.Store(k.memory[0], LOCAL, result))
    evaluate(kernel, k.launch(1), subgroup_size=width)
    for item in range(20):
        peers = [n for n in range(20) if n // width == item // width]
        ballot = sum(1 << n % width for n in peers if n != 9)
        wanted = {"add": sum(peers), "max": max(peers), "ballot": ballot}.get(op, peers[0])
        assert out[item] == wanted


def test_atomics_are_indivisible_between_threads(sketch):
    total = np.zeros(1, "int32")
    k = sketch(total)
    add = ir.Atomic(k.var(Type.I32), "add", k.memory[0], i64(0), ir.Const(1, Type.I32))
    prepared = PreparedKernel(k.kernel(add))
    threads = [threading.Thread(target=prepared, args=[k.launch(20_000)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total[0] == 80_000


def test_compare_exchange_compares_bits(sketch):
    cells = np.array([0.0, -0.0], "float32")
    k = sketch(cells)
    zero, one = ir.Const(0.0, Type.F32), ir.Const(1.0, Type.F32)
    evaluate(k.kernel(ir.Atomic(k.var(Type.F32), "cas", k.memory[0], ITEM, one, zero)), k.launch(2))
    assert_identical(cells, np.array([1.0, -0.0], "float32"))


def test_the_first_failed_check_reports_and_its_group_stops_at_the_barrier(sketch):
    out = np.zeros(8, "int64")
    k = sketch(out, group_size=(4,), sites=(Site(()), Site((), types=(ScalarType(Type.I8),))))
    place = ir.Binary("add", ir.Binary("mul", GROUP, i64(4)), LOCAL)
    check = ir.Check(ir.Compare("lt", place, i64(6)), 1, (ir.Const(-1, Type.I8),))
    evaluate(k.kernel(check, ir.Barrier(), ir.Store(k.memory[0], place, i64(1))), k.launch(2))
    assert list(out) == [1] * 4 + [0] * 4
    fields = [status.CLAIM, status.KERNEL_ID, status.SITE, status.WORK_ITEM, status.VALUES]
    assert list(k.status[fields]) == [1, k.info.id, 1, 6, 0xFF]


def test_output_that_does_not_fit_is_counted(sketch):
    k = sketch(sites=(Site((), types=(ScalarType(Type.I64),) * 5),))
    fits = (status.OUTPUT_WORDS - status.OUTPUT_RECORDS) // 7
    evaluate(k.kernel(ir.Print(0, (ITEM,) * 5)), k.launch(fits + 10))
    records = k.output[status.OUTPUT_RECORDS :][: 7 * fits].reshape(fits, 7)
    assert list(records[-1]) == [k.info.id, 0] + [fits - 1] * 5
    assert k.output[status.OUTPUT_DROPPED] == 10
    assert k.output[status.OUTPUT_CURSOR] == 7 * (fits + 1)


def test_host_calls_go_through_the_mailbox(sketch):
    out = np.zeros(3, "int64")
    k = sketch(out, sites=(Site((), types=(ScalarType(Type.I64),), function=0, result=Type.I64),))
    result = k.var(Type.I64)
    kernel = k.kernel(ir.HostCall(result, 0, (ITEM,)), ir.Store(k.memory[0], ITEM, result))
    device = threading.Thread(target=evaluate, args=[kernel, k.launch(3)], daemon=True)
    device.start()
    while device.is_alive():
        if k.mailbox[status.MAILBOX_STATE] == status.REQUEST:
            value = k.mailbox[status.MAILBOX_VALUES]
            k.mailbox[status.MAILBOX_RESULT] = value + 10
            k.mailbox[status.MAILBOX_STATE] = status.FAILED if value == 1 else status.REPLY
    assert list(out) == [10, 0, 12]
    assert k.mailbox[status.MAILBOX_LOCK] == k.status[status.CLAIM] == 0


def test_the_hook_can_refuse_an_access_before_it_happens(sketch):
    out = np.zeros(3, "int16")
    k = sketch(out)
    seen = []

    def guard(address, size, writes):
        seen.append((address - out.ctypes.data, size, writes))
        if len(seen) == 2:
            raise PermissionError

    with pytest.raises(PermissionError):
        evaluate(
            k.kernel(ir.Store(k.memory[0], ITEM, ir.Const(7, Type.I16))),
            k.launch(3),
            on_access=guard,
        )
    assert seen == [(0, 2, True), (2, 2, True)]
    assert list(out) == [7, 0, 0]


def test_an_empty_launch_returns_however_long_its_other_axes(sketch):
    out = np.zeros(1, "int64")
    k = sketch(out, rank=2)
    evaluate(k.kernel(ir.Store(k.memory[0], i64(0), i64(1))), k.launch(2**60, 0))
    assert out[0] == 0
