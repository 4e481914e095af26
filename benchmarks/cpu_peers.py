"""The peers' versions of `cpu_kernels`. Each function imports its peer, which may be absent."""

import functools
from types import SimpleNamespace

import numpy as np

OPENCL_SOURCE = """
#define GROUP 256
#define TILE 16

kernel void group_sums(global float *sums, global const float *x) {
    local float partial[GROUP];
    size_t me = get_local_id(0);
    partial[me] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (size_t reach = GROUP / 2; reach > 0; reach /= 2) {
        if (me < reach) partial[me] += partial[me + reach];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (me == 0) sums[get_group_id(0)] = partial[0];
}

kernel void matmul(global float *c, global const float *a, global const float *b, int n) {
    local float left[TILE][TILE], right[TILE][TILE];
    size_t x = get_local_id(0), y = get_local_id(1);
    size_t column = get_global_id(0), row = get_global_id(1);
    float total = 0;
    for (int tile = 0; tile < n / TILE; tile++) {
        left[y][x] = a[row * n + tile * TILE + x];
        right[y][x] = b[(tile * TILE + y) * n + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) total += left[y][k] * right[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[row * n + column] = total;
}
"""

WGSL_SOURCE = """
@group(0) @binding(0) var<storage, read_write> counts: array<i32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) { counts[id.x] += 1; }
"""


class MissingPeerError(Exception):
    """A peer is installed, but cannot run the comparison on this machine."""


ABSENT = ImportError, MissingPeerError


@functools.cache
def numba_kernels():
    import numba

    @numba.njit(parallel=True)
    def saxpy(y, x, a):
        for i in numba.prange(len(y)):
            y[i] += a * x[i]

    @numba.njit(parallel=True)
    def stencil(out, u):
        for i in numba.prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                around = u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                out[i, j] = np.float32(0.2) * around

    @numba.njit(parallel=True)
    def wave(y, x):
        for i in numba.prange(len(y)):
            y[i] = np.sin(x[i]) * np.exp(-x[i])

    @numba.njit(parallel=True)
    def increment(counts):
        for i in numba.prange(len(counts)):
            counts[i] += 1

    @numba.njit(parallel=True)
    def brighten(out, x):
        for i in numba.prange(x.shape[0]):
            for j in range(x.shape[1]):
                out[i, j] = np.float32(2) * x[i, j] + np.float32(1)

    @numba.njit(parallel=True)
    def scale_columns(out, x, weights):
        for i in numba.prange(x.shape[0]):
            for j in range(x.shape[1]):
                out[i, j] = weights[j] * x[i, j]

    @numba.njit(parallel=True)
    def row_sums(sums, a):
        for i in numba.prange(a.shape[0]):
            total = np.float32(0)
            for k in range(a.shape[1]):
                total += a[i, k]
            sums[i] = total

    @numba.njit(parallel=True)
    def histogram(counts, bins):
        # Numba has no atomics on the CPU, so each thread counts into a row of its own.
        threads = numba.get_num_threads()
        rows = np.zeros((threads, len(counts)), counts.dtype)
        for thread in numba.prange(threads):
            for i in range(len(bins) * thread // threads, len(bins) * (thread + 1) // threads):
                rows[thread, bins[i]] += 1
        for thread in range(threads):
            for each in range(len(counts)):
                counts[each] += rows[thread, each]

    kernels = saxpy, stencil, wave, increment, brighten, scale_columns, row_sums, histogram
    return SimpleNamespace(**{kernel.__name__: kernel for kernel in kernels})


@functools.cache
def pocl():
    import pyopencl as cl

    try:
        platforms = [each for each in cl.get_platforms() if "Portable Computing" in each.name]
    except cl.Error:
        platforms = []
    if not platforms:
        raise MissingPeerError("PyOpenCL finds no PoCL; install pocl-opencl-icd")
    device = platforms[0].get_devices(cl.device_type.CPU)[0]
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    name = " ".join(platforms[0].version.split()[2:4])
    try:
        program = cl.Program(context, OPENCL_SOURCE).build()
    except cl.RuntimeError as error:
        if "unknown target CPU" not in str(error):
            raise
        raise MissingPeerError(
            f"{name} is older than this processor; install a newer one"
        ) from error

    def upload(array):
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(context, flags, hostbuf=array)

    def download(buffer, like):
        result = np.empty_like(like)
        cl.enqueue_copy(queue, result, buffer)
        return result

    return SimpleNamespace(
        name=name,
        queue=queue,
        group_sums=program.group_sums,
        matmul=program.matmul,
        upload=upload,
        download=download,
    )


def warp_graph(items, launches):
    """A function that replays a graph of increments, and one that reads the counts."""
    import warp as wp

    wp.config.log_level = wp.LOG_WARNING

    @wp.kernel
    def increment(counts: wp.array(dtype=wp.int32)):
        counts[wp.tid()] += 1

    counts = wp.zeros(items, dtype=wp.int32, device="cpu")
    wp.launch(increment, dim=items, inputs=[counts], device="cpu")
    with wp.ScopedCapture(device="cpu") as capture:
        for _ in range(launches):
            wp.launch(increment, dim=items, inputs=[counts], device="cpu")
    counts.zero_()
    return functools.partial(wp.capture_launch, capture.graph), counts.numpy


def quadrants_increment(items):
    """A function that launches an increment on Vulkan and waits, and one that reads the counts."""
    import quadrants as qd

    try:
        qd.init(arch=qd.vulkan, enable_fallback=False, log_level=qd.ERROR)
    except RuntimeError as error:
        raise MissingPeerError(f"Quadrants cannot open Vulkan: {error}") from error
    counts = qd.field(qd.i32, shape=items)

    @qd.kernel
    def increment():
        for i in counts:
            counts[i] += 1

    def call():
        increment()
        qd.sync()

    return call, counts.to_numpy


def wgpu_increment(items):
    """As `quadrants_increment`, on lavapipe."""
    import wgpu

    adapters = [
        each
        for each in wgpu.gpu.enumerate_adapters_sync()
        if "llvmpipe" in each.info["device"] and each.info["backend_type"] == "Vulkan"
    ]
    if not adapters:
        raise MissingPeerError("wgpu finds no lavapipe")
    device = adapters[0].request_device_sync()
    counts = device.create_buffer(size=4 * items, usage="STORAGE|COPY_SRC")
    module = device.create_shader_module(code=WGSL_SOURCE)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    bindings = device.create_bind_group(
        layout=pipeline.get_bind_group_layout(0),
        entries=[{"binding": 0, "resource": {"buffer": counts}}],
    )

    def call():
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, bindings)
        work.dispatch_workgroups(items // 64)
        work.end()
        device.queue.submit([encoder.finish()])
        # The quickest wait that wgpu has. The public one adds a hop through a polling thread.
        device._poll_wait()

    return call, lambda: np.frombuffer(device.queue.read_buffer(counts), np.int32)
