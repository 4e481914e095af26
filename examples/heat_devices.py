"""Diffuses heat over a plate that is cut into slabs, one for each device, from one thread.

Each slab has a copy of its neighbours' nearest rows, its halo, which a channel renews each step.
"""

import argparse
import sys
import time

import numpy as np
from heat import Field, built_in_field, step

import halden as hal

RATE = 0.2


class Slab:
    """One rank's rows of the plate."""

    def __init__(self, channel: hal.Channel, plate: Field) -> None:
        rank, size, rows = channel.rank, channel.size, len(plate)
        if rows < size:
            raise ValueError(f"{rows} rows are too few for {size} ranks; raise --size")
        self._channel = channel
        self._above = rank - 1 if rank > 0 else None
        self._below = rank + 1 if rank + 1 < size else None
        self.rows = slice(rows * rank // size, rows * (rank + 1) // size)
        top = max(self.rows.start - 1, 0)
        self._own = slice(self.rows.start - top, self.rows.stop - top)
        self._old = hal.array(plate[top : self.rows.stop + 1], device=channel.device)
        self._new = hal.empty(self._old.shape, plate.dtype, device=channel.device)

    @property
    def field(self) -> hal.Array:
        return self._old[self._own]

    def advance(self) -> None:
        """Queues one step. The kernel gets the halo wrong, and the exchange puts it right."""
        channel, new, above, below = self._channel, self._new, self._above, self._below
        step(new, self._old, RATE, over=new.shape, queue=channel.queue)
        own = new[self._own]
        channel.send_receive(new[0], own[-1], source=above, to=below)
        channel.send_receive(new[-1], own[0], source=below, to=above)
        self._old, self._new = new, self._old


def compare_with_one_device(result: Field, plate: Field, steps: int, device: hal.Device) -> str:
    with hal.use(device):
        old, new = hal.array(plate), hal.empty(plate.shape, plate.dtype)
        for _ in range(steps):
            step(new, old, RATE, over=plate.shape)
            old, new = new, old
        error = float(abs(result - old.numpy()).max())
    # Unlike devices may differ in whether they fuse a multiply and an add.
    if not error < 1e-3:
        raise ValueError(f"the result differs from that of {device.uri} alone by {error:.1e}")
    return f"{'within rounding of' if error else 'equal to'} the result of {device.uri} alone"


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    add = parser.add_argument
    add("--steps", type=int, default=200, help="how many time steps (default: %(default)s)")
    add("--size", type=int, default=2048, help="the plate's side (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 0 or options.size < 1:
        parser.error("--steps must be 0 or more, and --size 1 or more")
    return options


def run(options: argparse.Namespace) -> None:
    plate = built_in_field(options.size).astype("float32")
    channels = hal.channels(options.devices)
    slabs = [Slab(channel, plate) for channel in channels]
    start = time.perf_counter()
    for _ in range(options.steps):
        for slab in slabs:
            slab.advance()
    result = np.concatenate([slab.field.numpy() for slab in slabs])
    seconds = time.perf_counter() - start
    names = ", ".join(channel.device.uri for channel in channels)
    print(f"{options.steps} steps on {names} ({channels[0].transport}) in {seconds:.3f} s")
    print(compare_with_one_device(result, plate, options.steps, channels[0].device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "devices", nargs="*", default=["cpu:0", "cpu:1"], help="any mix (default: cpu:0 cpu:1)"
    )
    try:
        run(parse_options(parser))
    except (ValueError, TimeoutError, hal.HalError) as error:
        sys.exit(f"heat_devices.py: error: {error}")


if __name__ == "__main__":
    main()
