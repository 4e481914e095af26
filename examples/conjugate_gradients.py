"""Finds the steady temperature of a plate whose conductivity varies, by conjugate gradients.

A kernel multiplies by the sparse matrix, and the rest of the solver is array code. The heat sources
are chosen so that the exact temperature is known.
"""

import argparse
import sys
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import halden as hal
import halden.numpy as xp

Floats = NDArray[np.floating[Any]]

#: The conductivity is exp(GROWTH * (x + y)) on the unit square.
GROWTH = 2.0
#: The host queues this many iterations before it waits to see the residual.
BATCH = 25


class CSR(NamedTuple):
    """The `indptr`, `indices` and `data` of SciPy's `csr_array`."""

    starts: hal.Array
    columns: hal.Array
    values: hal.Array


@hal.kernel
def multiply(out: Floats, matrix: CSR, x: Floats) -> None:
    i = hal.global_id(0)
    row = range(matrix.starts[i], matrix.starts[i + 1])
    out[i] = sum(matrix.values[k] * x[matrix.columns[k]] for k in row)


class State(NamedTuple):
    x: hal.Array
    residual: hal.Array
    direction: hal.Array
    #: The residual's squared norm, weighted by the preconditioner. It stays on the device.
    square: hal.Array


@hal.fuse
def iterate(state: State, product: hal.Array, diagonal: hal.Array, goal: float) -> State:
    """`product` is the matrix times the direction. Once the goal is met, `x` stays as it is."""
    x, residual, direction, square = state
    going = square > goal
    step = xp.where(going, square / xp.sum(direction * product), 0)
    x, residual = x + step * direction, residual - step * product
    new_square = xp.sum(residual * residual / diagonal)
    direction = residual / diagonal + xp.where(going, new_square / square, 0) * direction
    return State(x, residual, direction, new_square)


def solve(
    matrix: CSR, diagonal: hal.Array, b: hal.Array, tolerance: float = 1e-6
) -> tuple[hal.Array, int]:
    """The x for which matrix @ x = b, and how many iterations were queued.

    The matrix must be symmetric and positive definite. Its diagonal is the preconditioner.
    """
    direction, product = b / diagonal, xp.empty_like(b)
    state = State(xp.zeros_like(b), b, direction, xp.sum(b * direction))
    goal = tolerance**2 * float(state.square)
    for count in range(BATCH, 10 * b.size + BATCH, BATCH):
        for _ in range(BATCH):
            multiply(product, matrix, state.direction, over=b.size)
            state = iterate(state, product, diagonal, goal)
        square = float(state.square)
        if square <= goal:
            return state.x, count
        if not np.isfinite(square):
            break
    raise ArithmeticError("no convergence; the matrix must be symmetric and positive definite")


def conductivity(x: Floats, y: Floats) -> Floats:
    return np.exp(GROWTH * (x + y))


def plate(size: int) -> tuple[CSR, hal.Array, hal.Array, Floats]:
    """Five-point differences for -div(conductivity * grad(u)) = heat, with u = 0 at the edges.

    Gives the matrix, its diagonal, the right-hand side and the exact u.
    """
    h, cell = 1 / (size + 1), np.arange(size * size)[:, None]
    i, j = np.divmod(cell, size)
    x, y = h * (i + 1), h * (j + 1)
    di, dj = np.array([[-1, 0, 0, 0, 1], [0, -1, 0, 1, 0]])
    values = -conductivity(x + h * di / 2, y + h * dj / 2)
    values[:, 2] = -values[:, [0, 1, 3, 4]].sum(axis=1)
    inside = (np.minimum(i + di, j + dj) >= 0) & (np.maximum(i + di, j + dj) < size)
    matrix = CSR(
        hal.array(np.append(0, inside.sum(axis=1).cumsum()), "int32"),
        hal.array((cell + size * di + dj)[inside], "int32"),
        hal.array(values[inside], "float32"),
    )
    exact = np.sin(np.pi * x) * np.sin(np.pi * y)
    heat = conductivity(x, y) * np.pi * (2 * np.pi * exact - GROWTH * np.sin(np.pi * (x + y)))
    diagonal, b = hal.array(values[:, 2], "float32"), hal.array(h * h * heat[:, 0], "float32")
    return matrix, diagonal, b, exact[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=256, help="points along an edge (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    with hal.use(hal.device(options.device)):
        matrix, diagonal, b, exact = plate(options.size)
        start = time.perf_counter()
        x, iterations = solve(matrix, diagonal, b)
        taken = time.perf_counter() - start
    error = np.abs(x.numpy() - exact).max()
    print(f"{b.size:,} unknowns took {iterations:,} iterations and {taken:.2f} s, with compiling")
    # A finer grid has less error from its differences, and more from rounding to float32.
    allowed = 1 / (options.size + 1) ** 2 + 1e-6 * options.size
    print(f"the largest error is {error:.1e}, where {allowed:.1e} is allowed")
    if not error <= allowed:
        sys.exit("the temperatures differ from the exact solution")
    print("every temperature agrees with the exact solution")


if __name__ == "__main__":
    main()
