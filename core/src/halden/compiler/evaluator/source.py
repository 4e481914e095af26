"""Writes a verified kernel as Python source.

Only numbers and the IR's own lower-case names reach the text. Every other name in it has a
capital or a leading underscore, so none can clash with a variable.
"""

import ctypes
import math
import time
from collections.abc import Iterable
from enum import Enum
from typing import Any, assert_never

from halden.compiler import ir, walk
from halden.compiler.evaluator import memory, scalars, tiles
from halden.compiler.signature import Type

# CPython refuses over 20 nested loops, 100 indents or 200 brackets. Deeper code moves into
# functions of its own.
_MAX_BLOCK_DEPTH = 16
_MAX_EXPR_DEPTH = 24

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_FUNCTIONS = {
    "div": "S.divide", "rem": "S.remainder", "floordiv": "S.floor_divide", "mod": "S.modulo",
    "min": "min", "max": "max",
}  # fmt: skip


class Exit(Enum):
    """How a work item, or a block that became a function, ended early."""

    BREAK = 1
    CONTINUE = 2
    RETURN = 3
    #: A check or a host call failed, so the item's group stops at its next meeting.
    FAILED = 4


def poison(kind: Type) -> Any:
    """What memory and lanes without a defined value hold: something that a test will notice."""
    return math.nan if kind.is_float else scalars.from_bits(0xA5A5_A5A5_A5A5_A5A5, kind)


class Source:
    """The text of `Bind(Report, Hook, *words)`, and the globals to run it with.

    `Bind` returns `Group(*group_id)` for a group kernel, which returns `Item(Lane, *local_id)` and
    the shared arrays that hold operands of products, by name. For an `over=` kernel it returns
    `Item(*global_id)`. If `meetings` is not empty, `Item` is a generator: at each collective
    statement it yields that statement's number in `meetings` and its operands, and is sent the
    result.
    """

    def __init__(self, kernel: ir.Kernel, subgroup_size: int, hooked: bool) -> None:
        self.meetings: list[ir.Barrier | ir.Subgroup | ir.MatrixMultiply] = []
        self.namespace: dict[str, Any] = {
            "S": scalars,
            "Single": ctypes.c_float,
            "Atomics": memory.ATOMICS,
            "Checked": memory.checked_index,
            "Tiles": tiles,
            "Sleep": time.sleep,
            "Exit": Exit,
            "Inf": math.inf,
            "Nan": math.nan,
            **{kind.name: kind for kind in Type},
            **{f"View{kind.name}": view for kind, view in memory.VIEWS.items()},
            **{f"Poison{kind.name}": poison(kind) for kind in Type},
        }
        self._info = kernel.info
        self._subgroup_size = subgroup_size
        self._hooked = hooked
        self._variables: dict[str, None] = {}
        self._functions: list[list[str]] = []
        self._operands: dict[str, None] = {}
        self.text = "\n".join(self._kernel(kernel))

    def _kernel(self, kernel: ir.Kernel) -> list[str]:
        body = self._block(kernel.body, 0, in_loop=False)
        item = self._allocations(kernel, "local")
        if walk.contains(kernel.body, ir.AsyncCopy, ir.AwaitCopies):
            item.append("Copies = Tiles.Copies(Hook)")
        if self._functions:
            # Annotations make the names local to `Item` without giving them a value.
            item += [f"{name}: object" for name in self._variables]
            shared = [f"nonlocal {', '.join(self._variables)}"] if self._variables else []
            for head, *lines in self._functions:
                item += [head, *_indent(shared + lines)]
        item += body

        axes = range(self._info.rank)
        if self._info.group_size is None:
            inner = _function("Item", [f"Global{axis}" for axis in axes], item)
        else:
            group = self._allocations(kernel, "shared")
            group += _function("Item", ["Lane", *(f"Local{axis}" for axis in axes)], item)
            group[-1] += f", dict({', '.join(f'{name}={name}' for name in self._operands)})"
            inner = _function("Group", [f"Group{axis}" for axis in axes], group)
        words = [word.name for word in kernel.words]
        return _function("Bind", ["Report", "Hook", *words], inner)[:-1]

    def _allocations(self, kernel: ir.Kernel, space: str) -> list[str]:
        lines = []
        for array in kernel.scratch:
            if array.space == space:
                kind = array.type.name
                value = f"Tiles.blank({kind})" if array.name in self._operands else f"Poison{kind}"
                lines.append(f"{array.name} = [{value}] * {array.size}")
        return lines

    # Statements. `in_loop` says whether a loop of the same Python function encloses them.

    def _block(self, block: ir.Block, depth: int, in_loop: bool) -> list[str]:
        if depth > _MAX_BLOCK_DEPTH:
            return self._outline(block, in_loop)
        lines = []
        for statement in block:
            lines += self._statement(statement, depth, in_loop)
        return lines or ["pass"]

    def _outline(self, block: ir.Block, in_loop: bool) -> list[str]:
        meetings = len(self.meetings)
        body = self._block(block, 0, in_loop=False)
        name = f"Part{len(self._functions)}"
        self._functions.append([f"def {name}():", *body])
        lines = [f"_exit = {'yield from ' * (len(self.meetings) > meetings)}{name}()"]
        if in_loop:
            lines += ["if _exit is Exit.BREAK: break", "if _exit is Exit.CONTINUE: continue"]
        return [*lines, "if _exit: return _exit"]

    def _statement(self, statement: ir.Statement, depth: int, in_loop: bool) -> list[str]:
        match statement:
            case ir.Assign(target, value):
                return [f"{self._target(target)} = {self._expr(value)}"]
            case ir.Load(target, place, offset):
                return [self._locate(place, offset, False), *_load(self._target(target), place)]
            case ir.Store(place, offset, value):
                return [self._locate(place, offset, True), *_store(place, self._expr(value))]
            case ir.Atomic():
                return self._atomic(statement)
            case ir.If(condition, then, otherwise):
                lines = [f"if {self._expr(condition)}:"]
                lines += _indent(self._block(then, depth + 1, in_loop))
                if otherwise:
                    lines += ["else:", *_indent(self._block(otherwise, depth + 1, in_loop))]
                return lines
            case ir.For(counter, count, body):
                head = f"for {self._target(counter)} in range({self._expr(count)}):"
                return [head, *_indent(self._block(body, depth + 1, in_loop=True))]
            case ir.Loop(body):
                return ["while True:", *_indent(self._block(body, depth + 1, in_loop=True))]
            case ir.Break():
                return ["break" if in_loop else "return Exit.BREAK"]
            case ir.Continue():
                return ["continue" if in_loop else "return Exit.CONTINUE"]
            case ir.Return():
                return ["return Exit.RETURN"]
            case ir.Barrier():
                self.meetings.append(statement)
                return [f"yield {len(self.meetings) - 1}, None, None"]
            case ir.Subgroup(target, _, value, lane):
                self.meetings.append(statement)
                operands = f"{self._expr(value)}, {self._expr(lane) if lane else None}"
                return [f"{self._target(target)} = yield {len(self.meetings) - 1}, {operands}"]
            case ir.MatrixMultiply(_, _, sums, left, right):
                self.meetings.append(statement)
                self._operands |= {left.memory.name: None, right.memory.name: None}
                offsets = f"({self._expr(left.offset)}, {self._expr(right.offset)})"
                return [f"yield {len(self.meetings) - 1}, {offsets}, {sums.name}"]
            case ir.AsyncCopy(shared, offset, source, present):
                to = f"{shared.name}, {shared.type.name}, {self._expr(offset)}"
                origin = f"{source.address.name}, {source.alignment}"
                return [f"Copies.start({to}, {origin}, {self._expr(present)})"]
            case ir.AwaitCopies(pending):
                return [f"Copies.wait({pending})"]
            case ir.Check(condition, site, values):
                report = f"Report.fail({site}, {self._work_item()}, {self._bits(values)})"
                return [f"if not {self._expr(condition)}:", f" {report}", " return Exit.FAILED"]
            case ir.Print(site, values):
                return [f"Report.print({site}, {self._bits(values)})"]
            case ir.HostCall(result, site, values):
                lines = [f"_bits = Report.call({site}, {self._bits(values)})"]
                lines.append("if _bits is None: return Exit.FAILED")
                if result is not None:
                    lines.append(f"{self._target(result)} = S.from_bits(_bits, {result.type.name})")
                return lines
        assert_never(statement)

    def _target(self, variable: ir.Var) -> str:
        self._variables[variable.name] = None
        return variable.name

    def _locate(self, place: ir.Memory, offset: ir.Expr, writes: bool) -> str:
        """Sets `_at` to the element's index in its list or view."""
        index = self._expr(offset)
        if isinstance(place, ir.Scratch):
            # A list would count a negative index from its end.
            return f"_at = _at if (_at := {index}) >= 0 else {place.size}"
        address, size = place.address.name, place.type.size
        if claim := place.alignment:
            address = (
                f"(Tiles.misaligned({address}, {claim}) if {address} % {claim} else {address})"
            )
        if self._hooked:
            return f"_at = Checked(Hook, {address} + {index} * {size}, {size}, {writes})"
        return f"_at = {address} // {size} + {index}"

    def _atomic(self, atomic: ir.Atomic) -> list[str]:
        place, kind = atomic.memory, atomic.memory.type.name
        lines = [self._locate(place, atomic.offset, atomic.op != "load")]
        update = _load("_old", place)
        if atomic.expected is not None:
            expected = f"S.to_bits({self._expr(atomic.expected)}, {kind})"
            update.append(f"if S.to_bits(_old, {kind}) == {expected}:")
            update += _indent(_store(place, self._expr(atomic.value)))
        elif atomic.op != "load":
            value = self._expr(atomic.value)
            update += _store(place, f"S.combine({atomic.op!r}, {kind}, _old, {value})")
        if isinstance(place, ir.Scratch):
            lines += update
        else:
            lines += ["with Atomics:", *_indent(update)]
            if place.system and atomic.op == "load":
                # The item may be spinning on a thread that needs the GIL to answer.
                lines.append("Sleep(0)")
        return [*lines, f"{self._target(atomic.target)} = _old"]

    def _work_item(self) -> str:
        sizes = self._info.group_size
        if sizes is None:
            return f"[{', '.join(f'Global{axis}' for axis in range(self._info.rank))}]"
        return f"[{', '.join(f'Group{a} * {n} + Local{a}' for a, n in enumerate(sizes))}]"

    def _bits(self, values: Iterable[ir.Expr]) -> str:
        return f"[{', '.join(f'S.to_bits({self._expr(v)}, {v.type.name})' for v in values)}]"

    # Expressions. Each is a name, a call or in brackets, so precedence never matters.

    def _expr(self, expr: ir.Expr, depth: int = 0) -> str:
        if depth > _MAX_EXPR_DEPTH:
            body = f"return {self._expr(expr)}"
            name = f"Part{len(self._functions)}"
            self._functions.append([f"def {name}():", body])
            return f"{name}()"
        depth += 1
        match expr:
            case ir.Var(name):
                return name
            case ir.Const(value):
                return f"({value!r})".replace("inf", "Inf").replace("nan", "Nan")
            case ir.Id("subgroup_size"):
                return str(self._subgroup_size)
            case ir.Id("lane"):
                return "Lane"
            case ir.Id():
                return f"{expr.kind.title()}{expr.axis}"
            case ir.Unary(op, operand):
                return _unary(op, self._expr(operand, depth), expr.type)
            case ir.Binary():
                return _binary(expr, self._expr(expr.left, depth), self._expr(expr.right, depth))
            case ir.Compare():
                left, right = self._expr(expr.left, depth), self._expr(expr.right, depth)
                return f"({left} {_OPERATORS[expr.op]} {right})"
            case ir.Select():
                then, otherwise = self._expr(expr.then, depth), self._expr(expr.otherwise, depth)
                return f"({then} if {self._expr(expr.condition, depth)} else {otherwise})"
            case ir.Cast(operand, kind):
                return _cast(self._expr(operand, depth), operand.type, kind)
            case ir.Bitcast(operand, kind):
                bits = f"S.to_bits({self._expr(operand, depth)}, {operand.type.name})"
                return f"S.from_bits({bits}, {kind.name})"
            case ir.Math(name, args):
                function = f"{expr.type.name}_{name}"
                self.namespace[function] = scalars.c_function(name, len(args), expr.type)
                operands = ", ".join([self._expr(arg, depth) for arg in args])
                return _fit(f"{function}({operands})", expr.type)
            case ir.Wrap():
                index, extent = self._expr(expr.index, depth), self._expr(expr.extent, depth)
                wrapped = _fit(f"(_i{depth} + {extent})", Type.I64)
                return f"(_i{depth} if (_i{depth} := {index}) >= 0 else {wrapped})"
            case ir.InBounds():
                index, extent = self._expr(expr.index, depth), self._expr(expr.extent, depth)
                return f"(-(_n{depth} := {extent}) <= {index} < _n{depth})"
        assert_never(expr)


def _indent(lines: Iterable[str]) -> list[str]:
    return [" " + line for line in lines]


def _function(name: str, parameters: list[str], body: list[str]) -> list[str]:
    return [f"def {name}({', '.join(parameters)}):", *_indent(body), f"return {name}"]


def _load(target: str, place: ir.Memory) -> list[str]:
    if isinstance(place, ir.Scratch):
        return [f"{target} = {place.name}[_at]"]
    element = f"View{place.type.name}[_at]"
    match place.type:
        case Type.BOOL:
            return [f"{target} = {element} != 0"]
        case Type.F16:
            return [f"{target} = S.from_bits({element}, F16)"]
        case Type.F32:
            exact_nan = f"if {target} != {target}: {target} = S.from_bits(ViewU32[_at], F32)"
            return [f"{target} = {element}", exact_nan]
    return [f"{target} = {element}"]


def _store(place: ir.Memory, value: str) -> list[str]:
    if isinstance(place, ir.Scratch):
        return [f"{place.name}[_at] = {value}"]
    match place.type:
        case Type.F16:
            return [f"ViewF16[_at] = S.to_bits({value}, F16)"]
        case Type.F32:
            return [
                f"if (_new := {value}) == _new: ViewF32[_at] = _new",
                "else: ViewU32[_at] = S.to_bits(_new, F32)",
            ]
    return [f"View{place.type.name}[_at] = {value}"]


def _fit(value: str, kind: Type) -> str:
    """Wraps a Python int, or rounds a Python float, to `kind`."""
    if kind.is_signed:
        half = 1 << kind.bits - 1
        return f"(_w if {-half} <= (_w := {value}) < {half} else S.wrap(_w, {kind.name}))"
    if kind.is_integer:
        return f"({value} & {(1 << kind.bits) - 1})"
    if kind is Type.F32:
        return f"Single({value}).value"
    return f"S.round_float({value}, F16)" if kind is Type.F16 else value


def _unary(op: ir.UnaryOp, value: str, kind: Type) -> str:
    match op:
        case "neg" | "abs":
            exact = f"(-{value})" if op == "neg" else f"abs({value})"
            return exact if kind.is_float else _fit(exact, kind)
        case "not":
            return f"(not {value})" if kind is Type.BOOL else _fit(f"(~{value})", kind)
        case "popcount":
            return f"S.to_bits({value}, {kind.name}).bit_count()"
        case "clz":
            return f"({kind.bits} - S.to_bits({value}, {kind.name}).bit_length())"
    assert_never(op)


def _binary(expr: ir.Binary, left: str, right: str) -> str:
    op, kind = expr.op, expr.type
    if op in ("shl", "shr"):
        if not isinstance(expr.right, ir.Const):
            right = f"S.shift_count({right}, {kind.bits})"
        return _fit(f"({left} << {right})", kind) if op == "shl" else f"({left} >> {right})"
    if op in _OPERATORS:
        exact = f"({left} {_OPERATORS[op]} {right})"
    else:
        exact = f"{'S.divide_floats' if kind.is_float else _FUNCTIONS[op]}({left}, {right})"
    return _fit(exact, kind) if op in ("add", "sub", "mul", "div", "floordiv") else exact


def _cast(value: str, source: Type, target: Type) -> str:
    if source is target:
        return value
    if target is Type.BOOL:
        return f"({value} != 0)"
    if source is Type.BOOL:
        return f"{'float' if target.is_float else 'int'}({value})"
    if source.is_float == target.is_float:
        widens = target.size > source.size and (target.is_signed or not source.is_signed)
        return value if widens else _fit(value, target)
    return f"S.{'float_to_int' if source.is_float else 'int_to_float'}({value}, {target.name})"
