"""The stream engine's calls, in HIP."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from halden.backend import Priority, Triple, UnsupportedError, guard_lock
from halden.backend.streams import Aim, FreeingThread, KernelCall, Vendor
from halden_hip import hiprtc, runtime
from halden_hip.blocks import Blocks
from halden_hip.pool import Pool

_NULL_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = range(3)


class _Extra(ctypes.Structure):
    """A launch's `extra` list, in the only order that HIP takes, and the size that it points to.

    HIP 6 ignores that size and reads as much as the kernel takes. Newer releases refuse any size
    but zero for a kernel with no parameters. So buffers are always exactly whole.
    """

    _fields_ = (("words", ctypes.c_size_t * 5), ("size", ctypes.c_size_t))
    _BUFFER, _SIZE, _END = 1, 2, 3

    def __init__(self, parameters: ctypes.Array[ctypes.c_char]) -> None:
        self._parameters = parameters
        self.size = len(parameters)
        size = ctypes.addressof(self) + ctypes.sizeof(self.words)
        self.words[:] = (self._BUFFER, ctypes.addressof(parameters), self._SIZE, size, self._END)


def _extra(parameters: bytes) -> _Extra:
    return _Extra(ctypes.create_string_buffer(parameters, len(parameters)))


class HipVendor(Vendor):
    # HIP gives each branch of a graph a stream, and prepares packets only for a single chain.
    branching_graphs = False

    def __init__(self, ordinal: int, target: str) -> None:
        self._ordinal = ordinal
        self._target = target
        self._api = api = runtime.load()
        self._hip = hip = api.hip
        self._call = functools.partial(api.call_on, ordinal)
        self._has_other_devices = api.count_devices() > 1
        self.blocks = Blocks()
        self._freeing = FreeingThread()
        # In the default mode, a free would spoil the graph that any other library is capturing.
        mode = ctypes.c_int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        set_mode = api.library.function("hipThreadExchangeStreamCaptureMode")
        self._freeing.post(functools.partial(set_mode, ctypes.byref(mode)))
        self._pool: Pool | None = None
        #: The devices that may reach this one's memory.
        self._peers: set[int] = set()
        # A leaf lock, over the pool's creation and the peers.
        self._sharing_lock = guard_lock(threading.Lock())
        lowest, highest = self._call(hip.hipDeviceGetStreamPriorityRange)
        self._priorities = {"low": lowest, "normal": 0, "high": highest}
        self._never_recorded = self.create_event(timed=False)
        #: HIP may read a module's image at any time while the module is loaded.
        self._images: dict[int, bytes] = {}

    # Streams and events

    def create_stream(self, priority: Priority) -> int:
        flags, level = self._hip.hipStreamNonBlocking, self._priorities[priority]
        return int(self._call(self._hip.hipStreamCreateWithPriority, flags, level))

    def destroy_stream(self, stream: int) -> None:
        self._call(self._hip.hipStreamDestroy, stream)

    def stream_done(self, stream: int) -> bool:
        if stream == _NULL_STREAM:
            return bool(self._call(self._null_stream_done))
        return self._is_done(self._hip.hipStreamQuery(stream)[0])

    def _null_stream_done(self) -> tuple[int, bool]:
        return 0, self._is_done(self._hip.hipStreamQuery(_NULL_STREAM)[0])

    def _is_done(self, code: int) -> bool:
        if code and code != runtime.NOT_READY:
            raise self._api.error(code, f"work on hip:{self._ordinal}")
        return not code

    def adopt_stream(self, handle: int) -> int:
        if handle in (_NULL_STREAM, _LEGACY_STREAM):
            return _NULL_STREAM
        if handle == _PER_THREAD_STREAM:
            raise ValueError(
                "HIP's per-thread stream cannot be wrapped, since work may be submitted from "
                "another thread; pass a stream of its own"
            )
        code, owner = self._hip.hipStreamGetDevice(handle)
        if code:
            raise ValueError(f"{handle:#x} is not a HIP stream: {self._api.error(code, 'asking')}")
        if owner != self._ordinal:
            raise ValueError(f"stream {handle:#x} belongs to hip:{owner}, not hip:{self._ordinal}")
        return handle

    def wait_idle(self) -> None:
        self._call(self._hip.hipDeviceSynchronize)

    def create_event(self, timed: bool) -> int:
        flags = 0 if timed else self._hip.hipEventDisableTiming
        return int(self._call(self._hip.hipEventCreateWithFlags, flags))

    def record_event(self, event: int, stream: int) -> None:
        self._call(self._hip.hipEventRecord, event, stream)

    def event_done(self, event: int) -> bool:
        return self._is_done(self._hip.hipEventQuery(event)[0])

    def wait_event(self, stream: int, event: int) -> None:
        self._call(self._hip.hipStreamWaitEvent, stream, event, 0)

    def seconds_between(self, start: int, end: int) -> float:
        return float(self._call(self._hip.hipEventElapsedTime, start, end)) / 1000

    # Memory

    def allocate_device(self, nbytes: int, stream: int) -> int:
        address = int(self._call(self._hip.hipMalloc, nbytes))
        self.blocks.add(address, nbytes)
        return address

    def free_device(self, address: int, stream: int) -> None:
        self.blocks.remove(address)
        self._freeing.post(functools.partial(self._call, self._hip.hipFree, address))

    def trim_pool(self) -> None:
        self._freeing.wait()
        if self._pool is not None:
            self._pool.trim()

    def free_memory(self) -> int:
        """Blocks that wait to be freed do not count, so the core trims when it needs them."""
        idle = 0 if self._pool is None else self._pool.idle_bytes()
        return int(self._call(self._hip.hipMemGetInfo)[0]) + idle

    def open_pool(self) -> Pool:
        """The stream-ordered pool, which exists only once it is asked for."""
        with self._sharing_lock:
            if self._pool is None:
                pool = Pool(self._ordinal)
                for peer in self._peers:
                    pool.share_with(peer)
                self._pool = pool
            return self._pool

    def allocate_host(self, nbytes: int) -> int:
        hip = self._hip
        flags = hip.hipHostMallocPortable | hip.hipHostMallocMapped | hip.hipHostMallocCoherent
        return int(self._call(hip.hipHostMalloc, nbytes, flags))

    def free_host(self, address: int) -> None:
        self._freeing.post(functools.partial(self._call, self._hip.hipHostFree, address))

    def is_host(self, address: int) -> bool:
        attributes = self._api.call(self._hip.hipPointerGetAttributes, address)
        return bool(attributes.type == self._hip.hipMemoryType.hipMemoryTypeHost)

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        kind = self._hip.hipMemcpyKind.hipMemcpyDefault
        self._call(self._hip.hipMemcpyAsync, dst, src, nbytes, kind, stream)

    def enable_peer(self, peer: Vendor) -> bool:
        assert isinstance(peer, HipVendor)
        for one, other in ((self, peer), (peer, self)):
            if not self._api.call(self._hip.hipDeviceCanAccessPeer, one._ordinal, other._ordinal):
                return False
        # HIP picks which of the two devices runs a copy, so each must reach the other's memory.
        peer._share_with(self._ordinal)
        self._share_with(peer._ordinal)
        return True

    def _share_with(self, ordinal: int) -> None:
        hip = self._hip

        def enable_peer_access() -> tuple[int]:
            (code,) = hip.hipDeviceEnablePeerAccess(self._ordinal, 0)
            if code == hip.hipError_t.hipErrorPeerAccessAlreadyEnabled:
                hip.hipGetLastError()
                return (0,)
            return (code,)

        with self._sharing_lock:
            self._api.call_on(ordinal, enable_peer_access)
            if self._pool is not None:
                self._pool.share_with(ordinal)
            self._peers.add(ordinal)

    # Code

    def toolchain(self) -> str:
        return f"{self._target}, {hiprtc.load().toolchain()}"

    def compile(self, source: str) -> bytes:
        return hiprtc.load().compile(source, self._target)

    def load_module(self, image: bytes) -> int:
        module = int(self._call(self._hip.hipModuleLoadData, image))
        self._images[module] = image
        return module

    def unload_module(self, module: int) -> None:
        image = self._images.pop(module)
        self._call(self._hip.hipModuleUnload, module)
        del image

    def get_function(self, module: int, name: str, shared_memory: int = 0) -> int:
        return int(self._call(self._hip.hipModuleGetFunction, module, name.encode()))

    def launch(self, call: KernelCall, stream: int) -> None:
        extra = _extra(call.parameters)
        shape = *call.grid, *call.block, call.shared_memory
        launch = self._hip.hipModuleLaunchKernel
        self._call(launch, call.function, *shape, stream, None, ctypes.addressof(extra))

    def fast_launcher(
        self, function: int, parameters: ctypes.Array[ctypes.c_char], shared_memory: int
    ) -> Aim:
        """Newer runtimes refuse a stream that is not the current device's, and keep the error."""
        launch, get_device, set_device, fetch_error = (
            self._api.library.function(name)
            for name in ("hipModuleLaunchKernel", "hipGetDevice", "hipSetDevice", "hipGetLastError")
        )
        pointer = ctypes.c_void_p.from_param
        handle, extra = pointer(function), ctypes.byref(_Extra(parameters))
        ordinal, current = self._ordinal, ctypes.c_int()
        read_current = functools.partial(get_device, ctypes.byref(current))

        def aim(stream: int, grid: Triple, block: Triple) -> Callable[[], int]:
            shape = *grid, *block, shared_memory
            call = functools.partial(launch, handle, *shape, pointer(stream), None, extra)

            def fire() -> int:
                code: int = call()
                if code:
                    fetch_error()
                return code

            def switch_and_fire() -> int:
                read_current()
                previous = current.value
                if previous == ordinal:
                    return fire()
                try:
                    return set_device(ordinal) or fire()
                finally:
                    set_device(previous)

            return switch_and_fire if self._has_other_devices else fire

        return aim

    # Graphs

    def create_graph(self) -> int:
        return int(self._call(self._hip.hipGraphCreate, 0))

    def add_kernel_node(self, graph: int, after: Sequence[int], call: KernelCall) -> int:
        # HIP copies the parameters now.
        extra = _extra(call.parameters)
        node = self._hip.hipKernelNodeParams()
        node.func = call.function
        node.gridDim.x, node.gridDim.y, node.gridDim.z = call.grid
        node.blockDim.x, node.blockDim.y, node.blockDim.z = call.block
        node.sharedMemBytes = call.shared_memory
        node.extra = ctypes.addressof(extra)
        return self._add_node(self._hip.hipGraphAddKernelNode, graph, after, node)

    def add_copy_node(
        self, graph: int, after: Sequence[int], dst: int, src: int, nbytes: int
    ) -> int:
        add, kind = self._hip.hipGraphAddMemcpyNode1D, self._hip.hipMemcpyKind.hipMemcpyDefault
        return self._add_node(add, graph, after, dst, src, nbytes, kind)

    def _add_node(self, add: Any, graph: int, after: Sequence[int], *arguments: Any) -> int:
        nodes = (ctypes.c_size_t * len(after))(*after)
        first = ctypes.addressof(nodes) if after else None
        return int(self._call(add, graph, first, len(after), *arguments))

    def instantiate(self, graph: int) -> int:
        return int(self._call(self._hip.hipGraphInstantiateWithFlags, graph, 0))

    def set_kernel_node(self, executable: int, node: int, call: KernelCall) -> None:
        raise UnsupportedError("HIP graphs are never updated; see halden_hip.command_buffer")

    def launch_graph(self, executable: int, stream: int) -> None:
        self._call(self._hip.hipGraphLaunch, executable, stream)

    def destroy_executable(self, executable: int) -> None:
        self._call(self._hip.hipGraphExecDestroy, executable)
        # HIP 6 frees it only in the next blocking wait, and the engine always polls.
        self._call(self._hip.hipEventSynchronize, self._never_recorded)

    def destroy_graph(self, graph: int) -> None:
        self._call(self._hip.hipGraphDestroy, graph)
