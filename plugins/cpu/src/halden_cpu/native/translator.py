"""Translates `workers`, a small subset of Python over 64-bit integers, into LLVM IR.

Writing the pool this way needs no C compiler, and lets the linter and type checker read it.
Division truncates, `and` and `or` give 0 or 1, and a name that starts with `_` is private.
"""

import ast

from halden_cpu.codegen.builder import Builder
from halden_cpu.native import layout

_ELEMENTS = {"word": "i64", "uint32": "i32", "uint16": "i16"}
_ARITHMETIC: dict[type[ast.operator], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul",
    ast.FloorDiv: "sdiv", ast.Mod: "srem", ast.BitAnd: "and",
}  # fmt: skip
_COMPARISONS: dict[type[ast.cmpop], str] = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge",
}  # fmt: skip


def translate(source: str, architecture: str) -> str:
    declarations: dict[str, str] = {}
    functions = [
        _Function(declarations, architecture).translate(node)
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
    ]
    return "\n".join([*functions, *declarations.values()])


class _Function:
    def __init__(self, declarations: dict[str, str], architecture: str) -> None:
        self._out = Builder(declarations)
        self._architecture = architecture
        self._cells: dict[str, str] = {}
        self._loop_ends: list[str] = []

    def translate(self, node: ast.FunctionDef) -> str:
        names = [argument.arg for argument in node.args.args]
        for name in names:
            self._assign(name, f"%{name}.in")
        self._block(node.body)
        self._out.end("ret i64 0")
        linkage = "internal " if node.name.startswith("_") else ""
        parameters = ", ".join(f"i64 %{name}.in" for name in names)
        return self._out.define(f'{linkage}i64 @{node.name}({parameters}) nounwind "no-builtins"')

    def _assign(self, name: str, value: str) -> None:
        if name not in self._cells:
            self._cells[name] = self._out.alloca("i64", 8)
        self._out.emit(f"store i64 {value}, ptr {self._cells[name]}")

    def _block(self, body: list[ast.stmt]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        out = self._out
        match node:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Name(name)], value):
                self._assign(name, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                self._assign(name, self._value(ast.BinOp(target, op, value)))
            case ast.Assign([ast.Subscript(ast.Name(memory), address)], value):
                kind, stored = _ELEMENTS[memory], self._value(value)
                if kind != "i64":
                    stored = out.value(f"trunc i64 {stored} to {kind}")
                out.emit(f"store {kind} {stored}, ptr {self._pointer(address)}, align 1")
            case ast.Return(result):
                out.end(f"ret i64 {self._value(result) if result else 0}")
            case ast.Break():
                out.jump(self._loop_ends[-1])
            case ast.If(test, body, orelse):
                otherwise, done = out.label("else"), out.label("done")
                out.require(self._truth(test), otherwise)
                self._block(body)
                out.jump(done)
                out.start(otherwise)
                self._block(orelse)
                out.start(done)
            case ast.While(test, body, []):
                head = out.label("while")
                self._loop_ends.append(out.label("done"))
                out.start(head)
                out.require(self._truth(test), self._loop_ends[-1])
                self._block(body)
                out.jump(head)
                out.start(self._loop_ends.pop())
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                begin, end = ["0", *map(self._value, bounds)][-2:]
                self._loop_ends.append(out.label("done"))
                with out.count(begin, end) as counter:
                    self._assign(name, counter)
                    self._block(body)
                out.start(self._loop_ends.pop())
            case _:
                raise SyntaxError(f"line {node.lineno} of the workers' code is outside the subset")

    def _pointer(self, node: ast.expr) -> str:
        return self._out.value(f"inttoptr i64 {self._value(node)} to ptr")

    def _truth(self, node: ast.expr) -> str:
        return self._out.value(f"icmp ne i64 {self._value(node)}, 0")

    def _widen(self, instruction: str, kind: str = "i1") -> str:
        value = self._out.value(instruction)
        return value if kind == "i64" else self._out.value(f"zext {kind} {value} to i64")

    def _value(self, node: ast.expr) -> str:
        out = self._out
        match node:
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Attribute(ast.Name("at"), name):
                return str(getattr(layout, name))
            case ast.Name(name):
                return out.value(f"load i64, ptr {self._cells[name]}")
            case ast.Subscript(ast.Name(memory), address):
                kind = _ELEMENTS[memory]
                return self._widen(f"load {kind}, ptr {self._pointer(address)}, align 1", kind)
            case ast.BinOp(left, op, right):
                operands = f"{self._value(left)}, {self._value(right)}"
                return out.value(f"{_ARITHMETIC[type(op)]} i64 {operands}")
            case ast.Compare(left, [comparison], [right]):
                operands = f"{self._value(left)}, {self._value(right)}"
                return self._widen(f"icmp {_COMPARISONS[type(comparison)]} i64 {operands}")
            case ast.UnaryOp(ast.Not(), operand):
                return self._widen(f"icmp eq i64 {self._value(operand)}, 0")
            case ast.BoolOp(connective, terms):
                return self._short_circuit(isinstance(connective, ast.And), terms)
            case ast.Call(ast.Attribute(ast.Name("libc"), name), arguments):
                return out.call("i64", name, *[("i64", self._value(each)) for each in arguments])
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, arguments)
        raise SyntaxError(f"line {node.lineno} of the workers' code is outside the subset")

    def _short_circuit(self, conjunction: bool, terms: list[ast.expr]) -> str:
        out = self._out
        cell, done = out.alloca("i1", 1), out.label("decided")
        for term in terms:
            truth = self._truth(term)
            out.emit(f"store i1 {truth}, ptr {cell}")
            out.require(truth if conjunction else out.value(f"xor i1 {truth}, true"), done)
        out.start(done)
        return self._widen(f"load i1, ptr {cell}")

    def _call(self, name: str, arguments: list[ast.expr]) -> str:
        out = self._out
        if name == "pause":
            if self._architecture == "aarch64":
                return out.call("void", "llvm.aarch64.hint", ("i32", "1"))
            return out.call("void", "llvm.x86.sse2.pause")
        if name == "stack":
            frame = out.value(f"alloca i8, i64 {self._value(arguments[0])}, align 64")
            return out.value(f"ptrtoint ptr {frame} to i64")
        if name in ("min", "max"):
            pairs = [("i64", self._value(each)) for each in arguments]
            return out.call("i64", f"llvm.s{name}.i64", *pairs)
        indirect = name == "call" or name.startswith("atomic_")
        pointer = self._pointer(arguments[0]) if indirect else f"@{name}"
        values = ", ".join(f"i64 {self._value(each)}" for each in arguments[indirect:])
        if name == "atomic_load":
            return out.value(f"load atomic i64, ptr {pointer} seq_cst, align 8")
        if name == "atomic_add":
            return out.value(f"atomicrmw add ptr {pointer}, {values} seq_cst")
        if name == "atomic_store":
            out.emit(f"store atomic {values}, ptr {pointer} seq_cst, align 8")
            return "0"
        return out.value(f"call i64 {pointer}({values})")
