"""What `halden bench` measures, on the current device. Every result is checked against NumPy."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import halden as hal

SMALLEST = 1 << 14
_SAMPLES = 5
_RECORDED_LAUNCHES = 100
#: By default, no larger size is tried once the copy kernel takes this long.
_SLOW_SECONDS = 0.02

#: Does something a number of times.
Body = Callable[[int], None]


class Rates(NamedTuple):
    """Bytes a second for arrays of `nbytes` each. On the device, reads and writes both count."""

    nbytes: int
    rates: dict[str, float]


@hal.kernel
def increment(counter: Any) -> None:
    counter[hal.global_id(0)] += 1


@hal.kernel
def copy(dst: Any, src: Any) -> None:
    i = hal.global_id(0)
    dst[i] = src[i]


@hal.kernel
def triad(dst: Any, a: Any, b: Any, scale: float) -> None:
    i = hal.global_id(0)
    dst[i] = a[i] + scale * b[i]


def default_size(device: hal.Device) -> int:
    """Well past the caches, while leaving most of the memory alone."""
    return min(largest_size(device), (256 if device.info.kind == "discrete" else 64) << 20)


def largest_size(device: hal.Device) -> int:
    return min(device.limits.max_allocation, device.allocator.limit // 4)


def costs(seconds: float) -> dict[str, float]:
    """The seconds that each small operation takes."""
    queue, counter = hal.queue(), hal.zeros(1, "uint32")
    bound = increment.bind(counter, over=1)
    commands = hal.device().command_buffer()
    for _ in range(_RECORDED_LAUNCHES):
        commands.launch(increment, counter, over=1)
    commands.finish()

    def launch(count: int) -> None:
        for _ in range(count):
            increment(counter, over=1)

    def bound_launch(count: int) -> None:
        for _ in range(count):
            bound()

    def launch_and_wait(count: int) -> None:
        for _ in range(count):
            increment(counter, over=1)
            queue.synchronize()

    def replay(count: int) -> None:
        for _ in range(count):
            queue.submit(commands)

    def allocate(count: int) -> None:
        for _ in range(count):
            hal.empty(1024, "float32")

    results = {}
    for name, body, launches in (
        ("launch", launch, 1),
        ("bound launch", bound_launch, 1),
        ("launch and wait", launch_and_wait, 1),
        ("replay, per launch", replay, _RECORDED_LAUNCHES),
        ("allocate and drop", allocate, 0),
    ):
        queue.fill(counter, 0)
        each, repeats = _measure(body, seconds)
        _verify(name, counter.numpy(), np.array([repeats * launches % (1 << 32)]))
        results[name] = each / max(launches, 1)
    return results


def bandwidths(largest: int, seconds: float, insist: bool) -> Iterator[Rates]:
    """For sizes that grow fourfold, up to `largest`. Unless it insists, a slow one is the last."""
    nbytes = SMALLEST
    while True:
        with hal.device().allocator.scope():
            rates = _rates(nbytes // 4, seconds)
        yield Rates(nbytes, rates)
        hal.synchronize()
        hal.device().allocator.trim()
        slow = 2 * nbytes / rates["copy kernel"] > _SLOW_SECONDS
        if nbytes + 4 > largest or (slow and not insist):
            return
        nbytes = min(4 * nbytes, largest // 4 * 4)


def _rates(count: int, seconds: float) -> dict[str, float]:
    queue = hal.queue()
    # Small whole numbers, so that the triad is exact whether or not it is fused.
    first = np.resize(np.arange(1, 1022, dtype="float32"), count)
    second = np.resize(np.arange(1, 252, dtype="float32"), count)
    a, b, dst = hal.array(first), hal.array(second), hal.empty(count, "float32")
    host = np.zeros(count, "float32")
    cases: dict[str, tuple[Callable[[], object], int]] = {
        "device copy": (lambda: queue.copy(dst, a), 2),
        "copy kernel": (lambda: copy(dst, a, over=count), 2),
        "triad kernel": (lambda: triad(dst, a, b, 3.0, over=count), 3),
        "upload": (lambda: dst.copy_from(first), 1),
        "download": (lambda: a.numpy(out=host), 1),
    }
    rates = {}
    for name, (action, arrays) in cases.items():
        queue.fill(dst, 0)
        each, _ = _measure(_repeated(action), seconds)
        expected = first + 3 * second if name == "triad kernel" else first
        _verify(name, host if name == "download" else dst.numpy(), expected)
        rates[name] = arrays * first.nbytes / each
    return rates


def _repeated(action: Callable[[], object]) -> Body:
    def body(count: int) -> None:
        for _ in range(count):
            action()

    return body


def _measure(body: Body, seconds: float) -> tuple[float, int]:
    """The median time of one repeat, with the wait for its work, and the number of repeats run."""
    repeats = 0

    def sample(count: int) -> float:
        nonlocal repeats
        hal.synchronize()
        start = time.perf_counter()
        body(count)
        hal.synchronize()
        repeats += count
        return (time.perf_counter() - start) / count

    sample(1)  # Compiles, and touches the memory.
    count = 1
    while (each := sample(count)) * count < seconds / 2:
        count = min(10 * count, math.ceil(seconds / each))
    return statistics.median(sample(count) for _ in range(_SAMPLES)), repeats


def _verify(name: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    if not np.array_equal(actual, expected):
        at = int(np.argmax(actual != expected))
        raise hal.HalError(
            f"{name} gave a wrong result on {hal.device().uri}: element {at} is {actual[at]}, "
            f"not {expected[at]}; run `halden check` on the device"
        )
