"""Statements as lines of C++."""

from __future__ import annotations

import math

from halden.compiler import ir, walk
from halden.compiler.cpp import scratch
from halden.compiler.cpp.dialect import Dialect
from halden.compiler.cpp.expressions import Expressions, held_as, name, stored_as, true_type
from halden.compiler.cpp.runs import Run, find_runs
from halden.compiler.passes.control import merged_variables
from halden.compiler.passes.shorthand import binary, compare, unsigned
from halden.compiler.signature import Type
from halden.records import Triple

_ATOMICS = {
    "add": "Add", "min": "Min", "max": "Max", "and": "And", "or": "Or", "xor": "Xor",
    "exchange": "Exch", "cas": "CAS",
}  # fmt: skip

_MANY_ROUNDS = 8


def _is_unrolled_inside(loop: ir.For | ir.Loop) -> bool:
    """Whether a loop of unknown length has a long one that the compiler will unroll in full.

    Copies of the outer loop too would gain nothing, and take several times as long to compile.
    """
    if _rounds(loop) or _talks_to_host(loop.body):
        return False
    return any(_rounds(inner) >= _MANY_ROUNDS for inner in walk.statements(loop.body))


def _rounds(statement: ir.Statement) -> int:
    """Those of a loop of constant length, or else 0."""
    match statement:
        case ir.For(count=ir.Const(value=count)):
            return int(count)
    return 0


def _talks_to_host(block: ir.Block) -> bool:
    return any(
        isinstance(each, ir.Atomic) and isinstance(each.memory, ir.Global) and each.memory.system
        for each in walk.statements(block)
    )


class Statements:
    """Writes the body of one function to `lines`."""

    def __init__(self, kernel: ir.Kernel, dialect: Dialect, group_size: Triple) -> None:
        self.expressions = Expressions(dialect, group_size)
        self.lines: list[str] = []
        self._kernel = kernel
        self._dialect = dialect
        self._items = math.prod(group_size)
        self._text, self._number = self.expressions.text, self.expressions.number
        self._names = walk.Names(kernel)
        self._declared: set[ir.Var] = set()
        self._arrays: dict[ir.Memory, str] = {}
        self._depth = 1

    def write(self) -> None:
        kernel = self._kernel
        used = walk.reads(kernel.body)
        for position, word in enumerate(kernel.words):
            if word in used:
                self._line(f"const {held_as(word.type)} {name(word)} = words.w{position};")
        memories = (getattr(each, "memory", None) for each in walk.statements(kernel.body))
        for memory in dict.fromkeys(memories):
            if (
                isinstance(memory, ir.Global)
                and memory.address in kernel.words
                and not memory.system
                and not memory.alignment
            ):
                element = f"any_{stored_as(memory.type)}"
                pointer = f"{name(memory.address)}_{memory.type.name.lower()}s"
                self._line(f"{element}* const {pointer} = {self._pointer(memory, element)};")
                self._arrays[memory] = pointer
        for line in scratch.declarations(kernel, self._dialect):
            self._line(line)
        merged = merged_variables(kernel.body)
        for variable in walk.assigned(kernel.body):
            if variable in merged:
                self._set(variable, "0")
        self._block(kernel.body)

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _set(self, variable: ir.Var, value: str) -> None:
        declaration = "" if variable in self._declared else f"{held_as(variable.type)} "
        self._declared.add(variable)
        self._line(f"{declaration}{name(variable)} = {value};")

    def _nested(self, head: str, block: ir.Block) -> None:
        self._line(f"{head} {{")
        self._depth += 1
        own = {walk.target(statement) for statement in block} - self._declared
        self._block(block)
        self._declared -= own
        self._depth -= 1

    def _block(self, block: ir.Block) -> None:
        runs = find_runs(block)
        holders = {run: self._names.name("run") for run in runs.values()}
        for position, statement in enumerate(block):
            if position in runs and isinstance(statement, ir.Load | ir.Store):
                self._in_run(statement, position, runs[position], f"v_{holders[runs[position]]}")
            else:
                self._statement(statement)

    def _in_run(self, access: ir.Load | ir.Store, position: int, run: Run, holder: str) -> None:
        """The elements pass through `holder`, a struct that is copied whole."""
        element, count = stored_as(access.memory.type), len(run.positions)
        struct, nbytes = f"hal_{element}x{count}", count * access.memory.type.size
        self.expressions.functions[struct] = (
            f"struct __attribute__((aligned({nbytes}), may_alias)) {struct} "
            f"{{ {element} at[{count}]; }};"
        )
        whole = f"{self._pointer(access.memory, struct)}[{run.offset // count}]"
        own, is_load = f"{holder}.at[{run.positions.index(position)}]", isinstance(access, ir.Load)
        if position == min(run.positions):
            self._line(f"{struct} {holder}{f' = {whole}' if is_load else ''};")
        if isinstance(access, ir.Load):
            self._set(access.target, f"{own} != 0" if access.target.type is Type.BOOL else own)
        else:
            self._line(f"{own} = {self._text(access.value)};")
            if position == max(run.positions):
                self._line(f"{whole} = {holder};")

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Assign(target, value):
                self._set(target, self._text(value))
            case ir.Load(target, memory, offset):
                element = self._element(memory, offset)
                self._set(target, f"{element} != 0" if target.type is Type.BOOL else element)
            case ir.Store(memory, offset, value):
                self._line(f"{self._element(memory, offset)} = {self._text(value)};")
            case ir.Atomic():
                self._atomic(statement)
            case ir.If(condition, then, otherwise):
                self._nested(f"if ({self._text(condition)})", then)
                if otherwise:
                    self._nested("} else", otherwise)
                self._line("}")
                if self._dialect.reconverge and _talks_to_host(then):
                    self._line(f"{self._dialect.reconverge};")
            case ir.For() | ir.Loop():
                self._loop(statement)
            case ir.Break() | ir.Continue() | ir.Return():
                self._line(f"{type(statement).__name__.lower()};")
            case ir.Barrier():
                self._line(f"{self._dialect.barrier};")
            case ir.Subgroup():
                self._subgroup(statement)
            case ir.MatrixMultiply() | ir.AsyncCopy() | ir.AwaitCopies():
                self._optional(statement)
            case _:
                raise ValueError(f"{type(statement).__name__} is high level; use to_grid first")

    def _optional(self, statement: ir.MatrixMultiply | ir.AsyncCopy | ir.AwaitCopies) -> None:
        dialect = self._dialect
        match statement:
            case ir.MatrixMultiply(_, _, sums, left, right) if dialect.matrix_multiply:
                a, b = (
                    f"((u16*){name(matrix.memory)} + {self._number(matrix.offset)})"
                    for matrix in (left, right)
                )
                thread = self.expressions.thread()
                self._line("{")
                for line in dialect.matrix_multiply(statement, name(sums), a, b, thread):
                    self._line(f"  {line}")
                self._line("}")
            case ir.AsyncCopy(memory, offset, source, present) if dialect.async_copy:
                copy = dialect.async_copy.format(
                    pointer=f"({name(memory)} + {self._number(offset)})",
                    address=name(source.address),
                    present=self._text(present),
                )
                self._line(f"{copy};")
            case ir.AwaitCopies(pending) if dialect.await_copies:
                self._line(f"{dialect.await_copies.format(pending=pending)};")
            case _:
                raise ValueError(f"the dialect has no spelling for {type(statement).__name__}")

    def _loop(self, loop: ir.For | ir.Loop) -> None:
        head = "for (;;)"
        if isinstance(loop, ir.For):
            counter, count = name(loop.counter), loop.count
            if not isinstance(count, ir.Const):
                count = self._names.fresh(Type.I64, "count")
                self._set(count, self._text(loop.count))
            head = f"for (u64 {counter} = 0; (i64){counter} < {self._number(count)}; ++{counter})"
            # Copies of cold code only slow the compiler. A spread kernel has all the copies that it
            # wants of its accesses, and the addresses of more would take its sums' registers.
            memories = map(walk.memory, walk.statements(loop.body))
            is_done = self._kernel.info.spread and any(isinstance(x, ir.Global) for x in memories)
            if _talks_to_host(loop.body) or (is_done and isinstance(count, ir.Const)):
                self._line("#pragma unroll 1")
        if not self._kernel.info.spread and _is_unrolled_inside(loop):
            self._line("#pragma unroll 1")
        self._nested(head, loop.body)
        self._line("}")

    def _pointer(self, memory: ir.Memory, element: str) -> str:
        if isinstance(memory, ir.Scratch):
            return (
                name(memory)
                if element == stored_as(memory.type)
                else f"(({element}*){name(memory)})"
            )
        return (
            f"(({element}*)({self._dialect.global_pointer.format(address=name(memory.address))}))"
        )

    def _element(self, memory: ir.Memory, offset: ir.Expr) -> str:
        if memory in self._arrays:
            return f"{self._arrays[memory]}[{self._number(offset)}]"
        element = stored_as(memory.type)
        if isinstance(memory, ir.Global):
            element = f"volatile {element}" if memory.system else f"any_{element}"
        return f"{self._pointer(memory, element)}[{self._number(offset)}]"

    def _atomic(self, atomic: ir.Atomic) -> None:
        dialect, memory, op, kind = self._dialect, atomic.memory, atomic.op, atomic.memory.type
        system = isinstance(memory, ir.Global) and memory.system
        offset = self._number(atomic.offset)
        if op == "load":
            self._set(
                atomic.target, f"{self._pointer(memory, f'volatile {held_as(kind)}')}[{offset}]"
            )
        else:
            # Only sums depend on floats being floats, and only order on signs.
            seen_as = kind if op in ("min", "max") or (op, kind.is_float) == ("add", True) else None
            seen_as = seen_as or unsigned(kind)
            element = true_type(seen_as)
            operands = (
                [atomic.value] if atomic.expected is None else [atomic.expected, atomic.value]
            )
            values = (self.expressions.bit_cast(self._text(v), kind, seen_as) for v in operands)
            function = (dialect.system_atomic if system else dialect.atomic).format(op=_ATOMICS[op])
            arguments = "".join(f", ({element}){value}" for value in values)
            call = f"{function}({self._pointer(memory, element)} + {offset}{arguments})"
            if system:
                self._line(f"{dialect.system_fence};")
            self._set(atomic.target, self.expressions.bit_cast(call, seen_as, kind))
        if system:
            self._line(f"{dialect.system_fence};")

    def _subgroup(self, operation: ir.Subgroup) -> None:
        width, target = self._dialect.subgroup_size, operation.target
        lanes = _Lanes(self.expressions.thread(), width, self._items)
        value = self._temporary(operation.value.type, self._text(operation.value))
        if operation.op == "ballot":
            ballot = self._dialect.ballot.format(value=name(value), mask=lanes.mask)
            self._set(target, f"(u64)({ballot})")
        elif operation.lane is not None:
            source = f"((u32){self._text(operation.lane)} % {width}u)"
            self._set(target, self._shuffle(value, source, lanes))
        else:
            self._set(target, self._reduce(operation.op, value, lanes))

    def _temporary(self, kind: Type, value: str) -> ir.Var:
        variable = self._names.fresh(kind)
        self._set(variable, value)
        return variable

    def _shuffle(self, value: ir.Var, source: str, lanes: _Lanes) -> str:
        """A lane that a partial subgroup lacks is never read: the thread reads its own instead."""
        if lanes.count is not None:
            source = f"({source} < {lanes.count} ? {source} : {lanes.own})"
        whole = unsigned(value.type)
        bits = self.expressions.bit_cast(name(value), value.type, whole)
        halves = []
        for part in (bits, f"({bits} >> 32)")[: value.type.bits // 32]:
            call = self._dialect.shuffle.format(
                value=f"(u32){part}", lane=f"(int){source}", mask=lanes.mask
            )
            halves.append(name(self._temporary(Type.U32, call)))
        joined = halves[0] if len(halves) == 1 else f"({halves[0]} | (u64){halves[1]} << 32)"
        return self.expressions.bit_cast(joined, whole, value.type)

    def _reduce(self, op: str, total: ir.Var, lanes: _Lanes) -> str:
        """A butterfly leaves the result in every lane, or if lanes are missing, in the first."""
        distance = self._dialect.subgroup_size // 2
        while distance:
            source = f"({lanes.own} ^ {distance}u)"
            other = self._temporary(total.type, self._shuffle(total, source, lanes))
            combined = self._text(_combine(op, total, other))
            if lanes.count is not None:
                combined = f"{source} < {lanes.count} ? {combined} : {name(total)}"
            self._set(total, combined)
            distance //= 2
        return name(total) if lanes.count is None else self._shuffle(total, "0u", lanes)


def _combine(op: str, a: ir.Var, b: ir.Var) -> ir.Expr:
    if op == "add":
        return binary("add", a, b)
    better = compare("lt" if op == "min" else "gt", b, a)
    return ir.Select(binary("or", better, compare("ne", b, b)) if a.type.is_float else better, b, a)


class _Lanes:
    """C++ for the thread's subgroup. `count` is None if every subgroup is full."""

    def __init__(self, thread: str, width: int, items: int) -> None:
        self.own = f"({thread} % {width}u)"
        self.count: str | None = None
        suffix = "u" if width <= 32 else "ull"
        self.mask = f"{(1 << width) - 1:#x}{suffix}"
        if rest := items % width:
            in_full = f"(int){thread} < {items - rest}"
            self.count = f"({in_full} ? {width}u : {rest}u)"
            self.mask = f"({in_full} ? {self.mask} : {(1 << rest) - 1:#x}{suffix})"
