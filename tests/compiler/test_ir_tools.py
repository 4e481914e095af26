"""The verifier, the printer and serialisation."""

import copy
import json
import math
import random
import typing

import attrs
import numpy as np
import pytest

from halden.compiler import ir, serialize
from halden.compiler.printer import digest, format_kernel
from halden.compiler.signature import Field, Parameter, ScalarType, Site, Type
from halden.compiler.verifier import InvalidKernelError, verify
from halden.records import Feature, Frame, MatrixUnit

ZERO, TRUE, HALF = ir.Const(0, Type.I64), ir.Const(True, Type.BOOL), ir.Const(0.5, Type.F32)
N, X = ir.Var("n0", Type.I64), ir.Var("x0", Type.F32)


@pytest.fixture
def kernel(sketch):
    """Holds every kind of node, and each optional field both given and left out."""
    frames = (Frame("caf\xe9\udc80.py", 3, "k", 'print(f"{x}")'),)
    sites = (Site(frames, ("a\nb", Field(0, "r", ">3")), (ScalarType(Type.F32),), "", 0, Type.F32),)
    k = sketch(np.zeros(1, "float32"), group_size=(4,), sites=sites)
    scalar = Parameter("n", ScalarType(Type.I64, weak=True), bounds=(0, 2**64))
    k.info = attrs.evolve(
        k.info,
        name="k\nbody:",
        parameters=(*k.info.parameters, scalar),
        sites=(*sites, Site(())),
        features=frozenset(Feature),
    )
    k.words += (ir.Var("scalar0", Type.I64),)
    tile, local = ir.Scratch("s0", Type.F32, 4, "shared"), ir.Id("local")
    bits = ir.Cast(ir.Bitcast(X, Type.U32), Type.I64)
    special = ir.Math("fma", tuple(ir.Const(v, Type.F32) for v in (-0.0, math.inf, math.nan)))
    halves, sums = ir.Scratch("s1", Type.U16, 16, "shared"), ir.Scratch("s2", Type.F32, 1, "local")
    unit = MatrixUnit(dtype="float16", shape=(2, 2, 8), items=((1, 0), (0, 1)), elements=())
    rows, columns = ir.Matrix(halves, ZERO, 8), ir.Matrix(halves, ZERO, 8, transposed=True)
    return k.kernel(
        ir.Load(X, k.memory[0], ir.Wrap(local, ZERO)),
        ir.Check(ir.InBounds(bits, ZERO), 0, (X,)),
        ir.For(N, ir.Unary("neg", local), (ir.Store(tile, N, special), ir.Continue())),
        ir.Loop((ir.If(ir.Compare("lt", X, HALF), (ir.Break(),), (ir.Return(),)),)),
        ir.Barrier(),
        ir.Atomic(X, "cas", tile, ZERO, ir.Binary("mul", ir.Binary("add", X, HALF), X), HALF),
        ir.Atomic(X, "add", tile, ZERO, X),
        ir.Subgroup(X, "shuffle", X, ZERO),
        ir.Subgroup(X, "max", X),
        ir.Assign(X, ir.Select(TRUE, X, HALF)),
        ir.Print(0, (X,)),
        ir.HostCall(X, 0, (X,)),
        ir.HostCall(None, 0, (X,)),
        ir.AsyncCopy(halves, ZERO, attrs.evolve(k.memory[0], alignment=16), TRUE),
        ir.AwaitCopies(0),
        ir.MatrixMultiply(unit, unit.shape, sums, rows, columns),
        scratch=(tile, halves, sums),
    )


def test_every_node_survives_serialisation(kernel):
    data = serialize.kernel_to_bytes(kernel)
    for node in typing.get_args(ir.Expr) + typing.get_args(ir.Statement):
        assert f'["{node.__name__}"'.encode() in data
    assert serialize.kernel_from_bytes(data) == kernel
    text = json.dumps(serialize.info_to_json(kernel.info), allow_nan=False)
    assert serialize.info_from_json(json.loads(text)) == kernel.info


def test_damaged_data_is_a_value_error_or_a_valid_kernel(kernel):
    original = json.loads(serialize.kernel_to_bytes(kernel))
    junk = [None, True, -1, 2**70, 0.5, "", "x0;", "int8", [], {}, ["Var"], ["float", "0x1p9999"]]
    junk += [["Math", "sin", []], [[]], ["Break"]]
    chance = random.Random(0)
    refused = 0
    for _ in range(1000):
        damaged = copy.deepcopy(original)
        lists = [damaged]
        for node in lists:
            lists += [item for item in node if isinstance(item, list) and item]
        node = chance.choice(lists)
        place = chance.randrange(len(node))
        node[place : place + 1] = chance.sample(junk, chance.choice([0, 1, 1, 1, 2]))
        try:
            loaded = serialize.kernel_from_bytes(json.dumps(damaged).encode())
        except ValueError:
            refused += 1
        else:
            assert format_kernel(loaded)
    assert refused > 900


@pytest.mark.parametrize("data", [b"", b"\xff", b"{}", b"[" * 100_000], ids=lambda data: data[:2])
def test_what_is_not_a_kernel_is_refused(data):
    with pytest.raises(ValueError):
        serialize.kernel_from_bytes(data)


def test_depth_and_size_are_bounded(kernel):
    value = ZERO
    for _ in range(serialize.MAX_DEPTH):
        value = ir.Unary("neg", value)
    deep = serialize.kernel_to_bytes(attrs.evolve(kernel, body=(ir.Assign(N, value),)))
    with pytest.raises(ValueError, match="nested over"):
        serialize.kernel_from_bytes(deep)
    with pytest.raises(ValueError, match="the limit is"):
        serialize.kernel_from_bytes(bytes(serialize.MAX_BYTES + 1))


def test_the_digest_tells_equal_looking_kernels_apart(kernel):
    constants = [(1, Type.I64), (1, Type.I32), (1.0, Type.F64), (True, Type.BOOL)]
    constants += [(0.0, Type.F64), (-0.0, Type.F64)]
    bodies = [(ir.Assign(ir.Var("v0", kind), ir.Const(value, kind)),) for value, kind in constants]
    kernels = [kernel, *(attrs.evolve(kernel, body=body) for body in bodies)]
    kernels.append(attrs.evolve(kernel, info=attrs.evolve(kernel.info, prints=True)))
    assert len({digest(k) for k in kernels}) == len(kernels)


def test_the_digest_ignores_the_hash_seed(kernel, run_child, tmp_path):
    (tmp_path / "k").write_bytes(serialize.kernel_to_bytes(kernel))
    source = """
import pathlib, sys
from halden.compiler import printer, serialize
print(printer.digest(serialize.kernel_from_bytes(pathlib.Path(sys.argv[1]).read_bytes())))
"""
    child = run_child(source, str(tmp_path / "k"), env={"PYTHONHASHSEED": "7"})
    assert child.stdout.strip() == digest(kernel)


def test_the_text_shows_structure_and_quotes_the_users_words(kernel):
    lines = format_kernel(kernel).splitlines()
    assert lines.count("body:") == 1
    assert "  for n0 in range(neg(local_id(0))):" in lines
    assert "      break" in lines
    assert any("atomic_cas(s0[0], (x0 + float32(0.5)) * x0, expected=" in line for line in lines)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([ir.Assign(N, HALF)], "int64, not float32"),
        ([ir.Assign(X, ir.Binary("add", HALF, ZERO))], "expected float32"),
        ([ir.Assign(X, ir.Binary("min", HALF, HALF))], "does not take float32"),
        ([ir.Assign(X, ir.Const(0.1, Type.F32))], "not a Python value of float32"),
        ([ir.Assign(N, ir.Const(2**63, Type.I64))], "not a Python value of int64"),
        ([ir.Assign(N, ir.Binary("div", ZERO, ZERO))], "div by 0"),
        ([ir.Assign(N, ir.Bitcast(HALF, Type.I64))], "cannot bitcast"),
        ([ir.Assign(X, ir.Math("pow", (HALF,)))], "no 'pow' of 1"),
        ([ir.Assign(X, X)], "read before"),
        ([ir.Loop((ir.Assign(N, ir.Cast(X, Type.I64)),))], "x0 is read before"),
        ([ir.Assign(ir.Var("x0\n", Type.F32), HALF)], "not a valid name"),
        ([ir.Assign(X, HALF), ir.Assign(ir.Var("x0", Type.I64), ZERO)], "names both"),
        ([ir.Assign(ir.Var("w1", Type.I64), ZERO)], "word or a counter"),
        ([ir.For(N, ZERO, (ir.Assign(N, ZERO),))], "word or a counter"),
        ([ir.For(N, ZERO, ()), ir.Assign(X, ir.Cast(N, Type.F32))], "outside its loop"),
        ([ir.Assign(N, ir.Id("global", 1))], "axis 1 of rank 1"),
        ([ir.Assign(N, ir.Id("local"))], "needs a group kernel"),
        ([ir.Barrier()], "needs a group kernel"),
        ([ir.Break()], "no loop"),
        ([ir.If(ZERO, ())], "expected bool"),
        ([ir.Load(N, ir.Scratch("s0", Type.I64, 1, "local"), ZERO)], "not declared"),
        ([ir.Check(TRUE, 0)], "no site 0"),
    ],
)
def test_the_verifier_names_the_fault(sketch, body, message):
    with pytest.raises(InvalidKernelError, match=message):
        verify(sketch().kernel(*body))


def test_a_lowered_kernel_may_hold_no_high_level_node(kernel):
    verify(kernel)
    with pytest.raises(InvalidKernelError, match="Wrap is high level"):
        verify(kernel, lowered=True)
