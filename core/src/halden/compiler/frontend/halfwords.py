"""Gives 16-bit elements a compare-and-swap, by one on the aligned 32-bit word around them.

The front end writes it as an `ir.Atomic` on the element's own memory, whose values are uint16.
The IR has no such statement, so it must be expanded before a kernel leaves the front end. Until
then, it counts as an access to that memory in every analysis.

A shared array has one type. One that has such an atomic becomes an array of words, and each store
to it is a compare-and-swap too. Every device is little-endian.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from halden.compiler import fold, ir, walk
from halden.compiler.frontend.builder import Builder
from halden.compiler.signature import Type


def expand(b: Builder, kernel: ir.Kernel) -> ir.Kernel:
    memories = {
        each.memory
        for each in walk.statements(kernel.body)
        if isinstance(each, ir.Atomic) and each.memory.type.bits == 16
    }
    if not memories:
        return kernel
    packed: dict[ir.Memory, ir.Scratch] = {
        each: attrs.evolve(each, type=Type.U32, size=(each.size + 1) // 2)
        for each in memories
        if isinstance(each, ir.Scratch)
    }

    def visit(block: ir.Block) -> ir.Block:
        out: list[ir.Statement] = []
        for s in block:
            if isinstance(s, ir.Atomic) and s.memory in memories:
                _Half(b, out, packed.get(s.memory, s.memory), s.offset).compare_and_swap(s)
            elif isinstance(s, ir.Store) and s.memory in packed:
                _Half(b, out, packed[s.memory], s.offset).store(s.value)
            elif isinstance(s, ir.Load) and s.memory in packed:
                _Half(b, out, packed[s.memory], s.offset).load(s.target)
            else:
                out.append(walk.map_blocks(s, visit))
        return tuple(out)

    scratch = tuple(packed.get(each, each) for each in kernel.scratch)
    return attrs.evolve(kernel, body=visit(kernel.body), scratch=scratch)


class _Half:
    """One element, as a half of a word. Making it appends the statements that find the word."""

    def __init__(
        self, b: Builder, out: list[ir.Statement], memory: ir.Memory, offset: ir.Expr
    ) -> None:
        self._b, self._out = b, out
        if isinstance(memory, ir.Global):
            odd = fold.binary("shr", fold.binary("and", memory.address, 2), 1)
            offset = fold.binary("add", offset, fold.cast(odd, Type.I64))
            memory = ir.Global(self._let(fold.binary("and", memory.address, ~3)), Type.U32)
        offset = self._let(offset)
        self._memory, self._offset = memory, fold.binary("shr", offset, 1)
        upper = fold.cast(fold.binary("and", offset, 1), Type.U32)
        self._shift = self._let(fold.binary("shl", upper, 4))

    def _let(self, value: ir.Expr) -> ir.Var:
        variable = self._b.variable(value.type, "half")
        self._out.append(ir.Assign(variable, value))
        return variable

    def _part(self, word: ir.Expr) -> ir.Expr:
        return fold.cast(fold.binary("shr", word, self._shift), Type.U16)

    def load(self, target: ir.Var) -> None:
        word = self._b.variable(Type.U32, "word")
        self._out.append(ir.Load(word, self._memory, self._offset))
        self._out.append(ir.Assign(target, fold.bitcast(self._part(word), target.type)))

    def store(self, value: ir.Expr) -> None:
        self._update(lambda old: fold.bitcast(value, Type.U16))

    def compare_and_swap(self, atomic: ir.Atomic) -> None:
        expected = atomic.expected
        assert expected is not None
        old = self._update(
            lambda old: fold.select(fold.compare("eq", old, expected), atomic.value, old)
        )
        self._out.append(ir.Assign(atomic.target, old))

    def _update(self, change: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
        """Repeats until no other item gets in between, and gives the old bits."""
        word, seen, flips = (self._b.variable(Type.U32, hint) for hint in ("word", "seen", "flips"))
        memory, offset, old = self._memory, self._offset, self._part(word)
        difference = fold.cast(fold.binary("xor", old, change(old)), Type.U32)
        attempt = (
            ir.Assign(flips, fold.binary("shl", difference, self._shift)),
            ir.If(fold.compare("eq", flips, 0), (ir.Break(),)),
            ir.Atomic(seen, "cas", memory, offset, fold.binary("xor", word, flips), word),
            ir.If(fold.compare("eq", seen, word), (ir.Break(),)),
            ir.Assign(word, seen),
        )
        first = ir.Atomic(word, "load", memory, offset, fold.const(0, Type.U32))
        self._out += [first, ir.Loop(attempt)]
        return old
