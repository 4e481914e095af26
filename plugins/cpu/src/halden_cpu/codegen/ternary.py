"""Avoids a miscompile of LLVM 20 and 22 for AVX-512.

LLVM merges `(x & m) | (y & ~m)`, for a constant `m`, and a select between that and `x` or `y`, into
one masked `vpternlog`, and may give it the truth table for another order of its operands. The
result does not show whether that happened, so any kernel with such an instruction is compiled
again, with a fence between each select and the operations that feed it.
"""

import itertools
import re


def _bytes_with(mask: int, *values: int) -> bytes:
    return b"[%s]" % re.escape(bytes(byte for byte in range(256) if byte & mask in values))


#: The EVEX prefix for the opcode map 0F3A and the prefix 66, with a mask that merges; the opcode.
_MASKED = re.compile(
    b"\x62" + _bytes_with(7, 3) + _bytes_with(7, 5) + _bytes_with(0x87, *range(1, 8)) + b"\x25"
)
_SELECT = re.compile(
    r"^  (?P<head>%\S+ = select [a-z ]*<(?P<lanes>\d+) x i1> [^,<]+, )"
    r"(?P<type><\d+ x (?P<element>i32|i64|float|double)>) (?P<arms>.*)$",
    re.MULTILINE,
)
_FLOATS = {"i32": "float", "i64": "double", "float": "float", "double": "double"}


def is_suspect(object_code: bytes) -> bool:
    """Other bytes may look like the instruction, which costs only a second compile."""
    return _MASKED.search(object_code) is not None


def fence_selects(optimised: str) -> str:
    """The module's text, with code generation kept from looking through a select's operands."""
    numbers, declarations = itertools.count(), set()

    def rewrite(select: re.Match[str]) -> str:
        kind, element = select["type"], _FLOATS[select["element"]]
        real = f"<{select['lanes']} x {element}>"
        fence = f"@llvm.arithmetic.fence.v{select['lanes']}f{32 if element == 'float' else 64}"
        lines = []

        def fenced(name: re.Match[str]) -> str:
            new = f"%fenced.{next(numbers)}"
            declarations.add(f"declare {real} {fence}({real})")
            lines.append(f"  {new}.in = bitcast {kind} {name[0]} to {real}")
            lines.append(f"  {new}.out = call {real} {fence}({real} {new}.in)")
            lines.append(f"  {new} = bitcast {real} {new}.out to {kind}")
            return new

        arms = re.sub(r"%[\w.]+", fenced, select["arms"])
        return "\n".join([*lines, f"  {select['head']}{kind} {arms}"])

    return "\n".join([_SELECT.sub(rewrite, optimised), *sorted(declarations), ""])
