"""Refusals, and how they are shown at the user's line."""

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


def compile_error(message: str, hint: str, frames: tuple[Frame, ...]) -> CompileError:
    lines = [message]
    for number, frame in enumerate(frames):
        if number == 0 or number >= len(frames) - _MAX_FRAMES:
            lines += _show(frame)
        elif number == 1:
            lines.append("  ...")
    if hint:
        lines.append(f"hint: {hint}")
    return CompileError("\n".join(lines), frames)


def _show(frame: Frame) -> list[str]:
    lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}']
    start = max(len(frame.text) - len(frame.text.lstrip()), frame.column - _MAX_LINE // 2)
    if text := frame.text[start : start + _MAX_LINE].rstrip():
        indent = max(frame.column - start, 0)
        width = max(min(frame.end_column - start, len(text)) - indent, 1)
        lines += [f"    {text}", "    " + " " * indent + "^" * width]
    return lines
