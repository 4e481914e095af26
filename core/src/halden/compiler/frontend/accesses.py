"""Which arrays a kernel's statements read and write.

A statement names only an address, which may be computed from a parameter's, and it may see the
elements as another type. So an array is known by its parameter's address word, or by its `Scratch`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

from halden.compiler import ir, walk
from halden.compiler.signature import ArrayType, KernelInfo

Array: TypeAlias = ir.Var | ir.Scratch


class Accesses:
    def __init__(self, info: KernelInfo, words: tuple[ir.Var, ...], body: ir.Block) -> None:
        firsts = zip(info.parameters, info.first_words, strict=True)
        self._addresses = {words[n] for each, n in firsts if isinstance(each.type, ArrayType)}
        self._values: defaultdict[object, list[ir.Expr]] = defaultdict(list)
        for statement in walk.statements(body):
            if isinstance(statement, ir.Assign):
                self._values[statement.target].append(statement.value)
        self._origins: dict[ir.Var, set[Array]] = {word: {word} for word in self._addresses}

    def arrays(self, statement: ir.Statement) -> set[Array]:
        """Those that the statement itself may touch."""
        memory = walk.memory(statement)
        if not isinstance(memory, ir.Global):
            return set() if memory is None else {memory}
        if memory.address not in self._origins:
            self._origins[memory.address] = self._trace(memory.address)
        return self._origins[memory.address]

    def read(self, statements: Iterable[ir.Statement]) -> set[Array]:
        return {array for s in statements if s.effects.reads for array in self.arrays(s)}

    def written(self, statements: Iterable[ir.Statement]) -> set[Array]:
        return {array for s in statements if s.effects.writes for array in self.arrays(s)}

    def _trace(self, address: ir.Var) -> set[Array]:
        seen: set[ir.Var | ir.Id] = {address}
        pending = list(seen)
        while pending:
            new = walk.leaves(*self._values.get(pending.pop(), ())) - seen
            seen |= new
            pending += new
        # One that comes from no parameter could lie in any.
        return {word for word in self._addresses if word in seen} or set(self._addresses)
