"""Translates a kernel: its launch words, its body, and the checks on the whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import attrs

from halden.compiler import ir
from halden.compiler.arguments import Signature
from halden.compiler.frontend import (
    calls,
    finishing,
    float64,
    halfwords,
    parameters,
    source,
    uniformity,
)
from halden.compiler.frontend.allocation import Allocator
from halden.compiler.frontend.builder import Builder, PathEnded, Position
from halden.compiler.frontend.captured import Captures
from halden.compiler.frontend.diagnostics import Refusal, compile_error
from halden.compiler.frontend.extents import ExtentsNeeded
from halden.compiler.frontend.statements import KernelTranslator
from halden.compiler.frontend.values import Scope
from halden.compiler.signature import (
    MAX_LOCAL_BYTES,
    KernelInfo,
)
from halden.compiler.tiles import lowering as tiles
from halden.compiler.tiles.nests import TileError
from halden.compiler.tiles.storage import nbytes
from halden.compiler.translation import Float64Use, Options, Translation
from halden.errors import CompileError
from halden.records import Frame

_DEFAULTS = Options()
_TOO_DEEP = "the kernel is nested too deeply", "split long expressions and chains of calls"


def translate(
    function: Callable[..., Any],
    signature: Signature,
    options: Options = _DEFAULTS,
    shapes: Sequence[tuple[int, ...]] = (),
) -> Translation:
    """The IR of `function` for one signature, or a `CompileError` at the user's line.

    The arguments are for the parameters in order, keyword-only ones too. Any left out take their
    defaults as constants. `shapes` has the shape of each leaf, for arithmetic on whole arrays.
    """
    if not isinstance(function, FunctionType):
        raise CompileError(f"a kernel must be a plain Python function, not {function!r}")
    captures = Captures()
    code = captures.read(function, "__code__")
    frames: tuple[Frame, ...] = (Frame(code.co_filename, code.co_firstlineno, code.co_name, ""),)
    b: Builder | None = None
    fixed: set[tuple[int, int]] = set()
    try:
        found = source.find(function, function)
        while True:
            scope = Scope.of(found, function)
            b = Builder(signature, options, captures, Position(scope, scope.node, None))
            b.shapes, b.fixed_extents = shapes, fixed
            try:
                kernel, float64_use = _kernel(KernelTranslator(b, function))
            except ExtentsNeeded as needed:
                fixed |= needed.places
            else:
                extents = tuple((number, axis, shapes[number][axis]) for number, axis in fixed)
                return Translation(kernel, captures.assumptions, float64_use, extents)
    except TileError as error:
        assert b is not None
        b.position, message, hint = error.position, error.message, error.hint
    except Refusal as refusal:
        message, hint = refusal.message, refusal.hint
    except RecursionError:
        message, hint = _TOO_DEEP
    raise compile_error(
        f"{function.__name__}: {message}", hint, b.position.frames() if b else frames
    )


def _kernel(t: KernelTranslator) -> tuple[ir.Kernel, Float64Use | None]:
    b, signature = t.builder, t.builder.signature
    top = b.position
    spec = top.scope.node.args
    formals = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
    names = [formal.arg for formal in formals if formal]
    if len(names) < len(signature.arguments):
        raise Refusal(f"it takes {len(names)} arguments, but got {len(signature.arguments)}")

    allocator = Allocator(b)
    b.allocate = allocator.allocate
    parameters.declare_launch(b)
    pairs = zip(names, signature.arguments, strict=False)
    given = {name: parameters.declare(b, name, kind) for name, kind in pairs}
    calls.enter(b, top.scope, given, lambda name: b.captures.default(t.kernel, name))
    with contextlib.suppress(PathEnded):
        t.body(top.scope.node)
    b.position = top
    allocator.close()

    name, (location,) = t.kernel.__name__, top.frames()
    info = KernelInfo(name, tuple(b.parameters), signature.rank, signature.group_size, location)
    info = attrs.evolve(info, fast_math=b.options.fast_math)
    kernel = finishing.finish(b, info)
    declared = [each for each in kernel.scratch if each not in b.notes.values]
    local = sum(nbytes(each) for each in declared if each.space == "local")
    if local > MAX_LOCAL_BYTES:
        raise Refusal(
            f"its local arrays have {local:,} bytes in all; the limit is {MAX_LOCAL_BYTES:,}",
            "make one array and pass it to the helpers, or pass a device array as working space",
        )
    _require_uniform(b, kernel)
    float64_use = float64.first_use(b, kernel)
    kernel = tiles.lower(allocator.wrap(kernel), b.notes, b.options)
    return halfwords.expand(b, kernel), float64_use


def _require_uniform(b: Builder, kernel: ir.Kernel) -> None:
    if (found := uniformity.first_divergent(kernel)) is None:
        return
    statement, racing = found
    _, name, b.position = b.meetings[id(statement)]
    if racing:
        hint = (
            "a condition on the way here reads memory that the kernel may be writing at that "
            "moment; keep the value in a shared array of its own, with a barrier between each "
            "write and the reads before and after it"
        )
    else:
        hint = (
            "no branch, loop count, break, continue or return on the way here may depend on "
            "local_id, global_id or another value that differs within a group; guard the other "
            "statements with `if`, and leave this one outside"
        )
    raise Refusal(f"only some items of a group may reach this hal.{name}(), and all must", hint)
