"""Making arrays, and converting them."""

import math
import operator
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

import halden as hal
from halden.numpy import _axes, _dtypes, _gather, _manipulation, _map
from halden.numpy._axes import Ramp
from halden.numpy._dtypes import FLOAT64, INT64, convert
from halden.numpy._operands import as_array, as_operand, is_foreign, placed

DeviceLike = str | hal.Device | None


def _or_float(dtype: DTypeLike | None) -> DTypeLike:
    return _dtypes.supported(FLOAT64) if dtype is None else dtype


@placed
def astype(
    x: Any, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None
) -> hal.Array:
    """The values as another dtype, converted as NumPy does."""
    given, dtype = x, _dtypes.checked(dtype)
    x = as_array(x) if device is None else asarray(x, device=device)
    result = _gather.cast(x, dtype)
    return hal.array(x) if copy and result is given else result


def _holds_arrays(obj: Any) -> bool:
    """Whether nested lists start with an array of ours."""
    for _ in range(32):
        if not (isinstance(obj, (list, tuple)) and obj):
            break
        obj = obj[0]
    return isinstance(obj, hal.Array)


@placed
def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
) -> hal.Array:
    """An array of the values, which is `obj` itself if that needs no change.

    Another library's array on a device is shared. Host values are copied, unless `copy` is False.
    """
    wanted = None if dtype is None else _dtypes.checked(dtype)
    shareable = hasattr(obj, "__dlpack__") and copy is False
    if is_foreign(obj) and not shareable:
        shareable = not hasattr(obj, "__dlpack_device__") or obj.__dlpack_device__()[0] != 1
    if shareable and not isinstance(obj, hal.Array):
        try:
            target = hal.device() if device is not None or copy is False else None
            obj = hal.from_dlpack(obj, device=target, copy=False if copy is False else None)
        except BufferError as error:
            raise ValueError(f"Unable to avoid copy while creating an array: {error}") from None
        return asarray(obj, wanted, copy=copy)
    if isinstance(obj, hal.Array):
        moves = device is not None and (obj.context is not None or obj.device is not hal.device())
        if not (copy or moves) and (wanted is None or wanted == obj.dtype):
            return obj
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if isinstance(obj, hal.Array):
        converts = wanted is not None and wanted != obj.dtype
        result = hal.array(obj) if moves or not converts else obj
    elif _holds_arrays(obj):
        result = _manipulation.stack([asarray(each, wanted, device=device) for each in obj])
    elif wanted is not None or hasattr(obj, "dtype"):
        return hal.array(obj, wanted)
    else:
        return as_array(obj)
    return result if wanted is None else astype(result, wanted, copy=False)


def array(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = True,
) -> hal.Array:
    """`asarray`, but by default a copy."""
    return asarray(obj, dtype, device=device, copy=copy)


@placed
def empty(shape: Any, dtype: DTypeLike | None = None, *, device: DeviceLike = None) -> hal.Array:
    """An array with undefined contents."""
    return hal.empty(shape, _or_float(dtype))


@placed
def zeros(shape: Any, dtype: DTypeLike | None = None, *, device: DeviceLike = None) -> hal.Array:
    """An array of zeros."""
    return hal.zeros(shape, _or_float(dtype))


@placed
def ones(shape: Any, dtype: DTypeLike | None = None, *, device: DeviceLike = None) -> hal.Array:
    """An array of ones."""
    return hal.full(shape, 1, _or_float(dtype))


@placed
def full(
    shape: Any, fill_value: Any, dtype: DTypeLike | None = None, *, device: DeviceLike = None
) -> hal.Array:
    """An array of one value, or of an array that is broadcast. It converts as `astype` does."""
    if isinstance(fill_value, (bool, int, float, complex, np.number, np.bool)):
        if dtype is None:
            dtype = np.asarray(fill_value).dtype
            dtype = dtype if isinstance(fill_value, np.generic) else _dtypes.supported(dtype)
        return hal.full(shape, np.full((), fill_value, _dtypes.checked(dtype)), dtype)
    values = asarray(fill_value, dtype, device=device)
    return hal.array(_manipulation.broadcast_to(values, shape))


def _like(x: Any, dtype: DTypeLike | None) -> tuple[Any, DTypeLike]:
    x = x if isinstance(x, (hal.Array, np.ndarray)) else as_array(x)
    return x.shape, x.dtype if dtype is None else dtype


@placed
def empty_like(
    x: Any, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None
) -> hal.Array:
    """`empty`, with the shape, and by default the dtype and device, of an array."""
    return empty(*_like(x, dtype))


@placed
def zeros_like(
    x: Any, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None
) -> hal.Array:
    """`zeros`, with the shape, and by default the dtype and device, of an array."""
    return zeros(*_like(x, dtype))


@placed
def ones_like(x: Any, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None) -> hal.Array:
    """`ones`, with the shape, and by default the dtype and device, of an array."""
    return ones(*_like(x, dtype))


@placed
def full_like(
    x: Any, /, fill_value: Any, dtype: DTypeLike | None = None, *, device: DeviceLike = None
) -> hal.Array:
    """`full`, with the shape, and by default the dtype and device, of an array."""
    shape, dtype = _like(x, dtype)
    return full(shape, fill_value, dtype, device=hal.device())


def _arange(k: int, first: Any, step: Any) -> Any:
    return first + convert(k, first.dtype) * step if k else first


@placed
def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
) -> hal.Array:
    """The numbers from `start`, a `step` apart, that come before `stop`."""
    given = (0, start, step) if stop is None else (start, stop, step)
    numbers = [x.item() if hasattr(x, "item") else x for x in given]
    start, stop, step = numbers
    whole = all(isinstance(x, int) for x in numbers)
    if dtype is None:
        dtype = _dtypes.supported(np.result_type(INT64, *map(np.asarray, numbers)))
    dtype = _dtypes.checked(dtype)
    _dtypes.require_numbers("arange", dtype)
    length = -((start - stop) // step) if whole else (stop - start) / step
    if not whole and not math.isfinite(length):
        raise ValueError(f"arange cannot compute a length from {start}, {stop} and {step}")
    length = max(
        math.ceil(length), int(length == 0 and start != stop and (start < stop) == (step > 0))
    )
    # As in NumPy, the step is what lies between the first two elements.
    ends = np.array([start, start + step][:length], dtype)
    if length <= 2:
        return hal.array(ends)
    if dtype.kind == "b":
        raise TypeError(
            "arange() is only supported for booleans when the result has at most length 2."
        )
    ends = ends.astype(_dtypes.accumulator(dtype))
    return _map.elementwise(_arange, dtype, Ramp((length,), (1,)), ends[0], np.diff(ends)[0])


def _between(k: int, start: float, stop: float, steps: int) -> float:
    """In Python floats, which have 64 bits on every device."""
    if k == steps:
        return stop
    step = (stop - start) / steps
    return start + (k * step if step != 0 else k / steps * (stop - start))


def _linspace(k: int, start: Any, stop: Any, steps: int) -> Any:
    return _between(k, float(start), float(stop), steps)


def _whole_linspace(k: int, start: Any, stop: Any, steps: int) -> Any:
    value = _linspace(k, start, stop, steps)
    return np.uint64(value) if value >= 2.0**63 else np.int64(math.floor(value)).view(np.uint64)


def _complex_linspace(k: int, start: Any, stop: Any, steps: int) -> Any:
    a, b = complex(start), complex(stop)
    return complex(_between(k, a.real, b.real, steps), _between(k, a.imag, b.imag, steps))


@placed
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
) -> hal.Array:
    """So many evenly spaced numbers. Between arrays, they run along a new first axis."""
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    ends = [as_operand(start), as_operand(stop)]
    natural = _dtypes.promoted(*ends, 1.0)
    _dtypes.require_numbers("linspace", natural)
    dtype = _dtypes.chosen("linspace", dtype, natural)
    ndim = max(map(np.ndim, ends))
    places = _axes.positions((num, *[1] * ndim), [0])
    function = _whole_linspace if dtype.kind in "iu" else _linspace
    function = _complex_linspace if natural.kind == "c" else function
    ends = [float(end) if type(end) is int else end for end in ends]
    steps = max(num - 1, 1) if endpoint else max(num, 1)
    return _map.elementwise(function, dtype, places, *ends, steps)


@placed
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
) -> hal.Array:
    """A matrix with ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    out = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype)
    rest = out[:, k:] if k >= 0 else out[-k:]
    rest.as_strided(min(rest.shape), sum(rest.strides))[...] = out.dtype.type(1)
    return out


def _keep_if(value: Any, offset: int) -> Any:
    return value if offset >= 0 else value.dtype.type(0)


def _triangle(x: Any, k: int, sign: int) -> hal.Array:
    """Keeps the elements for which `sign * (column - row - k)` is not negative."""
    x = as_array(x)
    if not x.ndim:
        raise ValueError("a triangle needs an array of at least one axis")
    x = _manipulation.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    out, word = hal.empty(x.shape, x.dtype), _gather.word_for(x)
    k = max(-x.shape[-2], min(operator.index(k), x.shape[-1]))
    offsets = Ramp((*x.shape[-2:], 1), (-sign, sign, 0), -sign * k)
    if x.size:
        _map.launch(_keep_if, [_gather.as_words(out, word)], [_gather.as_words(x, word), offsets])
    return out


@placed
def tril(x: Any, /, k: int = 0) -> hal.Array:
    """A copy with zeros above the diagonal that is `k` above the main one."""
    return _triangle(x, k, -1)


@placed
def triu(x: Any, /, k: int = 0) -> hal.Array:
    """A copy with zeros below the diagonal that is `k` above the main one."""
    return _triangle(x, k, 1)


@placed
def meshgrid(*arrays: Any, indexing: Literal["xy", "ij"] = "xy") -> tuple[hal.Array, ...]:
    """For each array of coordinates, its value at every point of the grid that they span."""
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        _manipulation.reshape(each, [-1 if n == axis else 1 for n in range(len(arrays))])
        for each, axis in zip(map(as_array, arrays), axes, strict=True)
    ]
    return tuple(map(hal.array, _manipulation.broadcast_arrays(*lines)))
