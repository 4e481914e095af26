"""Refusals, and how they are shown at the user's line."""

import ast

from halden.errors import CompileError
from halden.records import Frame

_MAX_FRAMES = 12
_MAX_LINE = 200


class Refusal(Exception):  # noqa: N818
    """Raised where no source position is at hand. `translate` adds that of the current node."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


_TO_AN_ARRAY = "write results to an array argument"
_A_TUPLE = "use a tuple, or an array from np.array() or np.zeros()"
_UNSUPPORTED: dict[type[ast.AST], tuple[str, str]] = {
    ast.List: ("lists", _A_TUPLE),
    ast.ListComp: (
        "lists",
        "write sum(... for ...), tuple(... for ...) or np.array([... for ...])",
    ),
    ast.Set: ("sets", _A_TUPLE),
    ast.SetComp: ("sets", _A_TUPLE),
    ast.Dict: ("dictionaries", _A_TUPLE),
    ast.DictComp: ("dictionaries", _A_TUPLE),
    ast.GeneratorExp: ("generators", "give it straight to sum, min, max, any, all or tuple"),
    ast.Yield: ("generators", _TO_AN_ARRAY),
    ast.YieldFrom: ("generators", _TO_AN_ARRAY),
    ast.Try: ("`try`", "test the condition with `if`"),
    ast.With: ("`with`", ""),
    ast.Match: ("`match`", "use `if` and `elif`"),
    ast.Delete: ("`del`", ""),
    ast.Global: ("`global`", f"a global can be read without it; {_TO_AN_ARRAY}"),
    ast.Nonlocal: ("`nonlocal`", "return the new value instead"),
    ast.Import: ("`import`", "import at the top of the file"),
    ast.ImportFrom: ("`import`", "import at the top of the file"),
    ast.ClassDef: ("`class`", "define the class outside the kernel"),
    ast.Raise: ("such `raise`", "write raise SomeError(message)"),
}


def unsupported(node: ast.AST) -> Refusal:
    noun, hint = _UNSUPPORTED.get(type(node), (f"such syntax ({type(node).__name__})", ""))
    return Refusal(f"a kernel has no {noun}", hint)


def compile_error(message: str, hint: str, frames: tuple[Frame, ...]) -> CompileError:
    return CompileError(explain(message, hint, frames), frames)


def explain(message: str, hint: str, frames: tuple[Frame, ...]) -> str:
    lines = [message]
    for number, frame in enumerate(frames):
        if number == 0 or number >= len(frames) - _MAX_FRAMES:
            lines += _show(frame)
        elif number == 1:
            lines.append("  ...")
    if hint:
        lines.append(f"hint: {hint}")
    return "\n".join(lines)


def _show(frame: Frame) -> list[str]:
    lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}']
    start = max(len(frame.text) - len(frame.text.lstrip()), frame.column - _MAX_LINE // 2)
    if text := frame.text[start : start + _MAX_LINE].rstrip():
        indent = max(frame.column - start, 0)
        width = max(min(frame.end_column - start, len(text)) - indent, 1)
        lines += [f"    {text}", "    " + " " * indent + "^" * width]
    return lines
