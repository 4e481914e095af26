"""Arrays of random numbers, from the Philox generator of `hal.Random`."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.random import SeedSequence
from numpy.typing import DTypeLike

import halden as hal
from halden.numpy import _dtypes, _indexing, _map, _sorting
from halden.numpy._dtypes import FLOAT64, INT64, DType, convert, kind_of
from halden.numpy._manipulation import as_shape, broadcast_to
from halden.numpy._operands import as_array, as_operand, placed

__all__ = ["Generator", "default_rng"]

#: It is odd, so the keys of a generator's arrays do not repeat.
_KEY_STEP = 0x9E3779B97F4A7C15


@functools.cache
def _kernel(method: str, each: int) -> hal.Kernel:
    def random(out: Any, key: Any, count: int, low: Any, high: Any) -> None:
        """Each of `count` items has a stream, and draws what one block of it gives."""
        i = hal.global_id(0)
        rng = hal.Random(key, i)
        for j in tuple(range(each)):
            if method == "integers":
                at = min(i + j * count, len(out) - 1)
                least, most = _at(low, at), _at(high, at)
                if least > most:
                    raise ValueError("low >= high")
                value = _integer(rng, least, most)
            elif method == "random":
                value = rng.random(out.dtype)
            else:
                value = rng.standard_normal(out.dtype)
            if i + j * count < len(out):
                out[i + j * count] = convert(value, out.dtype)

    return hal.kernel(random, checked=False)


def _at(bound: Any, i: int) -> Any:
    return bound[i] if isinstance(bound, np.ndarray) else bound


def _integer(rng: Any, least: Any, most: Any) -> Any:
    """From `least` to `most`, which are both int64 or both uint64."""
    span, half = most.view(np.uint64) - least.view(np.uint64), np.uint64(2**63)
    # `integers` takes the range of int64, whose end is a uint64. So the draw starts at its lowest.
    if span >= half - 1:
        drawn = rng.integers(-(2**63), span - (half - 1))
    else:
        drawn = rng.integers(-(2**63), (span + 1 + half).view(np.int64))
    return np.int64(drawn).view(np.uint64) + half + least.view(np.uint64)


def _widened(value: Any) -> Any:
    return value.astype(np.float32) if value.dtype.itemsize == 2 else value


def _scaled(value: Any, scale: Any, shift: Any) -> Any:
    value = _widened(value)
    return convert(shift, value.dtype) + convert(scale, value.dtype) * value


def _stretched(value: Any, low: Any, high: Any) -> Any:
    """In halves, which is exact, so that the width of the range cannot overflow."""
    value = _widened(value)
    low, high = convert(low, value.dtype) / 2, convert(high, value.dtype) / 2
    return 2 * (low + (high - low) * value)


class Generator:
    """Get one from `default_rng`. Its arrays are made on the current device, or on `device=`.

    Without a `size`, a method gives an array with no axes. `dtype` is by default the device's
    default float. Any thread may use a generator.
    """

    def __init__(self, seed: Any = None) -> None:
        sequence = seed if isinstance(seed, SeedSequence) else SeedSequence(seed)
        self._seed = int(sequence.generate_state(1, np.uint64)[0])
        self._resume(0)

    def _resume(self, drawn: int) -> None:
        """Each array has a key of its own. Threads take numbers from a `count` without a lock."""
        self._drawn, self._numbers = drawn, itertools.count(drawn)

    def __getstate__(self) -> tuple[int, int]:
        return self._seed, self._drawn

    def __setstate__(self, state: tuple[int, int]) -> None:
        self._seed = state[0]
        self._resume(state[1])

    def __repr__(self) -> str:
        return "Generator(Philox4x32)"

    def _draw(
        self, method: str, shape: Any, dtype: DType, low: Any = 0, high: Any = 0
    ) -> hal.Array:
        out = hal.empty(shape, dtype)
        each = 1 if method == "integers" else 2 if dtype.itemsize == 8 else 4
        count = -(-out.size // each)
        number = next(self._numbers)
        self._drawn = number + 1
        if count:
            given = np.uint64((self._seed + number * _KEY_STEP) % 2**64), count, low, high
            _kernel(method, each)(out.reshape(-1), *given, over=count)
        return out

    def _floats(
        self, method: str, size: Any, dtype: DTypeLike | None, *parameters: Any
    ) -> hal.Array:
        dtype = _dtypes.chosen(method, dtype, _dtypes.supported(FLOAT64))
        if kind_of(dtype) != "f":
            raise TypeError(f"Unsupported dtype {dtype!r} for {method}; it must be a real float")
        return self._draw(method, _shape(size, *parameters), dtype)

    @placed
    def random(
        self, size: Any = None, dtype: DTypeLike | None = None, *, device: Any = None
    ) -> hal.Array:
        """Uniform floats of at least 0 and below 1."""
        return self._floats("random", size, dtype)

    @placed
    def standard_normal(
        self, size: Any = None, dtype: DTypeLike | None = None, *, device: Any = None
    ) -> hal.Array:
        """Normal floats with mean 0 and variance 1."""
        return self._floats("standard_normal", size, dtype)

    @placed
    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        dtype: DTypeLike | None = None,
        *,
        device: Any = None,
    ) -> hal.Array:
        """Uniform floats from `low` to `high`, which may be arrays. Rounding may give `high`."""
        low, high = _parameter(low), _parameter(high)
        if isinstance(low, float) and isinstance(high, float):
            if not math.isfinite(high - low):
                raise OverflowError("high - low range exceeds valid bounds")
            if high < low:
                raise ValueError("high - low < 0")
        out = self._floats("random", size, dtype, low, high)
        return _map.elementwise_into(out, _stretched, out, low, high)

    @placed
    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        dtype: DTypeLike | None = None,
        *,
        device: Any = None,
    ) -> hal.Array:
        """Normal floats with a mean and a standard deviation, which may be arrays."""
        loc, scale = _parameter(loc), _parameter(scale)
        if isinstance(scale, float) and scale < 0:
            raise ValueError("scale < 0")
        out = self._floats("standard_normal", size, dtype, loc, scale)
        return _map.elementwise_into(out, _scaled, out, scale, loc)

    @placed
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: DTypeLike = INT64,
        endpoint: bool = False,
        *,
        device: Any = None,
    ) -> hal.Array:
        """Uniform integers of at least `low` and below `high`, or with one bound, from 0."""
        dtype = _dtypes.checked(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"Unsupported dtype {dtype!r} for integers")
        bounds = [as_operand(each) for each in ((0, low) if high is None else (low, high))]
        shape, wide = _shape(size, *bounds), np.dtype("uint64" if dtype.kind == "u" else "int64")
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if 0 in shape:
            return hal.empty(shape, dtype)
        ends: list[Any] = []
        for name, bound, less in zip(("low", "high"), bounds, (0, int(not endpoint)), strict=True):
            if isinstance(bound, hal.Array):
                if bound.dtype.kind not in "iu":
                    raise TypeError(f"{name} must be integers, not {bound.dtype}")
                end = _map.elementwise(_bound, wide, bound, less, wide.type(least), wide.type(most))
                ends.append(_map.flattened(broadcast_to(end, shape)))
            elif least <= (number := operator.index(bound) - less) <= most:
                ends.append(wide.type(number))
            elif less and number < least:
                raise ValueError("low >= high")
            else:
                raise ValueError(f"{name} is out of bounds for {dtype}")
        if not any(isinstance(end, hal.Array) for end in ends) and ends[0] > ends[1]:
            raise ValueError("low > high" if endpoint else "low >= high")
        return self._draw("integers", shape, dtype, *ends)

    @placed
    def permutation(self, x: Any, axis: int = 0, *, device: Any = None) -> hal.Array:
        """A copy of an array in a random order along an axis, or for an int, of `arange(x)`."""
        given = None if isinstance(x, (int, np.integer)) else as_array(x)
        count = max(x, 0) if given is None else given.shape[normalize_axis_index(axis, given.ndim)]
        order = _sorting.argsort(self.integers(2**64, size=count, dtype=np.uint64))
        return order if given is None else _indexing.take(given, order, axis)


def _bound(value: Any, less: int, least: Any, most: Any) -> Any:
    if value < least or (less == 1 and value == least) or value - value.dtype.type(less) > most:
        raise ValueError(f"the bound {value} of integers() is out of range for its dtype")
    return value - value.dtype.type(less)


def _parameter(value: Any) -> Any:
    operand = as_operand(value)
    return operand if isinstance(operand, hal.Array) else float(operand)


def _shape(size: Any, *parameters: Any) -> tuple[int, ...]:
    shapes = [np.shape(each) for each in parameters]
    if size is None:
        return np.broadcast_shapes(*shapes)
    shape = as_shape(size)
    if shapes and np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(
            f"Output size {shape} is not compatible with broadcast dimensions of inputs"
        )
    return shape


def default_rng(seed: Any = None) -> Generator:
    """A generator seeded by ints, a `SeedSequence`, or for None, the system. One passes through."""
    return seed if isinstance(seed, Generator) else Generator(seed)
