"""Discrete Fourier transforms, of any length."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

import halden as hal
from halden.numpy import _dtypes, _elementwise, _fourier, _map, _statistics
from halden.numpy._axes import Ramp, Shape, with_length
from halden.numpy._creation import DeviceLike
from halden.numpy._dtypes import FLOAT32, FLOAT64, DType, kind_of
from halden.numpy._manipulation import as_shape, roll
from halden.numpy._operands import as_array, placed
from halden.numpy._shortcuts import remembered

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_Norm = Literal["backward", "ortho", "forward"] | None
_Ints = Sequence[int] | None


def _scale(norm: _Norm, n: int, inverse: bool) -> float:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if norm == "ortho":
        return 1 / math.sqrt(n)
    return 1 / n if inverse != (norm == "forward") else 1


def _numbers(name: str, x: Any, real: bool = False) -> tuple[hal.Array, DType]:
    """The array, and the real or complex dtype in which it is transformed."""
    x = as_array(x)
    _dtypes.require_numbers(name, x.dtype)
    if real and x.dtype.kind == "c":
        raise TypeError(f"{name} takes real numbers, not {x.dtype}; pass x.real, or call fft")
    part = _dtypes.part(_dtypes.accumulator(_statistics.inexact(x.dtype)))
    return x, part if real else np.result_type(part, np.complex64)


def _points(n: Any, default: int) -> int:
    n = default if n is None else operator.index(n)
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    return int(n)


def _fitted(x: hal.Array, dtype: DType, axes: Shape, lengths: Sequence[int]) -> hal.Array:
    """Cut, or padded with zeros, to the lengths along the axes."""
    shape = x.shape
    for axis, n in zip(axes, lengths, strict=True):
        shape = with_length(shape, axis, n)
    if shape == x.shape:
        return _map.converted(x, dtype)
    common = tuple(map(slice, map(min, shape, x.shape)))
    if (kept := x[common]).shape == shape:
        return _map.converted(kept, dtype)
    out = hal.zeros(shape, dtype)
    _map.launch(_map.copy, [out[common]], [kept])
    return out


def _axes_and_lengths(x: hal.Array, s: _Ints, axes: _Ints) -> tuple[Shape, list[int | None]]:
    """None stands for a length that was not given, and -1 for that of the array."""
    given = None if s is None else list(s) if np.iterable(s) else [s]
    if axes is None:
        axes = range(-(x.ndim if given is None else len(given)), 0)
    chosen = tuple(normalize_axis_index(axis, x.ndim) for axis in as_shape(axes))
    if given is None:
        return chosen, [None] * len(chosen)
    if len(given) != len(chosen):
        raise ValueError("Shape and axes have different lengths.")
    return chosen, [x.shape[axis] if n == -1 else n for axis, n in zip(chosen, given, strict=True)]


def _complex(
    x: hal.Array, dtype: DType, axes: Shape, given: Sequence[Any], norm: _Norm, inverse: bool
) -> hal.Array:
    lengths = [_points(n, x.shape[axis]) for axis, n in zip(axes, given, strict=True)]
    if len(set(axes)) < len(axes):  # As in NumPy, it is transformed once for each mention.
        x = _complex(x, dtype, axes[1:], lengths[1:], norm, inverse)
        axes, lengths = axes[:1], lengths[:1]
    scale = _scale(norm, math.prod(lengths), inverse)
    return _fourier.transform(_fitted(x, dtype, axes, lengths), axes, inverse, scale)


def _real(name: str, x: Any, n: Any, axis: int, norm: _Norm, inverse: bool = False) -> hal.Array:
    """`inverse` only chooses the scale."""
    x, dtype = _numbers(name, x, real=True)
    axis = normalize_axis_index(axis, x.ndim)
    n = _points(n, x.shape[axis])
    scale = _scale(norm, n, inverse)
    return _fourier.from_real(_fitted(x, dtype, (axis,), [n]), axis, scale)


def _hermitian(name: str, x: Any, n: Any, axis: int, norm: _Norm, inverse: bool) -> hal.Array:
    x, dtype = _numbers(name, x)
    axis = normalize_axis_index(axis, x.ndim)
    n = _points(n, 2 * (x.shape[axis] - 1))
    scale, half = _scale(norm, n, inverse), _fitted(x, dtype, (axis,), [n // 2 + 1])
    return _fourier.to_real(half if inverse else _elementwise.conj(half), axis, n, scale)


@remembered
def fft(x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = None) -> hal.Array:
    """The transform along an axis, which is first cut or padded to `n` elements."""
    x, dtype = _numbers("fft", x)
    return _complex(x, dtype, (normalize_axis_index(axis, x.ndim),), [n], norm, False)


@remembered
def ifft(x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = None) -> hal.Array:
    """The inverse of `fft`."""
    x, dtype = _numbers("ifft", x)
    return _complex(x, dtype, (normalize_axis_index(axis, x.ndim),), [n], norm, True)


@remembered
def fftn(x: Any, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = None) -> hal.Array:
    """`fft` along several axes, by default all, with a length in `s` for each."""
    x, dtype = _numbers("fftn", x)
    return _complex(x, dtype, *_axes_and_lengths(x, s, axes), norm, False)


@remembered
def ifftn(x: Any, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = None) -> hal.Array:
    """The inverse of `fftn`."""
    x, dtype = _numbers("ifftn", x)
    return _complex(x, dtype, *_axes_and_lengths(x, s, axes), norm, True)


@placed
def rfft(x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = None) -> hal.Array:
    """`fft` of real numbers, without the negative frequencies."""
    return _real("rfft", x, n, axis, norm)


@placed
def irfft(x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = None) -> hal.Array:
    """The inverse of `rfft`. `n` is the length of the result, which is even by default."""
    return _hermitian("irfft", x, n, axis, norm, True)


def _with_a_last(name: str, x: hal.Array, s: _Ints, axes: _Ints) -> tuple[Shape, list[int | None]]:
    chosen, lengths = _axes_and_lengths(x, s, axes)
    if not chosen:
        raise ValueError(f"{name} needs at least one axis to transform")
    return chosen, lengths


@placed
def rfftn(x: Any, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = None) -> hal.Array:
    """`rfft` along the last of the axes, and `fft` along the others."""
    x = as_array(x)
    chosen, lengths = _with_a_last("rfftn", x, s, axes)
    lengths = [_points(n, x.shape[axis]) for axis, n in zip(chosen, lengths, strict=True)]
    x = _real("rfftn", x, lengths[-1], chosen[-1], norm)
    return _complex(x, x.dtype, chosen[:-1], lengths[:-1], norm, False) if chosen[:-1] else x


@placed
def irfftn(x: Any, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = None) -> hal.Array:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    x, dtype = _numbers("irfftn", x)
    chosen, lengths = _with_a_last("irfftn", x, s, axes)
    last = _points(lengths[-1], 2 * (x.shape[chosen[-1]] - 1))
    if chosen[:-1]:  # NumPy takes these from the first on, which matters if one is repeated.
        x = _complex(x, dtype, chosen[-2::-1], lengths[-2::-1], norm, True)
    return _hermitian("irfftn", x, last, chosen[-1], norm, True)


def fft2(x: Any, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> hal.Array:
    """`fftn`, by default of the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(x: Any, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> hal.Array:
    """The inverse of `fft2`."""
    return ifftn(x, s, axes, norm)


def rfft2(x: Any, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> hal.Array:
    """`rfftn`, by default of the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(x: Any, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> hal.Array:
    """The inverse of `rfft2`."""
    return irfftn(x, s, axes, norm)


@placed
def hfft(x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = None) -> hal.Array:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return _hermitian("hfft", x, n, axis, norm, False)


@placed
def ihfft(x: Any, /, n: int | None = None, axis: int = -1, norm: _Norm = None) -> hal.Array:
    """The inverse of `hfft`."""
    result: hal.Array = _elementwise.conj(_real("ihfft", x, n, axis, norm, True))
    return result


def _frequency(k: int, positive: int, n: int, step: Any) -> Any:
    return step.dtype.type(k if k < positive else k - n) * step


def _frequencies(name: str, n: Any, d: Any, dtype: DTypeLike | None, half: bool) -> hal.Array:
    if not isinstance(n, int | np.integer):
        raise ValueError("n should be an integer")
    n, chosen = _points(n, 0), _dtypes.chosen(name, dtype, _dtypes.supported(FLOAT64))
    if kind_of(chosen) != "f":
        raise TypeError(f"{name} gives real floating-point numbers, not {chosen}")
    count = n // 2 + 1 if half else n
    step = (FLOAT64 if chosen == FLOAT64 else FLOAT32).type(1 / (n * float(d)))
    out = hal.empty(count, chosen)
    _map.launch(_frequency, [out], [Ramp((count,), (1,)), count if half else (n + 1) // 2, n, step])
    return out


@placed
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> hal.Array:
    """The frequency of each element of the `fft` of `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, False)


@placed
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike = None
) -> hal.Array:
    """`fftfreq`, for `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype, True)


def _shifted(x: Any, axes: Any, sign: int) -> hal.Array:
    x = as_array(x)
    given = range(x.ndim) if axes is None else as_shape(axes)
    chosen = tuple(normalize_axis_index(axis, x.ndim) for axis in given)
    shifts = tuple(sign * (x.shape[axis] // 2) for axis in chosen)
    return roll(x, shifts, chosen) if chosen else hal.array(x)


@placed
def fftshift(x: Any, /, axes: int | Sequence[int] | None = None) -> hal.Array:
    """Moves the zero frequency to the middle of the axes, by default of all."""
    return _shifted(x, axes, 1)


@placed
def ifftshift(x: Any, /, axes: int | Sequence[int] | None = None) -> hal.Array:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
