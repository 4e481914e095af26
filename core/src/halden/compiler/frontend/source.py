"""Finds the syntax tree of a live function.

Any text may be tried, however it was found, because none is believed until it compiles to the
very bytecode that the function holds.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import inspect
import io
import itertools
import linecache
import os
import stat
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any, TypeAlias

import attrs

from halden.compiler.frontend.diagnostics import Refusal
from halden.records import Frame

Definition: TypeAlias = ast.FunctionDef | ast.Lambda
#: A text in pieces. The list that `linecache` holds is kept as it is, which makes capture cheap.
_Text: TypeAlias = Sequence[str]

_CALLERS_SEARCHED = 8
_PACKAGE = f"{PurePath(__file__).parents[2]}{os.sep}"
_HISTORY_SEARCHED = 2000
_MAX_STDIN = 1 << 22
_NAME_FIELDS = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.FunctionDef: "name"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_snapshots: weakref.WeakKeyDictionary[FunctionType, list[_Text]] = weakref.WeakKeyDictionary()


@attrs.frozen(eq=False)
class Source:
    """A function's definition. `shift` takes its line numbers to those of the live code."""

    node: Definition
    file: str
    lines: Sequence[str]
    shift: int

    def frame(self, node: ast.stmt | ast.expr, function: str) -> Frame:
        text = self.lines[node.lineno - 1] if node.lineno <= len(self.lines) else ""
        # The parser counts UTF-8 bytes.
        encoded = text.encode(errors="replace")
        end = node.end_col_offset if node.end_lineno == node.lineno else len(encoded)
        start, stop = (len(encoded[:n].decode(errors="ignore")) for n in (node.col_offset, end))
        return Frame(self.file, node.lineno + self.shift, function, text, start, stop)


def capture(function: Callable[..., Any]) -> None:
    """Remembers the text that defines `function` now, since it may be edited or gone later."""
    if not isinstance(function, FunctionType):
        return
    texts = list(_stored_texts(function))
    if not _is_file(function.__code__.co_filename):
        texts += _texts_of_callers(function.__code__.co_name)
    _snapshots[function] = texts


def find(function: FunctionType, kernel: FunctionType) -> Source:
    """The definition of `function`, which is `kernel` or is called from it."""
    code = function.__code__
    if code.co_flags & _SUSPENDS:
        raise Refusal(
            f"{code.co_name}() is a generator or a coroutine, and a kernel has neither",
            "write a plain `def` without `yield`",
        )
    for pieces in _candidates(function, kernel):
        if source := _match(function, "".join(pieces)):
            return source
    name, file = code.co_name, code.co_filename
    if _is_file(file):
        raise Refusal(
            f"the text of {name}() in {file} is not that of the running function",
            "if the file was edited, reload its module or restart Python; a function whose "
            "bytecode was rewritten by another tool cannot be compiled",
        )
    if file == "<stdin>":
        hint = "save the script to a file, or give its text to python -c"
    else:
        hint = (
            "define it in a file or a notebook cell; for generated code, put the text in "
            "linecache.cache under the file name given to compile()"
        )
    raise Refusal(f"the source of {name}() cannot be found: Python kept no text for {file}", hint)


def _is_file(name: str) -> bool:
    # Unlike `Path.is_file`, this takes any text that `compile` was given as a name.
    return os.path.isfile(name)  # noqa: PTH113


def _candidates(function: FunctionType, kernel: FunctionType) -> Iterator[_Text]:
    file = function.__code__.co_filename
    yield from _snapshots.get(function, ())
    if function is not kernel and kernel.__code__.co_filename == file:
        yield from _snapshots.get(kernel, ())
    yield from _stored_texts(function)
    if file == "<string>":
        options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        yield from ([option.removeprefix("-c")] for option in options[-1:])
    if file.startswith("<stdin"):
        yield from _standard_input()
        yield from _history(function.__code__.co_name)
    if not _is_file(file):
        # A function that is passed as an argument may come from the text of the caller.
        yield from _texts_of_callers(function.__code__.co_name)


def _stored_texts(function: FunctionType) -> Iterator[_Text]:
    code = function.__code__
    # A module's loader is other people's code, and may raise anything.
    with contextlib.suppress(Exception):
        cached = linecache.getlines(code.co_filename, function.__globals__)
        linecache.checkcache(code.co_filename)
        current = linecache.getlines(code.co_filename, function.__globals__)
        # Python 3.13 keeps the text of `-c` and of the prompt by code object.
        by_code: _Text = getattr(linecache, "_getlines_from_code", lambda code: [])(code)
        yield from filter(None, (current, None if cached is current else cached, by_code))


def _texts_of_callers(name: str) -> Iterator[_Text]:
    """Some caller usually still holds the text given to `exec`, or the name of its file."""
    mark = "lambda" if name == "<lambda>" else f"def {name}"
    seen: set[str] = set()
    for value in _values_of_callers():
        path = value
        if type(value) is io.TextIOWrapper:
            with contextlib.suppress(AttributeError, ValueError):
                path = value.name
        if type(path) is not str and not issubclass(type(path), PurePath):
            continue
        text = str(path)
        if mark not in text and text.endswith(".py") and _is_file(text):
            linecache.checkcache(text)
            text = "".join(linecache.getlines(text))
        if mark in text and text not in seen:
            seen.add(text)
            yield [text]


def _values_of_callers() -> Iterator[Any]:
    yield from sys.argv
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    theirs = (f for f in frames if not f.f_code.co_filename.startswith(_PACKAGE))
    for frame in itertools.islice(theirs, _CALLERS_SEARCHED):
        with contextlib.suppress(Exception):
            yield from (*frame.f_locals.values(), *frame.f_globals.values())
        yield from frame.f_code.co_consts


def _standard_input() -> Iterator[_Text]:
    """A script redirected from a file can be read again. One from a pipe cannot."""
    with contextlib.suppress(OSError, AttributeError):
        if stat.S_ISREG(os.fstat(0).st_mode):
            yield [os.pread(0, _MAX_STDIN, 0).decode(errors="replace")]


def _history(name: str) -> Iterator[_Text]:
    """The statements typed at the prompt that mention `name`, newest first."""
    readline = sys.modules.get("readline")
    if readline is None:
        return
    mark = "lambda" if name == "<lambda>" else f"def {name}"
    last = readline.get_current_history_length()
    statement: list[str] = []
    for number in range(last, max(last - _HISTORY_SEARCHED, 0), -1):
        line = readline.get_history_item(number) or ""
        statement.insert(0, line + "\n")
        if line[:1] not in " \t)#":
            if any(mark in part for part in statement):
                yield statement
            statement = []


def _match(function: FunctionType, text: str) -> Source | None:
    live = function.__code__
    flags = live.co_flags & __future__.annotations.compiler_flag
    rewritten = any(name == "@pytest_ar" for code in _codes(live) for name in code.co_names)
    config = getattr(function.__globals__.get("__loader__"), "config", None) if rewritten else None
    wanted = _fingerprint(live)
    # A notebook compiles each statement alone, and calls then differ from those of a module.
    for whole in (True, False):
        codes = _compiled(text, flags, whole, rewritten, config).get(live.co_name, [])
        for code in sorted(codes, key=lambda c: abs(c.co_firstlineno - live.co_firstlineno)):
            if _fingerprint(code) == wanted and (node := _definition(text, code)):
                shift = live.co_firstlineno - code.co_firstlineno
                lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
                return Source(node, live.co_filename, lines, shift)
    return None


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


@functools.lru_cache(maxsize=32)
def _compiled(
    text: str, flags: int, whole: bool, rewritten: bool, config: Any
) -> dict[str, list[CodeType]]:
    """Every code object that `text` compiles to, by name."""
    found: dict[str, list[CodeType]] = {}
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = _parse(text)
        if rewritten and (pytest := sys.modules.get("_pytest.assertion.rewrite")):
            # pytest changed the live function's asserts, so the text gets the same change.
            pytest.rewrite_asserts(tree, text.encode(), None, config)
        for part in [tree] if whole else [ast.Module([node], []) for node in tree.body]:
            for code in _codes(compile(part, "<kernel>", "exec", flags, dont_inherit=True)):
                found.setdefault(code.co_name, []).append(code)
    return found


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _fingerprint(value: object) -> object:
    """All that decides what code does. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(value, CodeType):
        return (
            value.co_code,
            value.co_exceptiontable,
            (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars),
            (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount),
            _fingerprint(value.co_consts),
        )
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    if isinstance(value, frozenset):
        return frozenset(map(_fingerprint, value))
    return type(value), repr(value) if isinstance(value, float | complex) else value


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    """The functions of `text`, by the name and first line that their code objects have."""
    found: dict[tuple[str, int], list[Definition]] = {}
    tree = _parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((node.name, line), []).append(node)
    _mangle(tree)
    return found


def _mangle(tree: ast.AST) -> None:
    """Renames `__x` to `_C__x` inside each class `C`, as Python's compiler does."""
    pending: list[tuple[ast.AST, str]] = [(tree, "")]
    while pending:
        node, owner = pending.pop()
        field = _NAME_FIELDS.get(type(node))
        name = getattr(node, field) if field and owner else ""
        if field and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner}{name}")
        owner = node.name.lstrip("_") if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]


def _definition(text: str, code: CodeType) -> Definition | None:
    nodes = _definitions(text).get((code.co_name, code.co_firstlineno), [])
    if len(nodes) <= 1:
        return next(iter(nodes), None)
    # Of several lambdas on a line, take the one whose body is exactly some instruction's span.
    spans = set(code.co_positions())
    for node in nodes:
        if isinstance(node, ast.Lambda):
            body = node.body
            if (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in spans:
                return node
    return None
