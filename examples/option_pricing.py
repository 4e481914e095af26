"""Prices three call options on simulated paths of a share, and gives each price's standard error.

The European call pays on the last price, and the Asian calls on the average of the weekly prices.
Formulas price the European and the geometric Asian call. The arithmetic one has none, but it moves
with the geometric one, whose known error can therefore be taken out of it: a control variate.
"""

import argparse
import math
import sys
from statistics import NormalDist
from typing import NamedTuple

import halden as hal
import halden.numpy as xp

SPOT = 100.0
STRIKE = 100.0
RATE = 0.05
VOLATILITY = 0.2
YEARS = 1.0
DATES = 52
#: Paths are made this many at a time, which bounds the memory that they take.
BATCH = 250_000

DT = YEARS / DATES
#: The yearly growth of the logarithm of the price.
DRIFT = RATE - VOLATILITY**2 / 2
DISCOUNT = math.exp(-RATE * YEARS)


class Estimate(NamedTuple):
    price: float
    error: float


def call(price: hal.Array) -> hal.Array:
    return DISCOUNT * xp.maximum(price - STRIKE, 0)


@hal.fuse
def payoffs(normals: hal.Array) -> tuple[hal.Array, hal.Array, hal.Array]:
    """The present value of each call on each path. `normals` has a row for each date."""
    growth = xp.cumsum(DRIFT * DT + VOLATILITY * math.sqrt(DT) * normals, axis=0)
    return (
        call(SPOT * xp.exp(growth[-1])),
        call(SPOT * xp.exp(growth.mean(axis=0))),
        call(SPOT * xp.exp(growth).mean(axis=0)),
    )


def simulate(paths: int, seed: int) -> list[hal.Array]:
    """The European, geometric and arithmetic payoffs of every path. The host does not wait."""
    rng = xp.random.default_rng(seed)
    batches = [
        payoffs(rng.standard_normal((DATES, min(BATCH, paths - done)), dtype=xp.float32))
        for done in range(0, paths, BATCH)
    ]
    return [xp.concatenate(parts) for parts in zip(*batches, strict=True)]


@hal.fuse
def controlled(samples: hal.Array, control: hal.Array, known: float) -> hal.Array:
    """Samples with the same expectation and less variance, given the control's expectation."""
    centred = control - control.mean()
    slope = xp.sum(centred * samples) / xp.sum(centred * centred)
    return samples - slope * (control - known)


def estimate(samples: hal.Array) -> Estimate:
    return Estimate(float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(samples.size))


def lognormal(time: float, variance_time: float) -> tuple[float, float]:
    """The mean of a price that has drifted and spread for these times, and a call's value on it."""
    spread = VOLATILITY * math.sqrt(variance_time)
    mean = SPOT * math.exp(DRIFT * time + spread**2 / 2)
    d, cdf = math.log(mean / STRIKE) / spread + spread / 2, NormalDist().cdf
    return mean, DISCOUNT * (mean * cdf(d) - STRIKE * cdf(d - spread))


def formulas() -> tuple[float, float, float]:
    """The European and geometric prices, and the most that the arithmetic one can be."""
    _, black_scholes = lognormal(YEARS, YEARS)
    time = DT * (DATES + 1) / 2
    geometric_mean, geometric = lognormal(time, time * (2 * DATES + 1) / (3 * DATES))
    # The arithmetic mean is never below the geometric, and a call gains at most their difference.
    arithmetic_mean = SPOT * sum(math.exp(RATE * DT * (k + 1)) for k in range(DATES)) / DATES
    return black_scholes, geometric, geometric + DISCOUNT * (arithmetic_mean - geometric_mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=2_000_000, help="how many paths (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the paths (default: %(default)s)")
    options = parser.parse_args()
    if options.size < 1000:
        parser.error("--size must be 1000 or more, for the standard errors to be reliable")
    if options.seed < 0:
        parser.error("--seed must not be negative")

    black_scholes, known, most = formulas()
    with hal.use(hal.device(options.device)):
        european, geometric, arithmetic = simulate(options.size, options.seed)
        better = controlled(arithmetic, geometric, known)
        rows = [
            ("European", estimate(european), black_scholes, black_scholes),
            ("geometric Asian", estimate(geometric), known, known),
            ("arithmetic Asian", estimate(arithmetic), known, most),
            ("the same, controlled", estimate(better), known, most),
        ]
    print(f"{'call':20} {'price':>9} {'error':>8}  formula")
    for name, (price, error), low, high in rows:
        formula = f"{low:.5f}" if low == high else f"{low:.5f} to {high:.5f}"
        print(f"{name:20} {price:9.5f} {error:8.5f}  {formula}")
        if not low - 4 * error <= price <= high + 4 * error:
            sys.exit(f"{name}: the price is more than four standard errors from the formula")
    gain = (rows[2][1].error / rows[3][1].error) ** 2
    print(f"the control variate is worth {gain:,.0f} times as many paths")
    print(f"every price from {options.size:,} paths agrees with its formula")


if __name__ == "__main__":
    main()
