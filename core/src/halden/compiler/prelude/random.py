"""Random numbers, by the Philox4x32-10 of Salmon, Moraes, Dror and Shaw (SC 2011).

It is in the kernel language, and every call is inlined, so each method has only one call that
leads to the rounds. Arithmetic that wraps is written with ufuncs, since NumPy's operators would
warn on the host. Users depend on how words become numbers, which docs/random.md fixes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_LOW_HALF = np.uint64(0xFFFFFFFF)


class Random:
    """One stream of random numbers, in a kernel or on the host.

    Each pair of `seed` and `stream`, from 0 to 2**64 - 1, gives an independent sequence.
    """

    def __init__(self, seed: int | np.integer[Any], stream: int | np.integer[Any] = 0) -> None:
        self._key = _halves(_checked(seed, "seed"))
        self._stream = _halves(_checked(stream, "stream"))
        #: The number of the next block.
        self._position = np.uint64(0)
        #: The last block, turned so that its `_unused` words come first.
        self._words: Any = (np.uint32(0),) * 4
        self._unused = 0
        #: The second of the last pair of normal numbers, in each precision. The wider is a Python
        #: float, which a device without float64 can hold too.
        self._spare32, self._has_spare32 = np.float32(0), False
        self._spare64, self._has_spare64 = 0.0, False

    def random(self, dtype: DTypeLike = np.float64) -> Any:
        """A uniform float of at least 0 and below 1."""
        bits = _precision(dtype)
        if bits == 53:
            return np.float64(_joined(*self._take(2)) >> 11) * 2.0**-53
        (word,) = self._take(1)
        return _converted(np.float32(word >> (32 - bits)) * 2.0**-bits, dtype)

    def standard_normal(self, dtype: DTypeLike = np.float64) -> Any:
        """A normal float with mean 0 and variance 1. It is always finite."""
        if _precision(dtype) == 53:
            return self._normal64()
        return _converted(self._normal32(), dtype)

    def integers(self, low: Any, high: Any = None) -> int:
        """A uniform int of at least `low` and below `high`, or with one argument, from 0."""
        if high is None:
            low, high = 0, low
        if not (isinstance(low, (int, np.integer)) and isinstance(high, (int, np.integer))):
            raise TypeError("the bounds of integers() must be integers; convert them with int()")
        if low >= high:
            raise ValueError(f"integers({low}, {high}) is empty; low must be below high")
        if low < -(2**63) or high > 2**63:
            raise ValueError(f"integers({low}, {high}) reaches beyond the range of int64")
        first = np.int64(low).view(np.uint64)
        # One less than the count of values, which may be 2**64.
        most = np.subtract(np.int64(high - 1).view(np.uint64), first)
        while True:
            # Lemire's method: the upper half of bits * count, unless the lower half is among the
            # 2**64 % count values that would make some results more likely than others.
            bits = _joined(*self._take(2))
            lower = np.add(np.multiply(bits, most), bits)
            if lower > most or ~most == 0 or lower >= ~most % (most + 1):
                upper = _upper_product(bits, most) + np.uint64(lower < bits)
                return int(np.add(first, upper).view(np.int64))

    def _normal32(self) -> Any:
        self._has_spare32 = not self._has_spare32
        if not self._has_spare32:
            return self._spare32
        radial, angular = self._take(2)
        value, self._spare32 = _box_muller(
            (np.float32(radial) + 0.5) * 2.0**-32,
            np.float32(angular.view(np.int32)) * (math.pi * 2.0**-31),
        )
        return value

    def _normal64(self) -> Any:
        self._has_spare64 = not self._has_spare64
        if not self._has_spare64:
            return np.float64(self._spare64)
        a, b, c, d = self._take(4)
        value, spare = _box_muller(
            (np.float64(_joined(a, b)) + 0.5) * 2.0**-64,
            np.float64(_joined(c, d).view(np.int64)) * (math.pi * 2.0**-63),
        )
        self._spare64 = float(spare)
        return value

    def _take(self, count: int) -> Any:
        """The next words, all from one block."""
        if self._unused < count:
            self._words = _block(_halves(self._position) + self._stream, self._key)
            self._position = np.add(self._position, np.uint64(1))
            self._unused = 4
        words = self._words
        self._words = words[count:] + words[:count]
        self._unused -= count
        return words[:count]


def _block(counter: Any, key: Any) -> Any:
    (a, b, c, d), (key0, key1) = counter, key
    for _ in range(10):
        low0, high0 = _halves(_MULTIPLIERS[0] * a)
        low1, high1 = _halves(_MULTIPLIERS[1] * c)
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = np.add(key0, _KEY_STEPS[0]), np.add(key1, _KEY_STEPS[1])
    return a, b, c, d


def _box_muller(uniform: Any, angle: Any) -> Any:
    # Not a negation, since under fast_math a logarithm near 1 may have the wrong sign.
    radius = np.sqrt(2 * abs(np.log(uniform)))
    return radius * np.cos(angle), radius * np.sin(angle)


def _checked(number: Any, name: str) -> np.uint64:
    if not isinstance(number, (int, np.integer)):
        raise TypeError(f"the {name} must be an integer; convert it with int()")
    if not 0 <= number < 2**64:
        raise ValueError(f"the {name} is {number}, but it must be from 0 to 2**64 - 1")
    return np.uint64(number)


def _precision(dtype: DTypeLike) -> int:
    """The bits in the significand of a float type."""
    name = np.dtype(dtype).name
    if name not in ("float64", "float32", "float16", "bfloat16"):
        raise TypeError(f"dtype is {name}, but it must be a real float type; or call integers()")
    return 53 if name == "float64" else 24 if name == "float32" else 11 if name == "float16" else 8


def _converted(value: Any, dtype: Any) -> Any:
    return np.dtype(dtype).type(value)


def _halves(number: Any) -> Any:
    return np.uint32(number & _LOW_HALF), np.uint32(number >> 32)


def _joined(low: Any, high: Any) -> Any:
    return np.uint64(high) << 32 | np.uint64(low)


def _upper_product(x: Any, y: Any) -> Any:
    """The upper 64 bits of the product of two uint64."""
    x0, x1, y0, y1 = x & _LOW_HALF, x >> 32, y & _LOW_HALF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    return x1 * y1 + (middle >> 32) + ((x0 * y1 + (middle & _LOW_HALF)) >> 32)
