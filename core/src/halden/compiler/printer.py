"""IR as text for people, and as a digest for caches."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import assert_never

from halden.compiler import ir, serialize
from halden.compiler.signature import ArrayType, Field, Parameter, Site, Type

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


def digest(kernel: ir.Kernel) -> str:
    """A SHA-256 of the whole kernel, `info` included, that is the same in every process."""
    return hashlib.sha256(serialize.kernel_to_bytes(kernel)).hexdigest()


def format_kernel(kernel: ir.Kernel) -> str:
    """The kernel as indented text. A user's names and messages are quoted, so stay on a line."""
    info = kernel.info
    launch = "over" if info.group_size is None else f"group_size={info.group_size}"
    lines = [f"kernel {info.name!r} rank={info.rank} {launch}"]
    lines.append(f"  status: {_declarations(kernel.words[:1])}")
    lines.append(f"  shape: {_declarations(kernel.words[1 : 1 + info.rank])}")
    edges = [*info.first_words, len(kernel.words)]
    for parameter, start, end in zip(info.parameters, edges, edges[1:], strict=False):
        lines.append(f"  {_parameter(parameter)}: {_declarations(kernel.words[start:end])}")
    lines += [f"  {s.space} {s.name}: {s.type.value}[{s.size}]" for s in kernel.scratch]
    lines += [f"  site {number}: {_site(site)}" for number, site in enumerate(info.sites)]
    lines += ["body:", *_block(kernel.body)]
    return "\n".join(lines) + "\n"


def format_expr(expr: ir.Expr) -> str:
    match expr:
        case ir.Const(value, kind):
            plain = kind in (Type.BOOL, Type.I64, Type.F64)
            return repr(value) if plain else f"{kind.value}({value!r})"
        case ir.Var(name):
            return name
        case ir.Id(place, axis):
            return f"{place}()" if place in ("lane", "subgroup_size") else f"{place}_id({axis})"
        case ir.Unary(op, operand):
            return _call(op, [operand])
        case ir.Binary() | ir.Compare():
            if expr.op not in _INFIX:
                return _call(expr.op, [expr.left, expr.right])
            return f"{_operand(expr.left)} {_INFIX[expr.op]} {_operand(expr.right)}"
        case ir.Select(condition, then, otherwise):
            return _call("select", [condition, then, otherwise])
        case ir.Cast(operand, kind):
            return _call(f"cast<{kind.value}>", [operand])
        case ir.Bitcast(operand, kind):
            return _call(f"bitcast<{kind.value}>", [operand])
        case ir.Math(name, args):
            return _call(name, args)
        case ir.Wrap(index, extent):
            return _call("wrap", [index, extent])
        case ir.InBounds(index, extent):
            return _call("in_bounds", [index, extent])
    assert_never(expr)


def format_statement(statement: ir.Statement) -> str:
    """One line: for a branch or a loop, its head."""
    match statement:
        case ir.Assign(target, value):
            return f"{_declarations([target])} = {format_expr(value)}"
        case ir.Load(target, memory, offset):
            return f"{_declarations([target])} = {_element(memory, offset)}"
        case ir.Store(memory, offset, value):
            return f"{_element(memory, offset)} = {format_expr(value)}"
        case ir.Atomic(target, op, memory, offset, value, expected):
            operands = [_element(memory, offset)]
            if op != "load":
                operands.append(format_expr(value))
            if expected is not None:
                operands.append(f"expected={format_expr(expected)}")
            return f"{_declarations([target])} = atomic_{op}({', '.join(operands)})"
        case ir.If(condition):
            return f"if {format_expr(condition)}:"
        case ir.For(counter, count):
            return f"for {counter.name} in range({format_expr(count)}):"
        case ir.Loop():
            return "loop:"
        case ir.Break() | ir.Continue() | ir.Return() | ir.Barrier():
            return type(statement).__name__.lower()
        case ir.Subgroup(target, exchange, value, lane):
            call = _call(f"subgroup_{exchange}", [value] if lane is None else [value, lane])
            return f"{_declarations([target])} = {call}"
        case ir.MatrixMultiply(unit, shape, memory, left, right):
            return f"{memory.name} += {unit.dtype}{list(shape)}({_matrix(left)}, {_matrix(right)})"
        case ir.AsyncCopy(memory, offset, source, present):
            start = _element(memory, offset)
            return f"async_copy({start}, {source.address.name}, {format_expr(present)})"
        case ir.AwaitCopies(pending):
            return f"await_copies({pending})"
        case ir.Check(condition, site, values):
            return f"check {format_expr(condition)} else {_call(f'site {site}', values)}"
        case ir.Print(site, values):
            return _call(f"print site {site}", values)
        case ir.HostCall(result, site, values):
            call = _call(f"hostcall site {site}", values)
            return call if result is None else f"{_declarations([result])} = {call}"
    assert_never(statement)


def _block(block: ir.Block, indent: str = "  ") -> Iterator[str]:
    if not block:
        yield indent + "pass"
    for statement in block:
        yield indent + format_statement(statement)
        if isinstance(statement, ir.For | ir.Loop):
            yield from _block(statement.body, indent + "  ")
        elif isinstance(statement, ir.If):
            yield from _block(statement.then, indent + "  ")
            if statement.otherwise:
                yield indent + "else:"
                yield from _block(statement.otherwise, indent + "  ")


def _call(name: str, args: Iterable[ir.Expr]) -> str:
    return f"{name}({', '.join(map(format_expr, args))})"


def _operand(expr: ir.Expr) -> str:
    infix = isinstance(expr, ir.Binary | ir.Compare) and expr.op in _INFIX
    return f"({format_expr(expr)})" if infix else format_expr(expr)


def _declarations(variables: Iterable[ir.Var]) -> str:
    return ", ".join(f"{variable.name}: {variable.type.value}" for variable in variables)


def _element(memory: ir.Memory, offset: ir.Expr) -> str:
    if isinstance(memory, ir.Scratch):
        return f"{memory.name}[{format_expr(offset)}]"
    space = "system" if memory.system else "global"
    return f"{space}<{memory.type.value}>({memory.address.name})[{format_expr(offset)}]"


def _matrix(matrix: ir.Matrix) -> str:
    lines = "columns" if matrix.transposed else "rows"
    return f"{_element(matrix.memory, matrix.offset)} in {lines} of stride {matrix.stride}"


def _parameter(parameter: Parameter) -> str:
    kind = parameter.type
    if not isinstance(kind, ArrayType):
        return f"{'weak ' if kind.weak else ''}{kind.type.value} {parameter.name!r}"
    access = "r" * parameter.reads + "w" * parameter.writes or "unused"
    return f"{kind.type.value}[{kind.ndim}d, {kind.layout}, {access}] {parameter.name!r}"


def _site(site: Site) -> str:
    text = "".join(f"{{{part.index}}}" if isinstance(part, Field) else part for part in site.parts)
    what = site.exception or ("print" if site.function is None else f"function {site.function}")
    where = f" at line {site.frames[-1].line}" if site.frames else ""
    return f"{what} {text!r}{where}"
