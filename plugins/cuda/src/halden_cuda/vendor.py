"""The stream engine's calls, in terms of the CUDA driver API.

Most go through cuda-bindings. Those made for every launch or polled in a wait go through ctypes,
and switch the context only if the driver objects.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from halden.backend import Copy, Fill, InvalidExecutableError, Priority, Update
from halden.backend.streams import Aim, KernelCall, Vendor
from halden_cuda import libcuda, nvrtc
from halden_cuda.context import Context
from halden_cuda.launch import LAST_DEFAULT_STREAM, AnyLauncher, Extra, Launcher
from halden_cuda.libcuda import NOT_READY
from halden_cuda.memory import Pool
from halden_cuda.target import Target

_LEGACY_STREAM = 1
_LOG_BYTES = 8192
_SHORT_BYTES = 1 << 20
_LOAD_CURES = {
    libcuda.NO_BINARY_FOR_GPU: "; build it for {target}, or as PTX",
    libcuda.UNSUPPORTED_PTX_VERSION: "; update the driver, or build a cubin for {target}",
}


class _Pointers(dict[int, Any]):
    """Handles, addresses and sizes as 64-bit arguments. The same few come again and again."""

    def __missing__(self, value: int) -> Any:
        if len(self) > 4096:
            self.clear()
        converted = self[value] = ctypes.c_void_p.from_param(value)
        return converted


_POINTERS = _Pointers()


class CudaVendor(Vendor):
    updates_running_graphs = True

    def __init__(self, ordinal: int, target: Target) -> None:
        self._driver = libcuda.load()
        self._target = target
        self.context = Context(ordinal)
        self._call = self.context.call
        self._pool = Pool(self.context)
        self._launcher = AnyLauncher()
        self._stack_lock = threading.Lock()
        function, pointer = self._driver.library.function, ctypes.c_void_p
        self._query_stream = function("cuStreamQuery", arguments=[pointer])
        self._query_event = function("cuEventQuery", arguments=[pointer])
        self._launch_graph = function("cuGraphLaunch", arguments=[pointer, pointer])
        # Converting arguments would cost these a third of their time, so they take `_POINTERS`.
        self._record, self._wait = function("cuEventRecord"), function("cuStreamWaitEvent")
        self._memsets = {size: function(f"cuMemsetD{8 * size}Async") for size in (1, 2, 4)}
        self._copy, self._upload = function("cuMemcpyAsync"), function("cuMemcpyHtoDAsync_v2")

    def _in_context(self, function: Any, *arguments: Any) -> bool:
        """Calls a ctypes function, and says whether it reported success and not "not ready"."""
        code = self.context.run(function, *arguments)
        if code and code != NOT_READY:
            raise self._driver.error(code, f"{function.__name__} failed")
        return not code

    # Streams and events

    def create_stream(self, priority: Priority) -> int:
        # The default priority is the lowest, so "low" cannot be below other libraries' streams.
        lowest, highest = self._call(cu.cuCtxGetStreamPriorityRange)
        number = {"low": lowest, "normal": max(lowest - 1, highest), "high": highest}[priority]
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._call(cu.cuStreamCreateWithPriority, int(flags), number))

    def destroy_stream(self, stream: int) -> None:
        self._call(cu.cuStreamDestroy, stream)

    def stream_done(self, stream: int) -> bool:
        if stream > LAST_DEFAULT_STREAM:
            code = self._query_stream(stream)
            if code == NOT_READY or not code:
                return not code
        return self._in_context(self._query_stream, stream)

    def adopt_stream(self, handle: int) -> int:
        if not 0 <= handle < 1 << 64:
            raise ValueError(f"{handle} is not a CUDA stream handle")
        if handle <= LAST_DEFAULT_STREAM:
            return handle or _LEGACY_STREAM
        if int(self._call(cu.cuStreamGetCtx, handle)) != self.context.handle:
            raise ValueError(
                f"stream {handle:#x} is not in the primary context of "
                f"cuda:{int(self.context.device)}; wrap it on the device that it was created on"
            )
        return handle

    def wait_idle(self) -> None:
        self._in_context(self._driver.library.function("cuCtxSynchronize", arguments=[]))

    def create_event(self, timed: bool) -> int:
        flags = cu.CUevent_flags
        flag = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        return int(self._call(cu.cuEventCreate, int(flag)))

    def record_event(self, event: int, stream: int) -> None:
        # The driver refuses a default stream of another context than the event's.
        if self._record(_POINTERS[event], _POINTERS[stream]):
            self._in_context(self._record, _POINTERS[event], _POINTERS[stream])

    def event_done(self, event: int) -> bool:
        code = self._query_event(event)
        if code == NOT_READY or not code:
            return not code
        return self._in_context(self._query_event, event)

    def wait_event(self, stream: int, event: int) -> None:
        knows_context = stream > LAST_DEFAULT_STREAM or self.context.is_current()
        if not knows_context or self._wait(_POINTERS[stream], _POINTERS[event], 0):
            self._in_context(self._wait, _POINTERS[stream], _POINTERS[event], 0)

    def seconds_between(self, start: int, end: int) -> float:
        # The bindings for CUDA 13 know only the version that drivers have had since 12.8.
        elapsed = self._driver.library.function("cuEventElapsedTime_v2", "cuEventElapsedTime")
        milliseconds = ctypes.c_float()
        if not self._in_context(
            elapsed, ctypes.byref(milliseconds), _POINTERS[start], _POINTERS[end]
        ):
            raise self._driver.error(NOT_READY, "cuEventElapsedTime failed")
        return milliseconds.value / 1000

    # Memory

    def allocate_device(self, nbytes: int, stream: int) -> int:
        return self._pool.allocate(nbytes, stream)

    def free_device(self, address: int, stream: int) -> None:
        self._pool.free(address, stream)

    def trim_pool(self) -> None:
        self._pool.trim()

    def free_memory(self) -> int:
        return self._pool.available()

    def allocate_host(self, nbytes: int) -> int:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self._call(cu.cuMemHostAlloc, nbytes, flags))

    def free_host(self, address: int) -> None:
        self._call(cu.cuMemFreeHost, address)

    def is_host(self, address: int) -> bool:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        code, kind = self.context.run(cu.cuPointerGetAttribute, attribute, address)
        return not code and bool(kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST)

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self._call(cu.cuMemcpyAsync, dst, src, nbytes, stream)

    def try_transfer(self, command: Fill | Copy | Update, stream: int) -> bool:
        """A short memset or copy is a cheaper call than a launch, and ends sooner."""
        if stream <= LAST_DEFAULT_STREAM:
            return False
        dst, on = _POINTERS[command.dst], _POINTERS[stream]
        if isinstance(command, Fill):
            size = len(command.pattern)
            if size > 4 or command.dst % size or command.nbytes > _SHORT_BYTES:
                return False
            value = int.from_bytes(command.pattern, "little", signed=True)
            return not self._memsets[size](dst, value, _POINTERS[command.nbytes // size], on)
        # Only with device memory on one side is a copy sure not to wait for the stream. From
        # pageable memory that holds up to 64 KiB, which the driver reads before it returns.
        if isinstance(command, Update):
            data = command.data
            return self._pool.holds(command.dst) and not self._upload(
                dst, data, _POINTERS[len(data)], on
            )
        if command.nbytes > _SHORT_BYTES or command.peer or not self._pool.holds(command.src):
            return False
        return not self._copy(dst, _POINTERS[command.src], _POINTERS[command.nbytes], on)

    def enable_peer(self, peer: Vendor) -> bool:
        return isinstance(peer, CudaVendor) and peer._pool.share_with(self.context)

    # Code

    def toolchain(self) -> str:
        return f"{nvrtc.load().toolchain()} for {self._target}"

    def compile(self, source: str) -> bytes:
        return nvrtc.load().compile(source, self._target, ["-DIN_PLACE=__grid_constant__"])

    def load_module(self, image: bytes) -> int:
        log = bytearray(_LOG_BYTES)
        option = cu.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        # The driver takes no length: it reads PTX up to a NUL.
        code, module = self.context.run(
            cu.cuModuleLoadDataEx, image + b"\0", 2, options, [log, len(log)]
        )
        if not code:
            return int(module)
        if code == libcuda.OUT_OF_MEMORY or int(code) in libcuda.STICKY:
            raise self._driver.error(int(code), "a module could not be loaded")
        cure = _LOAD_CURES.get(int(code), "").format(target=self._target)
        details = log.partition(b"\0")[0].decode(errors="replace")
        message = f"the driver refused the binary: {self._driver.explain(int(code))}{cure}"
        raise InvalidExecutableError(f"{message}\n{details}".strip())

    def unload_module(self, module: int) -> None:
        self._call(cu.cuModuleUnload, module)

    def get_function(self, module: int, name: str, shared_memory: int = 0) -> int:
        # Two things are otherwise put off until the first launch, which then waits for every
        # running kernel: loading the code, and growing the memory behind each thread's stack.
        function = self._call(cu.cuModuleGetFunction, module, name.encode())
        if self._driver.library.has("cuFuncLoad"):
            self._call(cu.cuFuncLoad, function)
        attribute = cu.CUfunction_attribute
        stack = self._call(
            cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function
        )
        if stack:
            with self._stack_lock:
                limit = cu.CUlimit.CU_LIMIT_STACK_SIZE
                if stack > self._call(cu.cuCtxGetLimit, limit):
                    self._call(cu.cuCtxSetLimit, limit, stack)
        if shared_memory:
            dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if shared_memory > self._call(cu.cuFuncGetAttribute, dynamic, function):
                self._call(cu.cuFuncSetAttribute, function, dynamic, shared_memory)
        return int(function)

    def launch(self, call: KernelCall, stream: int) -> None:
        function, arguments = self._launcher.function, self._launcher.prepare(call, stream)
        if stream <= LAST_DEFAULT_STREAM or function(*arguments):
            self._in_context(function, *arguments)

    def fast_launcher(
        self, function: int, parameters: ctypes.Array[ctypes.c_char], shared_memory: int
    ) -> Aim:
        return Launcher(function, parameters, shared_memory).aim

    # Graphs

    def create_graph(self) -> int:
        return int(self._call(cu.cuGraphCreate, 0))

    def add_kernel_node(self, graph: int, after: Sequence[int], call: KernelCall) -> int:
        extra = Extra.of(call.parameters)
        node = _kernel_node(call, extra)
        return int(self._call(cu.cuGraphAddKernelNode, graph, *_dependencies(after), node))

    def add_copy_node(
        self, graph: int, after: Sequence[int], dst: int, src: int, nbytes: int
    ) -> int:
        copy = cu.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice, copy.dstDevice = src, dst
        copy.WidthInBytes, copy.Height, copy.Depth = nbytes, 1, 1
        context = self.context.handle
        return int(self._call(cu.cuGraphAddMemcpyNode, graph, *_dependencies(after), copy, context))

    def instantiate(self, graph: int) -> int:
        return int(self._call(cu.cuGraphInstantiate, graph, 0))

    def set_kernel_node(self, executable: int, node: int, call: KernelCall) -> None:
        extra = Extra.of(call.parameters)
        self._call(cu.cuGraphExecKernelNodeSetParams, executable, node, _kernel_node(call, extra))

    def launch_graph(self, executable: int, stream: int) -> None:
        if stream <= LAST_DEFAULT_STREAM or self._launch_graph(executable, stream):
            self._in_context(self._launch_graph, executable, stream)

    def destroy_executable(self, executable: int) -> None:
        self._call(cu.cuGraphExecDestroy, executable)

    def destroy_graph(self, graph: int) -> None:
        self._call(cu.cuGraphDestroy, graph)


def _dependencies(nodes: Sequence[int]) -> tuple[list[Any], int]:
    return [cu.CUgraphNode(node) for node in nodes], len(nodes)


def _kernel_node(call: KernelCall, extra: Extra) -> Any:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func = call.function
    node.gridDimX, node.gridDimY, node.gridDimZ = call.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = call.block
    node.sharedMemBytes = call.shared_memory
    node.extra = extra.address
    return node
