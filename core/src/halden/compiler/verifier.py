"""Checks a kernel against the rules that `ir` states: types, structure and names.

Some rules depend on run-time values, so the evaluator checks them instead: that the path actually
taken assigns a variable before reading it, that a group reaches a barrier together, and that
addresses and operands are aligned.
"""

import math
import re
import typing

import numpy as np

from halden.compiler import ir, status
from halden.compiler.signature import MAX_RANK, ArrayType, Field, KernelInfo, Site, Type
from halden.records import MatrixUnit

_NAME = re.compile(r"[a-z][a-z0-9_]*[0-9]")

_INTEGERS = frozenset(kind for kind in Type if kind.is_integer)
_NUMBERS = frozenset(Type) - {Type.BOOL}
_LOGICAL = _INTEGERS | {Type.BOOL}
_WIDE = frozenset(kind for kind in Type if kind.size >= 4)
_UNARY = {
    "neg": _NUMBERS, "abs": _NUMBERS, "not": _LOGICAL, "popcount": _INTEGERS, "clz": _INTEGERS,
}  # fmt: skip
_BINARY = {
    **dict.fromkeys(["add", "sub", "mul", "div"], _NUMBERS),
    **dict.fromkeys(["rem", "floordiv", "mod", "shl", "shr", "min", "max"], _INTEGERS),
    **dict.fromkeys(["and", "or", "xor"], _LOGICAL),
}
_COMPARE = {
    **dict.fromkeys(["eq", "ne"], frozenset(Type)),
    **dict.fromkeys(["lt", "le", "gt", "ge"], _NUMBERS),
}
_ATOMIC = {
    **dict.fromkeys(["add", "min", "max", "exchange", "cas", "load"], _WIDE),
    **dict.fromkeys(["and", "or", "xor"], _WIDE & _INTEGERS),
}
_SUBGROUP = {
    **dict.fromkeys(["shuffle", "add", "min", "max"], _WIDE),
    "ballot": frozenset({Type.BOOL}),
}


class InvalidKernelError(ValueError):
    """IR breaks a rule of `ir`. Whatever produced it is at fault, never the kernel's author."""


def verify(kernel: ir.Kernel, *, lowered: bool = False) -> None:
    """Raises `InvalidKernelError` at the first fault. If `lowered`, high-level nodes are faults."""
    verify_info(kernel.info)
    verifier = _Verifier(kernel, lowered)
    try:
        verifier.run()
    except InvalidKernelError as error:
        where = f", in {repr(verifier.current)[:600]}" if verifier.current else ""
        raise InvalidKernelError(f"invalid IR for {kernel.info.name!r}: {error}{where}") from None


def verify_info(info: KernelInfo) -> None:
    """Raises `InvalidKernelError` unless the runtime can launch and report by `info`."""
    _require(0 <= info.rank <= MAX_RANK, f"the rank is {info.rank}; the limit is {MAX_RANK}")
    if info.group_size is not None:
        _require(
            len(info.group_size) == info.rank <= 3 and all(n >= 1 for n in info.group_size),
            f"the group size {info.group_size} does not suit rank {info.rank}",
        )
    _require(info.shared_bytes >= 0, f"shared_bytes is {info.shared_bytes}")
    for parameter in info.parameters:
        kind = parameter.type
        if isinstance(kind, ArrayType):
            _require(
                0 <= kind.ndim <= MAX_RANK and kind.stride_words >= 0,
                f"parameter {parameter.name!r} has {kind.ndim} axes in layout {kind.layout!r}",
            )
    for number, site in enumerate(info.sites):
        for part in site.parts:
            _require(
                not isinstance(part, Field) or 0 <= (part.when or (0,))[0] < len(site.types),
                f"site {number} chooses by a value that it does not have",
            )
            _require(
                not isinstance(part, Field) or 0 <= part.index < len(site.types) - part.is_complex,
                f"site {number} formats a value that it does not have",
            )


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise InvalidKernelError(fault)


def _holds(kind: Type, value: object) -> bool:
    if kind is Type.BOOL:
        return type(value) is bool
    if kind.is_integer:
        low = -(1 << kind.bits - 1) if kind.is_signed else 0
        return type(value) is int and low <= value < low + (1 << kind.bits)
    if type(value) is not float:
        return False
    with np.errstate(all="ignore"):
        return math.isnan(value) or float(kind.dtype.type(value)) == value


def _verify_unit(unit: MatrixUnit) -> None:
    _require(unit.dtype in ("float16", "bfloat16"), f"no unit multiplies {unit.dtype}")
    _require(all(map(_is_power_of_two, unit.shape)), f"the unit's shape is {unit.shape}")
    m, n, _ = unit.shape
    bits = [(1 << bit, 0) for bit in range(m.bit_length() - 1)]
    bits += [(0, 1 << bit) for bit in range(n.bit_length() - 1)]
    _require(
        sorted(unit.items + unit.elements) == sorted(bits),
        "the unit's items and elements do not hold each sum once",
    )


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


class _Verifier:
    def __init__(self, kernel: ir.Kernel, lowered: bool) -> None:
        self.kernel = kernel
        self.lowered = lowered
        self.current: object = None
        self.names: dict[str, ir.Var | ir.Scratch] = {}
        self.words = {word.name for word in kernel.words}
        self.assigned = set(self.words)
        #: Read inside a loop before any assignment, so a later one in that loop must feed them.
        self.carried: set[str] = set()
        self.counters: set[str] = set()
        self.open_counters: set[str] = set()
        self.loops = 0
        #: The arrays that hold the sums of products, and those with an offset that is no constant.
        self.sums: set[str] = set()
        self.indexed: set[str] = set()

    def run(self) -> None:
        kernel = self.kernel
        _require(
            tuple(word.type for word in kernel.words) == kernel.info.word_types,
            "the words do not have the types of info.word_types",
        )
        declared: list[ir.Var | ir.Scratch] = [*kernel.words, *kernel.scratch]
        for item in declared:
            _require(item.name not in self.names, f"{item.name!r} is declared twice")
            self.declare(item)
        for scratch in kernel.scratch:
            _require(scratch.size >= 0, f"{scratch.name} has size {scratch.size}")
            if scratch.space == "shared":
                self.needs_groups("shared memory")
        self.block(kernel.body)
        self.current = None
        indexed = ", ".join(sorted(self.sums & self.indexed))
        _require(not indexed, f"{indexed} holds sums, but has an offset that is not constant")

    def declare(self, item: ir.Var | ir.Scratch) -> None:
        known = self.names.get(item.name)
        if known is None:
            _require(bool(_NAME.fullmatch(item.name)), f"{item.name!r} is not a valid name")
            self.names[item.name] = item
        elif known is not item and known != item:
            raise InvalidKernelError(f"{item.name} names both {known} and {item}")

    def needs_groups(self, what: str) -> None:
        _require(self.kernel.info.group_size is not None, f"{what} needs a group kernel")

    def high_level(self, what: str) -> None:
        _require(not self.lowered, f"{what} is high level, but the kernel is lowered")

    def expect(self, expr: ir.Expr, kind: Type) -> None:
        found = self.expr(expr)
        if found is not kind:
            raise InvalidKernelError(f"expected {kind.value}, found {found.value}")

    def operation(self, table: dict[str, frozenset[Type]], op: str, kind: Type) -> None:
        if kind not in table.get(op, ()):
            raise InvalidKernelError(f"{op!r} does not take {kind.value}")

    def expr(self, expr: ir.Expr) -> Type:
        match expr:
            case ir.Var():
                self.read(expr)
            case ir.Const(value, kind):
                if not _holds(kind, value):
                    raise InvalidKernelError(f"{value!r} is not a Python value of {kind.value}")
            case ir.Binary():
                self.binary(expr)
            case ir.Id():
                self.place(expr)
            case ir.Unary(op, operand):
                self.operation(_UNARY, op, self.expr(operand))
            case ir.Compare(comparison, left, right):
                self.expect(right, self.expr(left))
                self.operation(_COMPARE, comparison, left.type)
            case ir.Select(condition, then, otherwise):
                self.expect(condition, Type.BOOL)
                self.expect(otherwise, self.expr(then))
            case ir.Cast(operand):
                self.expr(operand)
            case ir.Bitcast(operand, kind):
                source = self.expr(operand)
                _require(
                    source.size == kind.size and Type.BOOL not in (source, kind),
                    f"cannot bitcast {source.value} to {kind.value}",
                )
            case ir.Math(name, args):
                known = ir.MATH_ARITY.get(name) == len(args)
                _require(known, f"no {name!r} of {len(args)} arguments")
                for arg in args:
                    self.expect(arg, expr.type)
                kinds = (Type.F32,) if name in ir.APPROXIMATE_MATH else (Type.F32, Type.F64)
                _require(expr.type in kinds, f"{name} of {expr.type.value}")
            case ir.Wrap(index, extent) | ir.InBounds(index, extent):
                self.high_level(type(expr).__name__)
                self.expect(index, Type.I64)
                self.expect(extent, Type.I64)
            case _:
                raise InvalidKernelError(f"{expr!r} is not an expression")
        return expr.type

    def binary(self, expr: ir.Binary) -> None:
        kind = self.expr(expr.left)
        self.expect(expr.right, kind)
        self.operation(_BINARY, expr.op, kind)
        if expr.op in ("floordiv", "mod"):
            self.high_level(expr.op)
        if isinstance(expr.right, ir.Const) and kind.is_integer:
            right = expr.right.value
            if expr.op in ("div", "rem"):
                _require(right not in (0, -1), f"{expr.op} by {right}")
            elif expr.op in ("shl", "shr"):
                _require(0 <= right < kind.bits, f"a shift of {kind.value} by {right}")

    def place(self, place: ir.Id) -> None:
        info = self.kernel.info
        _require(place.kind in typing.get_args(ir.IdKind), f"there is no id {place.kind!r}")
        if place.kind == "global":
            _require(info.group_size is None, "a group kernel has no global id")
        else:
            self.needs_groups(f"the {place.kind} id")
        if place.kind not in ("lane", "subgroup_size"):
            _require(0 <= place.axis < info.rank, f"axis {place.axis} of rank {info.rank}")

    def read(self, variable: ir.Var) -> None:
        self.declare(variable)
        name = variable.name
        if name in self.counters:
            _require(name in self.open_counters, f"the counter {name} is read outside its loop")
        elif name not in self.assigned:
            _require(self.loops > 0, f"{name} is read before it is assigned")
            self.carried.add(name)

    def assign(self, target: ir.Var, kind: Type) -> None:
        _require(isinstance(target, ir.Var), "only a variable can be assigned")
        self.declare(target)
        if target.type is not kind:
            raise InvalidKernelError(f"{target.name} is {target.type.value}, not {kind.value}")
        if target.name in self.words or target.name in self.counters:
            raise InvalidKernelError(f"{target.name} is a word or a counter, but is assigned")
        self.assigned.add(target.name)

    def element(self, memory: ir.Memory, offset: ir.Expr) -> Type:
        if isinstance(memory, ir.Scratch):
            _require(self.names.get(memory.name) == memory, f"{memory.name!r} is not declared")
            if not isinstance(offset, ir.Const):
                self.indexed.add(memory.name)
        else:
            self.address(memory)
        self.expect(offset, Type.I64)
        return memory.type

    def address(self, memory: ir.Global) -> None:
        _require(isinstance(memory.address, ir.Var), "an address must be a variable")
        self.expect(memory.address, Type.U64)
        if memory.alignment:
            _require(_is_power_of_two(memory.alignment), f"an alignment of {memory.alignment}")

    def scratch_element(self, memory: ir.Scratch, space: str, offset: ir.Expr) -> Type:
        _require(
            isinstance(memory, ir.Scratch) and memory.space == space, f"it needs {space} memory"
        )
        return self.element(memory, offset)

    def block(self, block: ir.Block) -> None:
        _require(isinstance(block, tuple), f"a block is a {type(block).__name__}, not a tuple")
        for statement in block:
            self.current = statement
            self.statement(statement)

    def loop(self, body: ir.Block) -> None:
        self.loops += 1
        self.block(body)
        self.loops -= 1
        if not self.loops:
            self.current = None
            unassigned = ", ".join(sorted(self.carried - self.assigned))
            _require(not unassigned, f"{unassigned} is read before it is assigned")
            self.carried.clear()

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Assign(target, value):
                self.assign(target, self.expr(value))
            case ir.Load(target, memory, offset):
                self.assign(target, self.element(memory, offset))
            case ir.Store(memory, offset, value):
                self.expect(value, self.element(memory, offset))
            case ir.Atomic():
                self.atomic(statement)
            case ir.If(condition, then, otherwise):
                self.expect(condition, Type.BOOL)
                self.block(then)
                self.block(otherwise)
            case ir.For():
                self.counted_loop(statement)
            case ir.Loop(body):
                self.loop(body)
            case ir.Break() | ir.Continue():
                _require(self.loops > 0, "there is no loop to leave")
            case ir.Return():
                pass
            case ir.Barrier():
                self.needs_groups("a barrier")
            case ir.Subgroup(target, op, value, lane):
                self.needs_groups("a subgroup operation")
                self.operation(_SUBGROUP, op, self.expr(value))
                _require((lane is not None) == (op == "shuffle"), "a shuffle, alone, has a lane")
                if lane is not None:
                    self.expect(lane, Type.I64)
                self.assign(target, Type.U64 if op == "ballot" else value.type)
            case ir.MatrixMultiply():
                self.product(statement)
            case ir.AsyncCopy(shared, offset, source, present):
                kind = self.scratch_element(shared, "shared", offset)
                _require(kind is not Type.BOOL, "a copy cannot make bools")
                _require(
                    isinstance(source, ir.Global) and not source.system,
                    "a copy needs plain global memory",
                )
                self.address(source)
                self.expect(present, Type.BOOL)
            case ir.AwaitCopies(pending):
                self.needs_groups("a wait for copies")
                _require(pending >= 0, f"{pending} batches cannot be pending")
            case ir.Check(condition):
                self.expect(condition, Type.BOOL)
                self.site(statement, status.MAX_VALUES)
            case ir.Print():
                self.site(statement, status.OUTPUT_WORDS)
            case ir.HostCall(result):
                site = self.site(statement, status.MAILBOX_WORDS - status.MAILBOX_VALUES)
                _require(site.function is not None, "the site names no function")
                if result is not None:
                    _require(site.result is result.type, "the site has another result type")
                    self.assign(result, result.type)
            case _:
                raise InvalidKernelError("this is not a statement")

    def counted_loop(self, loop: ir.For) -> None:
        name = loop.counter.name
        self.expect(loop.count, Type.I64)
        self.declare(loop.counter)
        _require(loop.counter.type is Type.I64, f"the counter {name} is not int64")
        # Copies of one loop, such as its checked and unchecked versions, may share a counter.
        _require(
            name not in self.assigned and name not in self.open_counters,
            f"the counter {name} is assigned elsewhere",
        )
        self.counters.add(name)
        self.open_counters.add(name)
        self.loop(loop.body)
        self.open_counters.remove(name)

    def atomic(self, atomic: ir.Atomic) -> None:
        kind = self.element(atomic.memory, atomic.offset)
        self.operation(_ATOMIC, atomic.op, kind)
        if isinstance(atomic.memory, ir.Scratch):
            _require(atomic.memory.space == "shared", "atomics do not take local memory")
        if kind.is_float and atomic.op in ("min", "max"):
            self.high_level(f"a float atomic {atomic.op}")
        self.expect(atomic.value, kind)
        _require((atomic.expected is not None) == (atomic.op == "cas"), "cas, alone, has expected")
        if atomic.expected is not None:
            self.expect(atomic.expected, kind)
        self.assign(atomic.target, kind)

    def product(self, product: ir.MatrixMultiply) -> None:
        unit, sums, (m, n, k) = product.unit, product.memory, product.shape
        self.needs_groups("a matrix product")
        _verify_unit(unit)
        team, items = 1 << len(unit.items), math.prod(self.kernel.info.group_size or ())
        _require(items % team == 0, f"a group of {items} is not made of teams of {team}")
        _require(
            all(a > 0 and a % b == 0 for a, b in zip(product.shape, unit.shape, strict=True)),
            f"the shape {product.shape} is not a multiple of {unit.shape}",
        )
        kind = self.scratch_element(sums, "local", ir.Const(0, Type.I64))
        _require(
            kind is Type.F32 and sums.size == m * n // team,
            f"the sums must be {m * n // team} of float32",
        )
        self.sums.add(sums.name)
        self.operand(product.left, m if product.left.transposed else k, unit.swizzled)
        self.operand(product.right, k if product.right.transposed else n, unit.swizzled)

    def operand(self, matrix: ir.Matrix, line: int, swizzled: bool) -> None:
        kind = self.scratch_element(matrix.memory, "shared", matrix.offset)
        _require(kind in (Type.U16, Type.U32), f"an operand cannot lie in {kind.value}")
        step = 512 if swizzled else 8
        _require(
            matrix.stride >= 0 and matrix.stride % step == 0,
            f"the stride {matrix.stride} is not a multiple of {step}",
        )
        _require(not swizzled or line % 64 == 0, f"a swizzled line has {line} elements")

    def site(self, statement: ir.Check | ir.Print | ir.HostCall, most_values: int) -> Site:
        self.high_level(type(statement).__name__)
        sites = self.kernel.info.sites
        _require(0 <= statement.site < len(sites), f"there is no site {statement.site}")
        site = sites[statement.site]
        found = [self.expr(value).value for value in statement.values]
        wanted = [scalar.type.value for scalar in site.types]
        as_bits = ["uint64" if name == "float64" else name for name in wanted]
        _require(found in (wanted, as_bits), f"the site takes {wanted}, not {found}")
        _require(len(found) <= most_values, f"{len(found)} values; the limit is {most_values}")
        return site
