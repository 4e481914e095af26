"""Melts a crystal of Lennard-Jones atoms in a periodic box, with velocity Verlet steps.

Array code moves the atoms and sorts them into cells, and a kernel adds up the forces from nearby
cells. The host does not wait between steps. An atom's mass, diameter and well depth are all 1.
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

DENSITY = 0.8442
TEMPERATURE = 1.44
DT = 0.005
#: Atoms that are further apart do not interact.
CUTOFF = 2.5
#: The edge of a cube of the face-centred cubic lattice, which holds four atoms.
SPACING = (4 / DENSITY) ** (1 / 3)


class Atoms(NamedTuple):
    """Each array has a row for each atom. Their order changes with every step."""

    position: hal.Array
    velocity: hal.Array
    force: hal.Array
    potential: hal.Array


def pair(square: Any) -> tuple[Any, Any]:
    """At a squared distance: the force over the distance, and the energy, which is 0 at CUTOFF."""
    sixth = (1 / square) ** 3
    energy = 4 * sixth * (sixth - 1) - 4 * (CUTOFF**-12 - CUTOFF**-6)
    return 24 * sixth * (2 * sixth - 1) / square, energy


@hal.kernel
def interact(atoms: Atoms, cell: NDArray[Any], starts: NDArray[Any], side: int, box: float) -> None:
    """The box has `side` cells along an edge. Cell c's atoms begin at starts[c]."""
    i = hal.global_id(0)
    home = np.array([cell[i] // side**2, cell[i] // side % side, cell[i] % side])
    force, potential = np.zeros(3, np.float32), np.float32(0)
    for k in range(27):
        near = home + np.array([k // 9, k // 3 % 3, k % 3], np.int32) - 1
        # A cell past an edge is the one at the opposite edge, seen from a box's length away.
        wraps = (near >= side).astype(np.int32) - (near < 0)
        x, y, z = near - wraps * side
        here, c = atoms.position[i] - wraps.astype(np.float32) * box, (x * side + y) * side + z
        for j in range(starts[c], starts[c + 1]):
            offset = here - atoms.position[j]
            square = offset @ offset
            if square < CUTOFF**2 and j != i:
                push, energy = pair(square)
                force += push * offset
                potential += energy / 2
    atoms.force[i], atoms.potential[i] = force, potential


@hal.fuse
def cell_of(position: hal.Array, side: int, box: float) -> hal.Array:
    x, y, z = (
        xp.minimum((position[:, axis] * (side / box)).astype(xp.int32), side - 1)
        for axis in range(3)
    )
    return (x * side + y) * side + z


def with_forces(position: hal.Array, velocity: hal.Array, box: float) -> Atoms:
    """Sorts the atoms by cell. A cell is at least CUTOFF wide, so 27 hold an atom's partners."""
    side = int(box / CUTOFF)
    cell = cell_of(position, side, box)
    order = xp.argsort(cell)
    cell = cell[order]
    starts = xp.searchsorted(cell, xp.arange(side**3 + 1, dtype=xp.int32))
    force, potential = xp.empty_like(position), xp.empty(len(position), dtype=xp.float32)
    atoms = Atoms(position[order], velocity[order], force, potential)
    interact(atoms, cell, starts, side, box, over=len(position))
    return atoms


@hal.fuse
def kick(atoms: Atoms) -> hal.Array:
    return atoms.velocity + DT / 2 * atoms.force


@hal.fuse
def kick_and_drift(atoms: Atoms, box: float) -> tuple[hal.Array, hal.Array]:
    velocity = kick(atoms)
    return (atoms.position + DT * velocity) % box, velocity


def step(atoms: Atoms, box: float) -> Atoms:
    atoms = with_forces(*kick_and_drift(atoms, box), box)
    return atoms._replace(velocity=kick(atoms))


def energies(atoms: Atoms) -> tuple[float, float]:
    """The potential and the kinetic energy of the average atom."""
    kinetic = float(xp.sum(atoms.velocity * atoms.velocity)) / 2
    return float(xp.sum(atoms.potential)) / len(atoms.potential), kinetic / len(atoms.potential)


def crystal(count: int) -> tuple[Atoms, float]:
    """At least that many atoms, and the length of their box, which is over twice CUTOFF."""
    cubes = max(3, int(np.ceil(np.cbrt(count / 4) - 1e-9)))
    sites = np.indices((2 * cubes,) * 3).reshape(3, -1).T
    position = (sites[sites.sum(axis=1) % 2 == 0] + 0.5) * SPACING / 2
    velocity = np.random.default_rng(0).standard_normal(position.shape)
    velocity -= velocity.mean(axis=0)
    velocity *= TEMPERATURE**0.5 / velocity.std()
    box = cubes * SPACING
    return with_forces(hal.array(position, "float32"), hal.array(velocity, "float32"), box), box


def crystal_energy() -> float:
    """Within CUTOFF, an atom of the lattice has four shells of 12, 6, 24 and 12 neighbours."""
    return float(np.dot([12, 6, 24, 12], pair(SPACING**2 * np.arange(1, 5) / 2)[1]) / 2)


def force_with_numpy(position: Floats, i: int, box: float) -> Floats:
    """From the nearest image of every other atom, with no cells."""
    offset = position[i] - np.delete(position, i, axis=0)
    offset -= box * np.round(offset / box)
    square = (offset * offset).sum(axis=1)
    return pair(square[square < CUTOFF**2])[0] @ offset[square < CUTOFF**2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size",
        type=int,
        default=32_000,
        help="how many atoms, rounded up to fill a cube (default: %(default)s)",
    )
    parser.add_argument("--steps", type=int, default=100, help="how many (default: %(default)s)")
    options = parser.parse_args()
    if min(options.size, options.steps) < 1:
        parser.error("--size and --steps must be 1 or more")

    with hal.use(hal.device(options.device)):
        atoms, box = crystal(options.size)
        before, start = energies(atoms), time.perf_counter()
        for _ in range(options.steps):
            atoms = step(atoms, box)
        after, taken = energies(atoms), time.perf_counter() - start
    position, force = atoms.position.numpy().astype(float), atoms.force.numpy()
    print(f"{len(position):,} atoms took {options.steps:,} steps in {taken:.2f} s, with compiling")
    print("        temperature  potential      total")
    for name, (potential, kinetic) in ("before", before), ("after", after):
        print(f"{name:6} {kinetic * 2 / 3:12.4f} {potential:10.5f} {potential + kinetic:10.5f}")

    if not abs(before[0] - crystal_energy()) < 1e-4:
        sys.exit(f"the crystal's potential energy should be {crystal_energy():.5f}")
    if not abs(sum(after) - sum(before)) < 5e-3:
        sys.exit("the total energy was not conserved")
    # The force jumps by 0.039 at CUTOFF, and rounding may put a pair on either side of that.
    sample = range(0, len(position), len(position) // 100)
    wanted = [force_with_numpy(position, i, box) for i in sample]
    np.testing.assert_allclose(force[sample], wanted, rtol=1e-3, atol=0.05)
    print("the crystal's energy is right, the total is conserved, and the forces agree with NumPy")


if __name__ == "__main__":
    main()
