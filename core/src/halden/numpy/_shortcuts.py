"""Remembers what a call came to, so that the next one like it skips the checks and the planning.

For small arrays those would cost several times as much as the launch. A call is remembered if it
was one step of an engine, on the call's own operands. The compiled build compiles this module too.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

import halden as hal
from halden.numpy._axes import Shape, Window, viewed
from halden.numpy._dtypes import DType
from halden.numpy._operands import placed, this_thread

_P = ParamSpec("_P")
_Array = hal.Array
_MAX_KNOWN = 4096
_PLAIN = int, float, str, type, np.generic, np.dtype, np.ufunc


class Launch:
    """The only launch of a step: `kernel((out,), operands, *rest)`, for a new array in C order.

    `windows` are those of the output and the operands. `count` is the number of the items, or of
    the groups if there is a size for those.
    """

    __slots__ = ("_count", "_dtype", "_group_size", "_kernel", "_rest", "_shape", "_windows")

    def __init__(
        self,
        kernel: hal.Kernel,
        shape: Shape,
        dtype: DType,
        windows: list[Window],
        count: Any,
        group_size: int = 0,
        rest: tuple[Any, ...] = (),
    ) -> None:
        self._kernel, self._shape, self._dtype, self._rest = kernel, shape, dtype, rest
        self._windows = windows if any(windows) else None
        self._count, self._group_size = count, group_size

    def run(self, operands: tuple[Any, ...]) -> hal.Array:
        out = hal.empty(self._shape, self._dtype)
        outs: tuple[Any, ...] = (out,)
        if self._windows is not None:
            arguments = viewed(outs + operands, self._windows)
            outs, operands = arguments[:1], arguments[1:]
        given = (outs, operands) + self._rest  # noqa: RUF005
        if self._group_size:
            self._kernel(*given, groups=self._count, group_size=self._group_size)
        else:
            self._kernel(*given, over=self._count)
        return out


class Routine:
    """The only call of a step: a library's routine, on a new array and then the operands.

    `otherwise` does the step if the libraries decline, as they may for other addresses.
    """

    __slots__ = ("_dtype", "_name", "_options", "_otherwise", "_shape", "_windows")

    def __init__(
        self,
        name: str,
        shape: Shape,
        dtype: DType,
        windows: list[Window] | None,
        otherwise: Any,
        options: dict[str, Any],
    ) -> None:
        self._name, self._shape, self._dtype, self._windows = name, shape, dtype, windows
        self._otherwise, self._options = otherwise, options

    def attempt(self, operands: tuple[Any, ...]) -> hal.Array | None:
        out = hal.empty(self._shape, self._dtype)
        arrays = (out,) + operands  # noqa: RUF005
        if self._windows is not None:
            arrays = viewed(arrays, self._windows)
        return out if hal.queue().routine(self._name, *arrays, **self._options) else None

    def run(self, operands: tuple[Any, ...]) -> hal.Array:
        out = self.attempt(operands)
        result: hal.Array = self._otherwise(operands) if out is None else out
        return result


class Step:
    """What an engine appends to `this_thread.steps`, if that is a list.

    `again` does the same for other operands of these types and layouts.
    """

    __slots__ = ("again", "launch", "operands", "result")

    def __init__(
        self,
        result: hal.Array,
        operands: tuple[Any, ...],
        again: Callable[[tuple[Any, ...]], hal.Array],
        launch: Launch | Routine | None,
    ) -> None:
        self.result, self.operands, self.again, self.launch = result, operands, again, launch


class _Shortcut:
    """A step without its arrays. `classes` has the place and the class of each number."""

    __slots__ = ("again", "classes", "launch", "more")

    def __init__(self, step: Step, classes: list[tuple[int, type]], more: tuple[Any, ...]) -> None:
        self.again, self.classes, self.more = step.again, classes, more
        self.launch = step.launch

    def converted(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        values = list(operands)
        for place, cls in self.classes:
            values[place] = cls(values[place])
        return tuple(values)


_known: dict[Any, _Shortcut] = {}


def call(function: Any, settings: Any, operands: tuple[Any, ...]) -> hal.Array:
    """`function(settings, *operands)`. The values of numbers among those must not matter to it."""
    parts: list[Any] = [function, settings, hal.device()]
    for x in operands:
        if type(x) is _Array:
            parts += x.device, x.dtype, x.shape, x.strides
        else:
            parts.append(type(x))
    key = tuple(parts)
    known: _Shortcut | None
    try:
        known = _known.get(key)
        if known is not None and known.classes:
            operands = known.converted(operands)
    except (TypeError, OverflowError):  # A setting has no hash, or a number does not fit.
        known, key = None, ()
    if known is None:
        return _learn(key, function, settings, operands)
    if known.launch is None or this_thread.recorder is not None:
        return known.again(operands + known.more)
    return known.launch.run(operands + known.more)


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
    classes = [(place, type(x)) for place, x in enumerate(used) if isinstance(x, np.generic)]
    own = all(
        isinstance(given, (int, float, complex, np.generic))
        if isinstance(x, np.generic)
        else x is given and type(x) is _Array
        for x, given in zip(used, operands, strict=True)
    )
    here = all(x.device is key[2] for x in operands if type(x) is _Array)
    if own and here and _is_plain(settings) and all(isinstance(x, np.generic) for x in more):
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[key] = _Shortcut(step, classes, more)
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
