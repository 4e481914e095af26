"""A vendor for the stream engine that runs the real C++ on the host, and as late as it can."""

import collections
import ctypes
import functools
import itertools
import re
import struct
import subprocess

import numpy as np

from halden.backend import (
    DeviceInfo,
    Limits,
    OutOfMemoryError,
    codegen,
    streams,
)

PRELUDE = """
#include <math.h>
#include <string.h>
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(items)
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
template <class T> T atomicCAS_system(T* cell, T expected, T value) {
    return __sync_val_compare_and_swap(cell, expected, value);
}
template <class T> T atomicExch_system(T* cell, T value) {
    return __sync_lock_test_and_set(cell, value);
}
static void __threadfence_system() {}
#define EACH(index, extent) \\
    for (index.z = 0; index.z < extent.z; ++index.z) \\
    for (index.y = 0; index.y < extent.y; ++index.y) \\
    for (index.x = 0; index.x < extent.x; ++index.x)
template <class P> bool run(void (*kernel)(P), const unsigned* shape, const char* bytes, int size) {
    P parameters;
    if (size != sizeof parameters) return false;
    memcpy((void*)&parameters, bytes, size);
    gridDim = {shape[0], shape[1], shape[2]};
    blockDim = {shape[3], shape[4], shape[5]};
    EACH(blockIdx, gridDim) EACH(threadIdx, blockDim) kernel(parameters);
    return true;
}
"""
RUNNER = 'extern "C" bool run_{0}(unsigned* s, char* b, int n) {{ return run({0}, s, b, n); }}\n'
DIALECT = codegen.Dialect(
    subgroup_size=1, shuffle="{value}", ballot="{value}", half_to_float="0", float_to_half="0"
)
GRID = codegen.GridTarget(max_grid=(2, 2, 2), group_items=32)
LIMITS = Limits(
    memory=1 << 24, max_allocation=1 << 24, max_group_items=1024, max_group_size=(1024, 1024, 64),
    max_grid=GRID.max_grid, shared_memory=1000, subgroup_size=1, compute_units=1,
    max_binding=1 << 24, binding_alignment=1,
)  # fmt: skip
INFO = DeviceInfo(
    driver="late", ordinal=0, name="Late", kind="software", target="host", limits=LIMITS,
    features=frozenset(),
)  # fmt: skip


class LateVendor(streams.Vendor):
    """Queues everything until `finish`. A graph runs in the most reversed order it allows."""

    def __init__(self, compile_source):
        self.compile_source = compile_source
        self.handles = itertools.count(100)
        self.calls = collections.Counter()
        self.work, self.objects, self.blocks, self.unreached = {}, {}, {}, set()
        self.running = collections.Counter()

    def new(self, kind, value=None):
        self.calls[kind] += 1
        handle = next(self.handles)
        self.objects[handle] = value
        return handle

    def finish(self):
        for work in self.work.values():
            while work:
                work.popleft()()

    def create_stream(self, priority):
        handle = self.new("stream", priority)
        self.work[handle] = collections.deque()
        return handle

    def destroy(self, handle):
        del self.objects[handle]

    destroy_stream = destroy_graph = destroy_executable = unload_module = destroy

    def stream_done(self, stream):
        return not self.work[stream]

    def create_event(self, timed):
        return self.new("event", timed)

    def record_event(self, event, stream):
        self.unreached.add(event)
        self.work[stream].append(lambda: self.unreached.discard(event))

    def event_done(self, event):
        return event not in self.unreached

    def wait_event(self, stream, event):
        self.calls["wait"] += 1

    def seconds_between(self, start, end):
        assert self.objects[start]
        assert self.objects[end]
        return float(end - start)

    def allocate(self, nbytes, host):
        if nbytes > LIMITS.memory:
            raise OutOfMemoryError("too much")
        block = np.full(nbytes + 256, 0xA5, np.uint8)
        address = -(-block.ctypes.data // 256) * 256
        self.blocks[address] = block, nbytes, host
        return address

    def allocate_device(self, nbytes, stream):
        return self.allocate(nbytes, False)

    def allocate_host(self, nbytes):
        return self.allocate(nbytes, True)

    def free_host(self, address, stream=None):
        del self.blocks[address]

    free_device = free_host

    def trim_pool(self):
        self.calls["trim"] += 1

    def free_memory(self):
        return LIMITS.memory - sum(n for _, n, host in self.blocks.values() if not host)

    def is_host(self, address):
        return any(host and at <= address < at + n for at, (_, n, host) in self.blocks.items())

    def copier(self, dst, src, nbytes):
        assert not (self.is_host(dst) and self.is_host(src)), "the caller would have to wait"
        self.calls["copy"] += 1
        return lambda: ctypes.memmove(dst, src, nbytes)

    def copy(self, dst, src, nbytes, stream):
        self.work[stream].append(self.copier(dst, src, nbytes))

    def toolchain(self):
        return f"host {id(self)}"

    def compile(self, source):
        return self.compile_source(source)

    def load_module(self, image):
        return self.new("module", ctypes.CDLL(image.decode()))

    def get_function(self, module, name, shared_memory=0):
        function = self.objects[module][f"run_{name}"]
        function.restype = ctypes.c_bool
        return self.new("function", function)

    def run(self, call):
        shape = struct.pack("6I", *call.grid, *call.block)
        assert self.objects[call.function](shape, call.parameters, len(call.parameters))

    def launch(self, call, stream):
        self.calls["launch"] += 1
        self.work[stream].append(lambda: self.run(call))

    def fast_launcher(self, function, parameters, shared_memory):
        def aim(stream, grid, block):
            def fire():
                call = streams.KernelCall(function, grid, block, parameters.raw)
                self.work[stream].append(lambda: self.run(call))
                return 0

            self.calls["aim"] += 1
            return fire

        return aim

    def create_graph(self):
        return self.new("graph", {})

    def add_node(self, graph, after, action):
        nodes = self.objects[graph]
        assert len(set(after)) == len(after)
        node = next(self.handles)
        nodes[node] = 1 + max((nodes[earlier][0] for earlier in after), default=0), action
        return node

    def add_kernel_node(self, graph, after, call):
        return self.add_node(graph, after, lambda: self.run(call))

    def add_copy_node(self, graph, after, dst, src, nbytes):
        return self.add_node(graph, after, self.copier(dst, src, nbytes))

    def instantiate(self, graph):
        return self.new("instantiate", dict(self.objects[graph]))

    def set_kernel_node(self, executable, node, call):
        assert self.updates_running_graphs or not self.running[executable]
        self.calls["set node"] += 1
        nodes = self.objects[executable]
        nodes[node] = nodes[node][0], lambda: self.run(call)

    def launch_graph(self, executable, stream):
        nodes = sorted((depth, -n, run) for n, (depth, run) in self.objects[executable].items())
        self.running[executable] += 1
        self.work[stream] += [run for _, _, run in nodes]
        self.work[stream].append(lambda: self.running.subtract([executable]))


def host_compiler(program, folder):
    """A function that builds device source into a shared library, and gives its path as bytes."""
    numbers = itertools.count()

    @functools.cache
    def compile_source(source):
        names = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\S*\s+)?(\w+)', source)
        path = folder / f"{next(numbers)}.so"
        command = [program, "-O1", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        text = PRELUDE + source + "".join(map(RUNNER.format, names))
        subprocess.run(command, input=text, text=True, check=True, timeout=60)
        return str(path).encode()

    return compile_source
