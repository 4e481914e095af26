"""Emitted C++, built by g++ with its undefined-behaviour checks, agrees with the evaluator."""

import ctypes
import itertools
import struct
from pathlib import Path

import attrs
import numpy as np
import passes_kernels as k
import pytest
from passes_rig import SMALL, Launch, kernel_of

import halden as hal
from halden.backend import codegen
from halden.compiler import ir
from halden.compiler.passes.reports import as_word
from halden.compiler.passes.shorthand import add, binary, cast, compare, mul, unsigned
from halden.compiler.signature import Type

ADAPTERS = """
extern "C" void by_value(const void* words) { halden_kernel(*(const hal_words*)words); }
extern "C" void by_table(const void* words) { halden_kernel_table(*(const hal_table*)words); }
"""


def host_dialect(width):
    return codegen.Dialect(
        subgroup_size=width,
        prelude=f'#define WIDTH {width}\n#include "host_threads.h"',
        shuffle="shuffle({mask}, {value}, {lane})",
        ballot="ballot({mask}, {value})",
        half_to_float="from_half({bits})",
        float_to_half="to_half({value})",
        entry='extern "C" void',
        function="static inline",
        shared="static",
        system_atomic="atomic{op}",
        system_fence="__sync_synchronize()",
        popcount="__builtin_popcountll({value})",
        clz="__builtin_clzll({value})",
    )


@pytest.fixture
def build(tmp_path, require_program, run_command, capfd):
    """Gives `run(args, shape, entry)` for a kernel."""
    compiler = require_program("g++")

    def build(kernel, width=32, target=SMALL, optimise="-O0"):
        grid = codegen.to_grid(kernel, target)
        source, library = tmp_path / "kernel.cpp", tmp_path / "kernel.so"
        source.write_text(codegen.emit_cpp(grid, host_dialect(width)) + ADAPTERS)
        options = ["-std=c++17", optimise, "-shared", "-fPIC", "-pthread", "-ffp-contract=off"]
        checks = "-fsanitize=undefined,float-cast-overflow"
        run_command(compiler, *options, checks, f"-I{Path(__file__).parent}", source, "-o", library)
        native = ctypes.CDLL(str(library))

        def run(args, shape, entry="by_value"):
            launch = Launch(args, shape)
            table = np.frombuffer(struct.pack(kernel.info.word_format, *launch.words), np.uint64)
            head = table.tobytes() if entry == "by_value" else struct.pack("Q", table.ctypes.data)
            for groups, extra in grid.plan.launches(shape):
                words = head + struct.pack(f"{len(extra)}q", *extra)
                sizes = struct.pack("6I", *grid.plan.group_size, *groups)
                native.launch(native[entry], words, sizes)
            assert "runtime error" not in capfd.readouterr().err
            return launch

        return run

    return build


def evaluated(kernel, args, shape, width=32):
    launch = Launch(args, shape)
    codegen.evaluate(kernel, launch.words, subgroup_size=width)
    return launch


def edge_values(kind):
    if kind is Type.BOOL:
        values = [False, True]
    elif kind.is_integer:
        limits = np.iinfo(kind.dtype)
        values = [0, 1, 2, 7, 100, limits.max, limits.max - 1, limits.max // 2 + 1, limits.min]
        values += [-1, -7, limits.min + 1] * kind.is_signed
    else:
        values = [0.0, -0.0, 1.5, -0.9, -128.9, 255.5, 65519.99, 6e-8, np.nan, np.inf, -np.inf]
        # A tie in float16 only after rounding to float32, and the ends of the integer types.
        values += [1 + 2**-11 + 2**-40, 2.0**31, -(2.0**31), -(2.0**63), 2.0**63, 2.0**64, 1e300]
    with np.errstate(over="ignore"):
        return np.resize(
            np.array(values).astype(kind.dtype) if kind.is_float else np.array(values, kind.dtype),
            18,
        )


def operations(a, b):
    """Every operator that takes the type of `a` and `b`, within its preconditions."""
    kind = a.type
    for value in edge_values(kind).tolist():
        yield ir.Select(compare("eq", a, b), ir.Const(value, kind), a)
    orders = () if kind is Type.BOOL else ("lt", "le", "gt", "ge")
    yield from (compare(op, a, b) for op in ("eq", "ne", *orders))
    if not kind.is_float:
        yield from (binary(op, a, b) for op in ("and", "or", "xor"))
        yield ir.Unary("not", a)
    if kind is not Type.BOOL:
        yield from (binary(op, a, b) for op in ("add", "sub", "mul"))
        yield from (ir.Unary(op, a) for op in ("neg", "abs"))
    if kind.is_integer:
        yield from (binary(op, a, b) for op in ("floordiv", "mod", "min", "max"))
        yield from (binary(op, a, binary("and", b, kind.bits - 1)) for op in ("shl", "shr"))
        yield from (binary(op, a, 3) for op in ("div", "rem", "shr"))
        yield from (ir.Unary(op, a) for op in ("popcount", "clz"))
    if kind.is_float:
        yield binary("div", a, b)
        yield ir.Bitcast(ir.Select(compare("eq", a, a), a, ir.Const(0.0, kind)), unsigned(kind))
    if kind in (Type.F32, Type.F64):
        yield from (ir.Math(name, (a,)) for name in ("sqrt", "floor", "ceil", "trunc", "rint"))
        yield ir.Math("fma", (a, b, a))
    for other in Type:
        result = cast(a, other)
        if kind.is_float and other.is_integer:
            whole, limits = ir.Math("trunc", (cast(a, Type.F64),)), np.iinfo(other.dtype)
            fits = binary(
                "and",
                compare("ge", whole, ir.Const(float(limits.min), Type.F64)),
                compare("lt", whole, ir.Const(float(limits.max + 1), Type.F64)),
            )
            result = mul(result, cast(fits, other))
        yield result


def nothing(out, values):
    pass


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.value)
def test_every_operator_on_edge_values(build, kind):
    values = edge_values(kind)
    shape = len(values), len(values)
    a, b = ir.Var("a0", kind), ir.Var("b0", kind)
    results = list(operations(a, b))
    args = np.zeros(len(results) * len(values) ** 2, np.uint64), values
    empty = kernel_of(nothing, args, shape)
    out, source = (empty.words[first] for first in empty.info.first_words)
    i, j = ir.Id("global", 0), ir.Id("global", 1)
    body = [ir.Load(a, ir.Global(source, kind), i), ir.Load(b, ir.Global(source, kind), j)]
    for number, result in enumerate(results):
        if result.type.is_float:  # The bits of a nan are not specified.
            result = ir.Select(compare("eq", result, result), result, ir.Const(42.0, result.type))
        offset = add(add(mul(i, len(values)), j), number * len(values) ** 2)
        body.append(ir.Store(ir.Global(out, Type.U64), offset, as_word(result)))
    kernel = attrs.evolve(empty, body=tuple(body))

    run = build(kernel, target=attrs.evolve(SMALL, max_grid=(99, 99, 99), item_bytes=0))
    found, expected = run(args, shape).arrays[0], evaluated(kernel, args, shape).arrays[0]
    wrong = {results[at // len(values) ** 2] for at in np.flatnonzero(found != expected)}
    assert not wrong


def exchange(out, a):
    y, x = hal.local_id()
    value = a[y, x]
    out[0, y, x] = hal.subgroup_add(np.float32(value))
    out[1, y, x] = hal.subgroup_min(np.int32(value))
    out[2, y, x] = hal.subgroup_max(np.sqrt(np.float64(value + 90)))
    out[3, y, x] = hal.subgroup_add(value << 33)
    out[4, y, x] = hal.subgroup_shuffle(value << 33, x % 3 - 64)
    out[5, y, x] = hal.subgroup_ballot(value > 0) % np.uint64(1000003)
    out[6, y, x] = hal.subgroup_lane() + 100 * hal.subgroup_size()
    hal.subgroup_shuffle(value, 63)


@pytest.mark.parametrize(("width", "size"), list(itertools.product([32, 64], [(4, 16), (5, 15)])))
def test_subgroups_full_and_partial(build, width, size):
    args = np.zeros((7, *size)), np.random.default_rng(0).integers(-92, 99, size)
    kernel = kernel_of(exchange, args, (1, 1), size)
    found = build(kernel, width)(args, (1, 1))
    np.testing.assert_array_equal(found.arrays[0], evaluated(kernel, args, (1, 1), width).arrays[0])


@pytest.mark.parametrize("entry", ["by_value", "by_table"])
def test_both_entry_points_run_a_split_launch(build, entry):
    u = np.random.default_rng(0).integers(0, 9, (37, 29)).astype("float32")
    args = np.zeros_like(u), u
    kernel = kernel_of(k.stencil, args, u.shape)
    found = build(kernel)(args, u.shape, entry)
    np.testing.assert_array_equal(found.arrays[0], evaluated(kernel, args, u.shape).arrays[0])


def test_a_failed_item_leaves_no_thread_at_a_barrier(build):
    args = np.zeros(16, "float32"), np.ones(16, "float32"), 0
    kernel = kernel_of(k.until_settled, args, (2,), (k.GROUP,))
    found = build(kernel)(args, (2,))
    assert kernel.info.sites[found.report[1]].exception == "AssertionError"


def test_arrays_of_different_types_may_overlap(build):
    def pun(floats, bits):
        bits[0] = 1
        floats[0] = 2.0
        bits[1] = bits[0]

    args = np.zeros(2, "float32"), np.zeros(2, "uint32")
    kernel = kernel_of(pun, args, (1,), (1,))
    floats, bits = (kernel.words[first] for first in kernel.info.first_words)
    alias = ir.Var("alias0", Type.U64)
    # The compiler cannot see that this is the same address.
    same = add(bits, binary("and", floats, 1))
    body = (ir.Assign(alias, same), *codegen.walk.substitute(kernel.body, {floats: alias}))
    found = build(attrs.evolve(kernel, body=body), optimise="-O2")(args, (1,))
    assert found.arrays[1].view("float32").tolist() == [2.0, 2.0]


def test_no_text_of_the_user_is_in_the_source():
    def show(y0):
        print("*/ #error secret", y0[0])
        assert y0[1] > 0, "secret"

    show.__name__ = "secret */"
    grid = codegen.to_grid(kernel_of(show, (np.zeros(2),), (1,)), SMALL)
    assert "secret" not in codegen.emit_cpp(grid, host_dialect(32))
