"""Remembers what a call came to, so that the next one like it skips the checks and the planning.

For small arrays those would cost several times as much as the launch. A call is remembered if it
was one step of an engine, on the call's own operands.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

import halden as hal
from halden.numpy._axes import Shape, Window, viewed
from halden.numpy._dtypes import DType
from halden.numpy._operands import placed, this_thread

_P = ParamSpec("_P")
_Array = hal.Array
_MAX_KNOWN = 4096
_PLAIN = int, float, str, type, np.generic, np.dtype, np.ufunc


class Launch(NamedTuple):
    """The only launch of a step: `kernel((out,), operands, *rest)`, for a new array in C order."""

    kernel: hal.Kernel
    shape: Shape
    dtype: DType
    #: For the output and the operands, or None if all are passed as they are.
    windows: list[Window] | None
    rest: tuple[Any, ...]
    #: The items, or the groups if there is a size for those.
    count: Any
    group_size: int


class Step(NamedTuple):
    """What an engine appends to `this_thread.steps`, if that is a list."""

    result: hal.Array
    operands: tuple[Any, ...]
    #: Does the same for other operands of these types and layouts.
    again: Callable[[tuple[Any, ...]], hal.Array]
    launch: Launch | None


#: For each key: the class that each number becomes, further operands, and a step's last two fields.
_known: dict[Any, tuple[Any, ...]] = {}


def call(function: Any, settings: Any, operands: tuple[Any, ...]) -> hal.Array:
    """`function(settings, *operands)`. The values of numbers among those must not matter to it."""
    key: tuple[Any, ...] = function, settings, hal.device()
    for x in operands:
        key += (x.device, x.dtype, x.shape, x.strides) if type(x) is _Array else (type(x),)
    try:
        known = _known.get(key)
        if known and known[0]:
            numbers = zip(known[0], operands, strict=True)
            operands = tuple([cls(x) if cls else x for cls, x in numbers])
    except (TypeError, OverflowError):  # A setting has no hash, or a number does not fit.
        known, key = None, ()
    if known is None:
        return _learn(key, function, settings, operands)
    _, more, again, launch = known
    if launch is None or this_thread.recorder is not None:
        repeated: hal.Array = again(operands + more)
        return repeated
    kernel, shape, dtype, windows, rest, count, size = launch
    out = hal.empty(shape, dtype)
    outs, operands = (out,), operands + more
    if windows:
        arguments = viewed(outs + operands, windows)
        outs, operands = arguments[:1], arguments[1:]
    if size:
        kernel(outs, operands, *rest, groups=count, group_size=size)
    elif rest:
        kernel(outs, operands, *rest, over=count)
    else:
        kernel(outs, operands, over=count)
    return out


def _learn(key: Any, function: Any, settings: Any, operands: tuple[Any, ...]) -> hal.Array:
    steps: list[Step | None] = []
    outer, this_thread.steps = this_thread.steps, steps
    try:
        result: hal.Array = function(settings, *operands)
    finally:
        this_thread.steps = outer
        forget()
    step = steps[0] if key and len(steps) == 1 else None
    if step is None or step.result is not result or len(step.operands) < len(operands):
        return result
    used, more = step.operands[: len(operands)], step.operands[len(operands) :]
    classes = [type(x) if isinstance(x, np.generic) else None for x in used]
    own = all(
        isinstance(given, (int, float, complex, np.generic))
        if cls
        else x is given and type(x) is _Array
        for cls, x, given in zip(classes, used, operands, strict=True)
    )
    here = all(x.device is key[2] for x in operands if type(x) is _Array)
    if own and here and _is_plain(settings) and all(isinstance(x, np.generic) for x in more):
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[key] = any(classes) and classes, more, step.again, step.launch
    return result


def _is_plain(setting: Any) -> bool:
    """Whether it cannot change. An array that stands for an axis has a hash too, but can."""
    if isinstance(setting, tuple):
        return all(map(_is_plain, setting))
    return setting is None or isinstance(setting, _PLAIN)


def forget() -> None:
    """Says that what the call is doing depends on more than its key."""
    if this_thread.steps is not None:
        this_thread.steps.append(None)


def remembered(function: Callable[_P, hal.Array]) -> Callable[_P, hal.Array]:
    """`placed`, with shortcuts, for a function of one array whose other arguments are settings."""
    general: Any = placed(function)

    def unpacked(settings: Any, x: hal.Array) -> Any:
        return general(x, *settings[0], **dict(settings[1]))

    @functools.wraps(function)
    def shortcut(*args: _P.args, **named: _P.kwargs) -> hal.Array:
        if args and type(args[0]) is _Array:
            return call(unpacked, (args[1:], tuple(named.items()) if named else ()), args[:1])
        result: hal.Array = general(*args, **named)
        return result

    return shortcut
