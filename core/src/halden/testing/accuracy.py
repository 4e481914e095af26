"""The error bounds of the math functions, and the arguments and measure that test them."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halden.compiler.evaluator.scalars import c_function
from halden.compiler.signature import Type

Floats = NDArray[np.floating[Any]]

#: The most units in the last place by which any device misses the true value: float32, float64.
BOUNDS: dict[str, tuple[float, float]] = {
    "exp": (3, 2), "exp2": (3, 2), "expm1": (2, 2),
    "log": (3, 2), "log2": (3, 2), "log10": (3, 2), "log1p": (2, 2),
    "pow": (5, 3), "cbrt": (3, 2), "hypot": (4, 4),
    "sin": (3, 3), "cos": (3, 3), "tan": (5, 5),
    "asin": (4, 4), "acos": (4, 4), "atan": (4, 4), "atan2": (5, 4),
    "sinh": (4, 4), "cosh": (4, 4), "tanh": (3, 3),
    "asinh": (4, 4), "acosh": (5, 5), "atanh": (4, 4),
    "erf": (5, 5), "erfc": (6, 6), "tgamma": (7, 11), "lgamma": (7, 7),
    "fmod": (0, 0), "copysign": (0, 0), "nextafter": (0, 0),
}  # fmt: skip
BINARY = frozenset({"pow", "hypot", "atan2", "fmod", "copysign", "nextafter"})


def special_values(dtype: DTypeLike) -> Floats:
    """Zeros, poles, the edges of domains and the ends of the format, with both signs."""
    limits = np.finfo(np.dtype(dtype).name)
    values = [0, 0.5, 1, 2, 3, math.inf, float(limits.smallest_subnormal), float(limits.max)]
    return np.array([math.nan, *values, *(-value for value in values)], dtype)


def arguments(name: str, dtype: DTypeLike, count: int, seed: int = 0) -> list[Floats]:
    """Every mix of special values, then `count` cases spread over all that is hard."""
    random = np.random.default_rng(seed)
    limits = np.finfo(np.dtype(dtype).name)
    low, high = limits.minexp - limits.nmant, limits.maxexp

    def spread(smallest: float, largest: float) -> Any:
        return np.exp2(random.uniform(smallest, largest, count)) * random.choice([-1, 1], count)

    def near(centres: Any) -> Any:
        return random.choice(centres, count) * (1 + spread(-limits.nmant - 2, -3))

    def mix(*choices: Floats) -> Floats:
        return np.choose(np.arange(count) % len(choices), choices)

    with np.errstate(all="ignore"):
        if name in BINARY:
            x = mix(spread(low, high), spread(-4, 4), near([1, math.sqrt(2)]))
            y = mix(spread(low, high), x * spread(-3, 3), x * spread(-40, 3), spread(-3, 6) // 1)
            if name == "pow":
                in_range = random.uniform(low - 2, high + 2, count) / np.log2(abs(x))
                y = mix(y, in_range, in_range * random.random(count), in_range // 1, in_range)
                x = np.where(y % 1 == 0, x, abs(x))
            drawn = [x, y]
        else:
            # Overflow and underflow of the exponentials, and the seams inside each function.
            edges = [n * math.log(2) for n in (low, limits.minexp, high, high + 1)] + [low, high]
            edges += [-1, -0.5, 0.5, 0.625, 1, 1.5, 2, 8, 9.5, 26.8, 35, 171.6]
            turns = near([math.pi / 2]) * (spread(0, 24) // 1)
            poles = near(-np.arange(1.0, 180))
            hard = {"sin": turns, "cos": turns, "tan": turns, "tgamma": poles, "lgamma": poles}
            x = mix(
                spread(low, high),
                spread(-30, 30),
                spread(-3, 10),
                random.uniform(-1, 1, count),
                random.uniform(-4, 10, count),
                near(edges),
                hard.get(name, near([1])),
            )
            drawn = [x]
        special = np.array(list(itertools.product(special_values(dtype), repeat=len(drawn))))
        return [np.concatenate([special[:, n], x.astype(dtype)]) for n, x in enumerate(drawn)]


def tiny_arguments(name: str, dtype: DTypeLike, count: int, seed: int = 0) -> list[Floats]:
    """Subnormal numbers, and normal ones whose rounding errors are subnormal.

    Of two arguments, one or both are tiny.
    """
    random = np.random.default_rng(seed)
    limits = np.finfo(np.dtype(dtype).name)

    def spread(smallest: float, largest: float) -> Any:
        return np.exp2(random.uniform(smallest, largest, count)) * random.choice([-1, 1], count)

    def tiny() -> Any:
        reach = random.choice([3, limits.nmant], count)
        return spread(limits.minexp - reach, limits.minexp + reach)

    if name not in BINARY:
        return [tiny().astype(dtype)]
    other = np.arange(count) % 3
    return [np.where(other == n, spread(-4, 1), tiny()).astype(dtype) for n in range(2)]


def flushed(values: Floats) -> Floats:
    """With a zero of the same sign for each subnormal number."""
    subnormal = abs(values) < np.finfo(values.dtype).smallest_normal
    return np.where(subnormal, np.copysign(np.zeros_like(values), values), values)


def readings(args: list[Floats], flushes: bool) -> list[list[Floats]]:
    """Each way in which a device may read the arguments. One that flushes decides for each."""
    choices = [(arg, flushed(arg)) if flushes else (arg,) for arg in args]
    return [list(reading) for reading in itertools.product(*choices)]


def is_among(found: Floats, allowed: list[Floats], flushes: bool) -> NDArray[np.bool_]:
    """Where `found` is exactly one of `allowed`, or with `flushes` the zero that stands for it."""
    if flushes:
        # What is rounded up to the least normal number may have been flushed before that.
        least_normal = np.finfo(found.dtype).smallest_normal
        zeros = [
            np.where(abs(each) <= least_normal, np.copysign(0, each), each) for each in allowed
        ]
        allowed = [*allowed, *zeros]
    same = (found == allowed) & (np.signbit(found) == np.signbit(allowed))
    among: NDArray[np.bool_] = (same | np.isnan(found) & np.isnan(allowed)).any(axis=0)
    return among


def device_errors(name: str, args: list[Floats], found: Floats, flushes: bool) -> Floats:
    """The errors of a device's results, measured from the C library's.

    If the device flushes subnormal numbers, the most favourable reading of the arguments counts,
    and a zero stands for any subnormal number of its sign.
    """
    least_normal = float(np.finfo(found.dtype).smallest_normal)
    candidates = []
    for reading in readings(args, flushes):
        true = c_library(name, reading)
        candidates.append(errors(name, reading, found, true))
        if flushes:
            nearest = np.copysign(np.minimum(abs(true), least_normal), found).astype(found.dtype)
            lost = (found == 0) & ~np.isnan(true)
            candidates.append(errors(name, reading, np.where(lost, nearest, found), true))
    least: Floats = np.min(candidates, axis=0)
    return least


def c_library(name: str, args: list[Floats]) -> Floats:
    """The host C library's values, within a little over half a unit of float64."""
    function = c_function(name, len(args), Type(args[0].dtype.name))
    return np.array(list(map(function, *(arg.tolist() for arg in args))))


def errors(
    name: str,
    args: list[Floats],
    found: Floats,
    true: Floats,
    rest: Any = 0.0,
    lgamma_floor: float = 32,
) -> Floats:
    """How far `found` is from `true + rest`, in units in the last place of the true value.

    A wrong nan or sign is infinitely far. An overflow counts as the next power of two.
    Nobody's lgamma keeps its relative accuracy at the zeros below -2, so there the unit is that
    of `lgamma_floor` at least.
    """
    limits = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        size = np.clip(abs(true), limits.smallest_normal, limits.max)
        if name == "lgamma":
            size = np.where(args[0] < -2, np.maximum(size, lgamma_floor), size)
        exponent = np.frexp(size)[1] - 1 - limits.nmant
        overflow = 2.0 ** (limits.nmant + 1)

        def units(values: Any) -> Floats:
            scaled: Floats = np.ldexp(np.asarray(values, np.float64), -exponent)
            beyond = abs(np.asarray(values, np.float64)) / 2 >= 2.0 ** (limits.maxexp - 1)
            return np.where(beyond & (size == limits.max), np.copysign(overflow, scaled), scaled)

        distance: Floats = abs(units(found) - units(true) - rest)
        exact = np.isinf(true) | (true == 0)
        signed = exact | (found == 0)
        distance[signed & (np.signbit(found) != np.signbit(true))] = math.inf
        distance[np.isnan(distance)] = math.inf
        distance[np.isnan(found) & np.isnan(true)] = 0
    return distance
