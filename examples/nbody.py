"""Moves a cloud of stars under their own gravity, by recording one step and replaying it."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

Floats = NDArray[np.floating[Any]]

STEPS = 10
DT = 0.01
#: Added to each squared distance, so that close passes stay finite.
SOFTENING = 0.01


def pull(mass: Any, offset: Floats) -> Any:
    """The acceleration towards a mass. The kernel passes one vector, and NumPy passes many."""
    square = (offset * offset).sum(axis=-1, keepdims=True) + SOFTENING
    return mass / (square * np.sqrt(square)) * offset


@hal.kernel
def kick(velocity: Floats, position: Floats, mass: Floats) -> None:
    i = hal.global_id(0)
    acceleration = np.zeros(3, np.float32)
    for j in range(len(mass)):
        acceleration += pull(mass[j], position[j] - position[i])
    velocity[i] += DT * acceleration


@hal.kernel
def drift(position: Floats, velocity: Floats) -> None:
    i = hal.global_id(0)
    position[i] += DT * velocity[i]


def simulate(start: Floats, mass: Floats) -> Floats:
    """Where stars that start at rest end up. `start` has a row of x, y and z for each."""
    position, velocity = hal.array(start), hal.zeros(start.shape, start.dtype)
    step = hal.device().command_buffer()
    step.launch(kick, velocity, position, hal.array(mass), over=len(mass))
    step.launch(drift, position, velocity, over=len(mass))
    step.finish()
    for _ in range(STEPS):
        hal.queue().submit(step)
    return position.numpy()


def simulate_with_numpy(start: Floats, mass: Floats) -> Floats:
    position, velocity = start.copy(), np.zeros_like(start)
    for _ in range(STEPS):
        for star, weight in zip(position, mass, strict=True):
            velocity += DT * pull(weight, star - position)
        position += DT * velocity
    return position


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=2000, help="how many stars (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    random = np.random.default_rng(0)
    start = random.standard_normal((options.size, 3), "float32")
    mass = random.random(options.size, "float32") * (100 / options.size)
    with hal.use(hal.device(options.device)):
        end = simulate(start, mass)
    np.testing.assert_allclose(end, simulate_with_numpy(start, mass), atol=1e-4)
    before, after = (np.linalg.norm(position, axis=1).mean() for position in (start, end))
    print(f"{options.size:,} stars fell from a mean radius of {before:.3f} to {after:.3f}")
    print("every position agrees with NumPy")


if __name__ == "__main__":
    main()
