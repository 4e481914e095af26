"""The transform engine: a library if one takes the array, perhaps once it is copied, or kernels."""

import functools
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _axes, _dtypes, _elementwise, _fourier_passes, _map
from halden.numpy._axes import Shape, with_length
from halden.numpy._manipulation import along, moveaxis
from halden.numpy._operands import this_thread
from halden.numpy._shortcuts import Routine, Step


def _rescale(out: hal.Array, scale: float) -> hal.Array:
    """The parts of complex numbers are scaled apart, so that an infinity makes no nan."""
    if scale != 1:
        parts = out.reshape(-1).view(_dtypes.part(out.dtype))
        _map.launch(_fourier_passes.product, [parts], [parts, parts.dtype.type(scale)])
    return out


def _by_library(name: str, out: hal.Array, x: hal.Array, axis: int, **more: bool) -> bool:
    """Tries the array as it is, and then a copy with the axis last, which any library takes."""

    def attempt(out: hal.Array, x: hal.Array, axis: int) -> bool:
        where: dict[str, Any] = {"axes": (axis,)} if name == "fft" else {"axis": axis}
        return hal.queue().routine(name, out, x, **where, **more)

    if attempt(out, x, axis):
        return True
    target = moveaxis(out, axis, -1)
    lines = out if axis == x.ndim - 1 else hal.empty(target.shape, out.dtype)
    taken = attempt(lines, hal.array(moveaxis(x, axis, -1)), x.ndim - 1)
    if taken and lines is not out:
        _map.launch(_map.copy, [target], [lines])
    return taken


def _whole(x: hal.Array, axes: Shape, inverse: bool, otherwise: Any = None) -> Routine:
    return Routine("fft", x.shape, x.dtype, None, otherwise, {"axes": axes, "inverse": inverse})


def _by_axes(axes: Shape, inverse: bool, scale: float, operands: tuple[Any, ...]) -> hal.Array:
    """The last axis first. A library may still take the others together."""
    x, factor = operands[0], scale if len(axes) == 1 else 1
    out = hal.empty(x.shape, x.dtype)
    if _by_library("fft", out, x, axes[-1], inverse=inverse):
        _rescale(out, factor)
    else:
        out = _fourier_passes.transform(axes[-1:], inverse, factor, (x,))
    if len(axes) == 1:
        return out
    rest = _whole(out, axes[:-1], inverse).attempt((out,)) if len(axes) > 2 else None
    return _by_axes(axes[:-1], inverse, scale, (out,)) if rest is None else _rescale(rest, scale)


def _scaled_call(call: Routine, scale: float, operands: tuple[Any, ...]) -> hal.Array:
    return _rescale(call.run(operands), scale)


def transform(x: hal.Array, axes: Shape, inverse: bool, scale: float) -> hal.Array:
    """Of complex numbers, along distinct axes."""
    long = tuple(sorted(axis for axis in axes if x.shape[axis] > 1))
    if not (long and x.size):
        return _rescale(hal.array(x), scale)
    again: Any
    if hal.device().libraries("fft"):
        call = _whole(x, long, inverse, functools.partial(_by_axes, long, inverse, 1))
        again = functools.partial(_scaled_call, call, scale)
    else:
        call, again = None, functools.partial(_fourier_passes.transform, long, inverse, scale)
    out: hal.Array = again((x,))
    if this_thread.steps is not None:
        this_thread.steps.append(Step(out, (x,), again, call if scale == 1 else None))
    return out


def from_real(x: hal.Array, axis: int, scale: float) -> hal.Array:
    """The forward transform of real numbers, without the frequencies that mirror others."""
    half, dtype = x.shape[axis] // 2 + 1, np.result_type(x.dtype, np.complex64)
    out = hal.empty(with_length(x.shape, axis, half), dtype)
    wanted = x.size and x.shape[axis] > 1 and hal.device().libraries("rfft")
    if wanted and _by_library("rfft", out, x, axis):
        return _rescale(out, scale)
    whole = transform(_map.converted(x, dtype), (axis,), False, scale)
    hal.queue().copy(out, whole[along(axis, slice(half))])
    return out


def _symmetric(value: Any, k: int, n: int) -> Any:
    """The frequencies that are their own mirror images are real, whatever was given."""
    return value.dtype.type(value.real) if k == 0 or 2 * k == n else value


def to_real(x: hal.Array, axis: int, n: int, scale: float) -> hal.Array:
    """The inverse of `from_real`, for `n` numbers."""
    out, half = hal.empty(with_length(x.shape, axis, n), _dtypes.part(x.dtype)), x.shape[axis]
    places = _axes.positions(x.shape, [axis])
    if x.size and n > 1 and hal.device().libraries("irfft"):
        scratch = hal.empty(x.shape, x.dtype)
        _map.launch(_symmetric, [scratch], [x, places, n])
        if _by_library("irfft", out, scratch, axis):
            return _rescale(out, scale)
    whole = hal.empty(out.shape, x.dtype)
    _map.launch(_symmetric, [whole[along(axis, slice(half))]], [x, places, n])
    mirrored = x[along(axis, slice(n - half, 0, -1))]
    _elementwise.conj(mirrored, out=whole[along(axis, slice(half, n))])
    _map.launch(_map.copy, [out], [transform(whole, (axis,), True, scale)])
    return out
