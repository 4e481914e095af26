"""Writes LLVM IR as text, which is several times quicker than building llvmlite's objects."""

from collections.abc import Iterator
from contextlib import contextmanager

from halden.backend import Type

#: For every function. Without the widths, LLVM splits 512-bit vectors in two.
ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'


class Builder:
    """One function under construction. Operands are text, with their type where LLVM wants it."""

    def __init__(self, declarations: dict[str, str] | None = None) -> None:
        #: By name. Functions of one module share it.
        self.declarations = {} if declarations is None else declarations
        #: The name, type and lanes of each function of the math library that it calls, by symbol.
        self.routines: dict[str, tuple[str, Type, int]] = {}
        #: The label of the current block, or None where control cannot reach.
        self.block: str | None = "start"
        self.frame_bytes = 0
        self._count = 0
        self._allocas: list[str] = []
        self._lines: list[str] = []

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}")
        return f"%v{self._count}"

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Calls a function or intrinsic with (type, value) pairs, and declares it."""
        types = ", ".join(kind for kind, _ in arguments)
        self.declarations.setdefault(name, f"declare {result} @{name}({types})")
        text = f"call {result} @{name}({', '.join(f'{kind} {v}' for kind, v in arguments)})"
        if result == "void":
            self.emit(text)
            return ""
        return self.value(text)

    def alloca(self, kind: str, nbytes: int, *, zeroed: bool = False) -> str:
        self._count += 1
        self.frame_bytes += nbytes
        # An access that names no alignment assumes its vector's whole size, which is at most 128.
        alignment = min(1 << max(nbytes - 1, 7).bit_length(), 128)
        self._allocas.append(f"  %a{self._count} = alloca {kind}, align {alignment}")
        if zeroed:
            self._allocas.append(f"  store {kind} zeroinitializer, ptr %a{self._count}")
        return f"%a{self._count}"

    def label(self, hint: str) -> str:
        self._count += 1
        return f"{hint}{self._count}"

    def start(self, label: str) -> None:
        """Opens a block. The current one, if it is still open, falls into it."""
        self.jump(label)
        self._lines.append(f"{label}:")
        self.block = label

    def end(self, terminator: str) -> None:
        if self.block is not None:
            self.emit(terminator)
            self.block = None

    def jump(self, label: str) -> None:
        self.end(f"br label %{label}")

    def branch(
        self, condition: str, then: str, otherwise: str, *, likely: bool | None = None
    ) -> None:
        weights = ""
        if likely is not None:
            odds = "i32 2000, i32 1" if likely else "i32 1, i32 2000"
            weights = f', !prof !{{!"branch_weights", {odds}}}'
        self.end(f"br i1 {condition}, label %{then}, label %{otherwise}{weights}")

    def require(self, condition: str, otherwise: str, *, likely: bool | None = None) -> None:
        """Carries on if the condition holds, and else jumps."""
        onward = self.label("on")
        self.branch(condition, onward, otherwise, likely=likely)
        self.start(onward)

    @contextmanager
    def count(self, begin: str, end: str, step: int = 1) -> Iterator[str]:
        """A loop whose int64 counter rises from `begin` while it is below `end`."""
        cell = self.alloca("i64", 8)
        head, done = self.label("count"), self.label("counted")
        self.emit(f"store i64 {begin}, ptr {cell}")
        self.start(head)
        counter = self.value(f"load i64, ptr {cell}")
        self.require(self.value(f"icmp slt i64 {counter}, {end}"), done)
        self.emit(f"store i64 {self.value(f'add i64 {counter}, {step}')}, ptr {cell}")
        yield counter
        self.jump(head)
        self.start(done)

    def define(self, header: str) -> str:
        return "\n".join([f"define {header} {{", "start:", *self._allocas, *self._lines, "}\n"])
