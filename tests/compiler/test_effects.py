"""What statements declare of themselves, and what is concluded from it."""

import typing

import attrs
import numpy as np
import pytest

from halden.backend import ir
from halden.backend.codegen import Type, walk
from halden.compiler.frontend.accesses import Accesses

ZERO = ir.Const(0, Type.I64)


@pytest.mark.parametrize("kind", typing.get_args(ir.Statement))
def test_effects_agree_with_the_fields_and_are_not_one(kind):
    fields, effects = attrs.fields_dict(kind), kind.effects
    assert "effects" not in fields
    assert ("memory" in fields) == (effects.reads or effects.writes)
    assert ("site" in fields) == effects.reports


@pytest.mark.parametrize("ask", [walk.expressions, walk.target, walk.blocks, walk.memory])
def test_an_unknown_statement_never_counts_as_doing_nothing(ask):
    @attrs.frozen
    class Clear:
        memory: ir.Memory

    with pytest.raises((AssertionError, AttributeError), match="Clear"):
        ask(Clear(ir.Scratch("s0", Type.I8, 1, "local")))


def test_an_access_through_a_computed_address_belongs_to_its_parameter(sketch):
    k = sketch(np.zeros(2, "int16"), np.zeros(1, "uint64"), np.zeros(1, "int8"))
    (halves, offsets, _), (offset, moved, address) = k.memory, [k.var(Type.U64) for _ in range(3)]
    kernel = k.kernel(
        ir.Load(offset, offsets, ZERO),
        ir.Assign(moved, ir.Binary("add", halves.address, offset)),
        ir.Assign(address, ir.Binary("and", moved, ir.Const(2**64 - 4, Type.U64))),
        ir.Store(ir.Global(address, Type.U32), ZERO, ir.Const(1, Type.U32)),
    )
    accesses = Accesses(kernel.info, kernel.words, kernel.body)
    assert accesses.read(kernel.body) == {offsets.address}
    assert accesses.written(kernel.body) == {halves.address}
