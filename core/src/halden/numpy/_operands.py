"""Where an operation runs, and how its arguments become arrays there."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

import halden as hal
from halden.numpy import _dtypes

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NUMBERS: tuple[type, ...] = bool, int, float, complex


class _Thread(threading.local):
    #: The `Recorder` of the fused function that is running.
    recorder: Any = None
    #: The steps of the call for which a shortcut is being learnt.
    steps: Any = None


this_thread = _Thread()


def device_for(arguments: Iterable[Any]) -> hal.Device | None:
    """The device that the arrays among these need, if that is not the current one."""
    current, shared = hal.device(), None
    for each in arguments:
        if isinstance(each, hal.Array):
            if each.context is None:
                return None if each.device is current else each.device
            if current not in each.context.devices:
                shared = each.device
        elif isinstance(each, (list, tuple)) and (inner := _arrays_in(each)):
            return device_for([*inner, *(x for x in arguments if isinstance(x, hal.Array))])
    return shared


def is_here(x: hal.Array) -> bool:
    """Whether the current device can use an array."""
    return hal.device() in (x.context.devices if x.context else (x.device,))


def require_here(x: hal.Array) -> hal.Array:
    if not is_here(x):
        here = hal.device().uri
        raise ValueError(
            f"the operation runs on {here}, but one of its arrays is on {x.device.uri}; "
            f"copy that with .to({here!r})"
        )
    return x


def _arrays_in(items: Any) -> list[hal.Array]:
    if hal.Array not in map(type, items):
        return []
    return [each for each in items if isinstance(each, hal.Array)]


def placed(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Runs a function with its `device=`, or else the device of its arrays, as the current one.

    So the code below the public functions never names a device or a queue.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **named: _P.kwargs) -> _R:
        wanted: Any = named.get("device")
        if wanted is None:
            wanted = device_for((*args, *named.values()) if named else args)
        elif (wanted := hal.device(wanted)) is hal.device():
            wanted = None
        if wanted is None:
            return function(*args, **named)
        with hal.use(wanted):
            return function(*args, **named)

    return call


def is_operand(value: Any) -> bool:
    """Whether an operator takes it, rather than leaving it to the other operand's class."""
    if isinstance(value, (hal.Array, *_NUMBERS, np.generic, np.ndarray, list, tuple, range)):
        return True
    return getattr(value, "__array_ufunc__", True) is not None and is_foreign(value)


def is_foreign(value: Any) -> bool:
    """Whether it is an array of a library other than halden and NumPy."""
    speaks = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return speaks and not isinstance(value, (hal.Array, np.ndarray, np.generic))


def as_array(value: Any) -> hal.Array:
    """An array that the current device can use. Host values get its default dtypes."""
    if isinstance(value, hal.Array):
        return require_here(value)
    array = hal.array(value)
    dtype = _dtypes.supported(array.dtype)
    return array if dtype == array.dtype else hal.array(value, dtype)


def as_operand(value: Any) -> Any:
    """An array, a NumPy scalar, or a Python number, which adapts to the other operands."""
    if isinstance(value, hal.Array):
        return require_here(value)
    if isinstance(value, np.generic) or type(value) in _NUMBERS:
        return value
    for base in _NUMBERS:
        if isinstance(value, base):
            return base(value)
    if type(value) is np.ndarray and not value.shape:
        return value[()]
    return as_array(value)
