"""The one way from the runtime to the array library, which is written on top of it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


@functools.cache
def library() -> Any:
    """What `halden.numpy` does for arrays. It is loaded when that is first needed."""
    from halden.numpy import _methods

    return _methods


def fuse(function: Callable[_P, _R], /) -> Callable[_P, _R]:
    """Makes as few kernels as it can of a function's element-wise steps and reductions.

    The function runs as Python at every call. Only its speed changes, and its rounding.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {function!r}")

    @functools.wraps(function)
    def fused(*args: _P.args, **named: _P.kwargs) -> _R:
        result: _R = library().call_fused(function, args, named)
        return result

    return fused
