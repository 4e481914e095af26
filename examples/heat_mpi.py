"""Diffuses heat over a plate that is cut into slabs, one for each MPI process.

Run it as `mpiexec -n 4 python heat_mpi.py`. The slabs are those of heat_devices.py.
"""

import argparse
import sys
import time

from heat import built_in_field
from heat_devices import Slab, compare_with_one_device, parse_options
from mpi4py import MPI

import halden as hal


def own_device(driver: str) -> hal.Device:
    """The processes of one machine take its devices in turn."""
    listed = hal.devices(driver)
    neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    return hal.device(listed[neighbours.Get_rank() % len(listed)] if listed else driver)


def run(options: argparse.Namespace) -> None:
    device = own_device(options.driver or hal.device().info.driver)
    channel = hal.Channel.from_mpi(MPI.COMM_WORLD, device)
    plate = built_in_field(options.size).astype("float32")
    slab = Slab(channel, plate)
    start = time.perf_counter()
    for _ in range(options.steps):
        slab.advance()

    if channel.rank > 0:
        channel.send(slab.field, 0)
        channel.queue.synchronize()
        return
    whole = hal.empty(plate.shape, plate.dtype, device=device)
    whole[slab.rows].copy_from(slab.field)
    for rank in range(1, channel.size):
        first, end = (len(plate) * n // channel.size for n in (rank, rank + 1))
        channel.receive(whole[first:end], rank)
    result, seconds = whole.numpy(), time.perf_counter() - start
    print(f"{options.steps} steps on {channel.size} ranks ({channel.transport}) in {seconds:.3f} s")
    print(compare_with_one_device(result, plate, options.steps, device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", help="such as cpu or cuda (default: the best)")
    try:
        run(parse_options(parser))
    except (ValueError, TimeoutError, hal.HalError) as error:
        sys.exit(f"heat_mpi.py: error: {error}")


if __name__ == "__main__":
    main()
