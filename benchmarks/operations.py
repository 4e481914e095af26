"""Times small operations on an NVIDIA GPU, where the host's share of each is what counts.

The peers are CuPy, PyTorch, Triton and cuda.core; a row says if its peer is absent. The "Vulkan"
rows run halden's workloads again on Vulkan, beside halden on CUDA on the same GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass

import libraries
import numpy as np
from gpu_kernels import (
    CUDA_SOURCE,
    OperandFields,
    Operands,
    Weighted,
    saxpy,
    weighted,
    weighted_record,
)
from libraries import cupy, halden, pytorch
from measure import Entry, Table, parse_arguments
from numpy.testing import assert_array_equal, assert_equal
from tally import SMALL, Tally, our_tally
from twins import AbsentError, twin

import halden as hal

#: 2 KiB, with no zero among them and no two alike.
VALUES = np.arange(1, 513, dtype="float32")
#: It is not zero, which CuPy fills by a shortcut.
FILL = 1.5
SUBMITTED = 3
GRID, BLOCK = (1,), (SMALL,)

# A workload gives an `Entry`, and halden's are built on the current queue. Each spells out its
# loop, since a wrapper's call would be a large part of one operation.


# Calls


def tally_in(library):
    tally = Tally(library.upload, library.download)
    # A workload may go on to use the arrays on a stream of its own.
    library.wait()
    return tally


def plain_call(owner=halden):
    """`owner` gives the library whose arrays are the arguments."""
    library = owner()
    tally = tally_in(library)
    y, x = tally.y, tally.x

    def run(count):
        for _ in range(count):
            saxpy(y, x, 1.0, over=SMALL)
        hal.synchronize()
        library.wait()

    return tally.entry("halden", run)


def raw_saxpy(tally, size=SMALL):
    """CuPy's kernel, and its arguments."""
    return libraries.cupy_kernel("saxpy"), (tally.y, tally.x, np.float32(1), np.int32(size))


def raw_checked_saxpy(tally):
    """The same with the lengths and the error flag that halden passes too."""
    n, failed = np.int64(SMALL), cupy().module.zeros(1, "int32")
    arguments = tally.y, n, tally.x, n, np.float64(1), n, failed
    return libraries.cupy_kernel("checked_saxpy"), arguments


def cupy_call(prepare=raw_saxpy):
    library = cupy()
    tally = tally_in(library)
    kernel, arguments = prepare(tally)

    def run(count):
        for _ in range(count):
            kernel(GRID, BLOCK, arguments)
        library.wait()

    return tally.entry("CuPy RawKernel", run)


def triton_call():
    import triton_kernels

    library = pytorch()
    tally = tally_in(library)
    y, x, launch = tally.y, tally.x, triton_kernels.saxpy[GRID]

    def run(count):
        for _ in range(count):
            launch(y, x, 1.0, SMALL, SMALL)
        library.wait()

    return tally.entry("Triton", run)


def keyword_call():
    tally = our_tally()
    y, x = tally.y, tally.x

    def run(count):
        for _ in range(count):
            saxpy(y, x, a=1.0, over=SMALL)
        hal.synchronize()

    return tally.entry("halden", run)


def flat_call():
    """What the calls with a record would be without one: three arrays and a number."""
    tally = our_tally()
    y, x, w = tally.y, tally.x, hal.full(SMALL, 1, "float32")

    def run(count):
        for _ in range(count):
            weighted(y, x, w, 1.0, over=SMALL)
        hal.synchronize()

    return tally.entry("halden", run)


def record_call(cls):
    tally = our_tally()
    record = cls(tally.y, tally.x, hal.full(SMALL, 1, "float32"), 1.0)

    def run(count):
        for _ in range(count):
            weighted_record(record, over=SMALL)
        hal.synchronize()

    return tally.entry("halden", run)


def method_call():
    tally = our_tally()
    solver = Weighted(tally.y, tally.x, hal.full(SMALL, 1, "float32"), 1.0)

    def run(count):
        for _ in range(count):
            solver.step(over=SMALL)
        hal.synchronize()

    return tally.entry("halden", run)


def call_on_slices():
    """The first element, which the slices leave out, is one that the tally adds zero to."""
    tally = our_tally()
    y, x, size = tally.y, tally.x, SMALL - 1

    def run(count):
        for _ in range(count):
            saxpy(y[1:], x[1:], 1.0, over=size)
        hal.synchronize()

    return tally.entry("halden", run)


def cupy_call_on_slices():
    library = cupy()
    tally = tally_in(library)
    kernel, (y, x, a, size) = raw_saxpy(tally, SMALL - 1)

    def run(count):
        for _ in range(count):
            kernel(GRID, BLOCK, (y[1:], x[1:], a, size))
        library.wait()

    return tally.entry("CuPy RawKernel", run)


def bound_call():
    tally = our_tally()
    launch = saxpy.bind(tally.y, tally.x, 1.0, over=SMALL)

    def run(count):
        for _ in range(count):
            launch()
        hal.synchronize()

    return tally.entry("halden", run)


def cuda_core_call():
    from cuda import core

    tally, device = tally_in(cupy()), core.Device()
    device.set_current()
    options = core.ProgramOptions(arch=hal.device().info.target)
    kernel = core.Program(CUDA_SOURCE, "c++", options).compile("cubin").get_kernel("saxpy")
    stream, config = device.create_stream(), core.LaunchConfig(grid=1, block=SMALL)
    y, x, a, n = tally.y.data.ptr, tally.x.data.ptr, np.float32(1), np.int32(SMALL)
    launch = core.launch

    def run(count):
        for _ in range(count):
            launch(stream, config, kernel, y, x, a, n)
        stream.sync()

    return tally.entry("cuda.core", run)


def launch_and_wait():
    tally = our_tally()
    y, x, wait = tally.y, tally.x, hal.queue().synchronize

    def run(count):
        for _ in range(count):
            saxpy(y, x, 1.0, over=SMALL)
            wait()

    return tally.entry("halden", run)


def pytorch_launch_and_wait():
    library = pytorch()
    tally = tally_in(library)
    y, x, wait = tally.y, tally.x, library.wait

    def run(count):
        for _ in range(count):
            y.add_(x)
            wait()

    return tally.entry("PyTorch add_", run)


# Queues


def submit():
    tally, queue, commands = our_tally(), hal.queue(), hal.device().command_buffer()
    for _ in range(SUBMITTED):
        commands.launch(saxpy, tally.y, tally.x, 1.0, over=SMALL)
    commands.finish()

    def run(count):
        for _ in range(count):
            queue.submit(commands)
        queue.synchronize()

    return tally.entry("halden", run, SUBMITTED)


def cupy_graph():
    tally, stream = tally_in(cupy()), libraries.cupy_stream()
    kernel, arguments = raw_saxpy(tally)
    stream.begin_capture()
    try:
        for _ in range(SUBMITTED):
            kernel(GRID, BLOCK, arguments)
    finally:
        # A stream that was left capturing would fail every later row.
        graph = stream.end_capture()

    def run(count):
        for _ in range(count):
            graph.launch(stream)
        stream.synchronize()

    return tally.entry("CUDA graph", run, SUBMITTED)


def two_queues():
    """One operation is a call on each queue."""
    tally, first, second = our_tally(), hal.device().queue(), hal.device().queue()
    y, x = tally.y, tally.x

    def run(count):
        for _ in range(count):
            saxpy(y, x, 1.0, over=SMALL, queue=first)
            saxpy(y, x, 1.0, over=SMALL, queue=second)
        first.synchronize()
        second.synchronize()

    return tally.entry("halden", run, launches=2)


def cupy_two_streams():
    """CuPy does not document `stream=`, but it spares the peer a change of the current stream."""
    library = cupy()
    tally, cuda = tally_in(library), library.module.cuda
    kernel, arguments = raw_saxpy(tally)
    first, second = (cuda.Stream(non_blocking=True) for _ in range(2))
    first_done, second_done = (cuda.Event(disable_timing=True) for _ in range(2))

    def run(count):
        for _ in range(count):
            kernel(GRID, BLOCK, arguments, stream=first)
            first.record(first_done)
            second.wait_event(first_done)
            kernel(GRID, BLOCK, arguments, stream=second)
            second.record(second_done)
            first.wait_event(second_done)
        first.synchronize()
        second.synchronize()

    return tally.entry("CuPy with events", run, launches=2)


def native_block():
    a, queue = hal.array(VALUES), hal.queue()

    def run(count):
        for _ in range(count):
            with queue.native(writes=[a]):
                pass
        queue.synchronize()

    return Entry("halden", run, lambda: assert_array_equal(a.numpy(), VALUES))


# Writes to an array


def overwriting(library, run, dst, expected):
    """An entry whose check clears `dst` afterwards, so that the next check sees only new writes."""

    def check():
        assert_array_equal(library.download(dst), expected)
        dst[...] = 0
        library.wait()

    return Entry(library.name, run, check)


def fill():
    a, queue = hal.array(VALUES), hal.queue()

    def run(count):
        for _ in range(count):
            queue.fill(a, FILL)
        queue.synchronize()

    return overwriting(halden(), run, a, FILL)


def cupy_fill():
    library = cupy()
    a = library.upload(VALUES)

    def run(count):
        for _ in range(count):
            a.fill(FILL)
        library.wait()

    return overwriting(library, run, a, FILL)


def copy():
    dst, src, queue = hal.array(-VALUES), hal.array(VALUES), hal.queue()

    def run(count):
        for _ in range(count):
            queue.copy(dst, src)
        queue.synchronize()

    return overwriting(halden(), run, dst, VALUES)


def cupy_copy():
    library = cupy()
    dst, src, cp = library.upload(-VALUES), library.upload(VALUES), library.module

    def run(count):
        for _ in range(count):
            cp.copyto(dst, src)
        library.wait()

    return overwriting(library, run, dst, VALUES)


def upload(owner=halden, method="copy_from"):
    library = owner()
    a = library.upload(-VALUES)
    write = getattr(a, method)

    def run(count):
        for _ in range(count):
            write(VALUES)
        library.wait()

    return overwriting(library, run, a, VALUES)


# New arrays and values. One loop serves halden and CuPy, whichever `owner` gives.


def zeros(owner=halden):
    library, size, last = owner(), len(VALUES), None
    create = library.module.zeros
    # These go back to the pool, so that a block which is reused without being cleared shows.
    dirty = [library.upload(VALUES) for _ in range(8)]
    library.wait()
    dirty.clear()

    def run(count):
        nonlocal last
        for _ in range(count):
            last = create(size, "float32")
        library.wait()

    return Entry(library.name, run, lambda: assert_array_equal(library.download(last), 0 * VALUES))


def upload_to_new_array(owner=halden):
    library, last = owner(), None
    create = library.upload

    def run(count):
        nonlocal last
        for _ in range(count):
            last = create(VALUES)
        library.wait()

    return Entry(library.name, run, lambda: assert_array_equal(library.download(last), VALUES))


def allocate_and_drop(owner=halden):
    library = owner()
    create = library.module.empty

    def run(count):
        for _ in range(count):
            create(1 << 18, "float32")

    return Entry(library.name, run, lambda: assert_equal(create(1 << 18, "f").nbytes, 1 << 20))


def read_element(owner=halden):
    library, last = owner(), None
    a = library.upload(VALUES)

    def run(count):
        nonlocal last
        for _ in range(count):
            last = float(a[3])

    return Entry(library.name, run, lambda: assert_equal(last, float(VALUES[3])))


# The table


@dataclass(frozen=True)
class Row:
    name: str
    ours: Callable[[], Entry]
    peer: Callable[[], Entry]
    target: float | None = None
    #: Whether there is also a row for Vulkan. That has a target unless each operation `waits`.
    vulkan: bool = True
    waits: bool = False


def on(device, workload, name="halden"):
    """One of halden's workloads on a new queue, which no failure of another row has touched."""
    queue = device.queue()
    with hal.use(queue):
        entry = workload()

    def run(count):
        with hal.use(queue):
            entry.run(count)

    def check():
        with hal.use(queue):
            entry.check()

    return Entry(name, run, check)


def our_plain_call():
    return on(hal.device(), plain_call, "halden's plain call")


def beside_flat_call(name, workload):
    def flat():
        return on(hal.device(), flat_call, "the flat call")

    return Row(name, workload, flat, 1.3, vulkan=False)


VULKAN_TARGET = 1.5
ROWS = [
    Row("plain call", plain_call, cupy_call, 0.9),
    Row(
        "plain call, peer has 7 arguments",
        plain_call,
        lambda: cupy_call(raw_checked_saxpy),
        1.0,
        vulkan=False,
    ),
    Row("bound call", bound_call, cuda_core_call, 1.0),
    Row("launch and wait", launch_and_wait, pytorch_launch_and_wait, 1.0, waits=True),
    Row("call on fresh slices", call_on_slices, cupy_call_on_slices, 1.0),
    Row("call with a keyword argument", keyword_call, cupy_call),
    beside_flat_call("call with a named tuple", lambda: record_call(Operands)),
    beside_flat_call("call with a dataclass", lambda: record_call(OperandFields)),
    beside_flat_call("call of a method", method_call),
    Row("allocate and drop 1 MiB", allocate_and_drop, lambda: allocate_and_drop(cupy), 1.5),
    Row("zeros(512)", zeros, lambda: zeros(cupy), 1.5),
    Row("fill", fill, cupy_fill, 1.0),
    Row("copy", copy, cupy_copy, 1.0),
    Row("read one element", read_element, lambda: read_element(cupy), 1.0, waits=True),
    Row("upload 2 KiB", upload, lambda: upload(cupy, "set"), 1.0),
    Row("upload 2 KiB to a new array", upload_to_new_array, lambda: upload_to_new_array(cupy), 1.0),
    Row(f"submit of {SUBMITTED} launches", submit, cupy_graph, 1.3),
    Row("one array on two queues", two_queues, cupy_two_streams, 1.0),
    Row("call on PyTorch tensors", lambda: plain_call(pytorch), triton_call, 1.0, vulkan=False),
    Row("call on CuPy arrays", lambda: plain_call(cupy), cupy_call, vulkan=False),
    Row("empty queue.native block", native_block, our_plain_call, vulkan=False),
]


def beside_peers(table, cuda):
    for row in ROWS:
        if table.wants(row.name):
            with table.row(row.name, ImportError):
                table.compare(row.name, on(cuda, row.ours), row.peer(), target=row.target)


def vulkan_beside_cuda(table, cuda):
    for row in ROWS:
        if row.vulkan and table.wants(name := f"Vulkan: {row.name}"):
            with table.row(name, AbsentError):
                ours = on(twin(cuda.info, "vulkan"), row.ours)
                peer = on(cuda, row.ours, "halden on CUDA")
                table.compare(name, ours, peer, target=None if row.waits else VULKAN_TARGET)


def main():
    options = parse_arguments(__doc__)
    with hal.use("cuda") as cuda:
        table = Table(cuda.info.name, options)
        beside_peers(table, cuda)
        vulkan_beside_cuda(table, cuda)
        table.finish()


if __name__ == "__main__":
    main()
