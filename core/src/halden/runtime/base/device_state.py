"""An open device: the backend's objects, the blocks that kernels report in, and its loss."""

from collections.abc import Callable
from typing import Any

from halden import backend
from halden.backend.interfaces import CommandBufferFactory
from halden.compiler import status
from halden.errors import DeviceLostError, UnsupportedError
from halden.records import Feature, TileSupport
from halden.runtime.base.failure import Failure, consequence, forget
from halden.runtime.base.mapped import MappedPool
from halden.runtime.base.process import LOCK
from halden.runtime.base.registry import Driver, OfferedLibrary


class DeviceState:
    """Its streams and its pools are kept by the modules that own them."""

    __slots__ = (
        "_tile_support", "allocator", "command_buffers", "driver", "heap_size", "host_memory",
        "info", "libraries", "lost", "mailboxes", "native", "native_streams", "on_loss",
        "output_blocks", "public", "status_blocks", "stopped", "uri",
    )  # fmt: skip

    def __init__(
        self,
        uri: str,
        driver: Driver,
        native: backend.Device,
        allocator: backend.Allocator,
        command_buffers: CommandBufferFactory,
    ) -> None:
        self.uri, self.driver, self.native = uri, driver, native
        self.info = native.info
        self.allocator, self.command_buffers = allocator, command_buffers
        self.host_memory: bool = Feature.HOST_MEMORY in self.info.features
        self.native_streams: bool = Feature.NATIVE_STREAMS in self.info.features
        self.status_blocks: MappedPool = MappedPool(allocator, status.STATUS_WORDS, 64)
        self.output_blocks: MappedPool = MappedPool(allocator, status.OUTPUT_WORDS, 1)
        self.mailboxes: MappedPool = MappedPool(allocator, status.MAILBOX_WORDS, 16)
        #: For kernels that allocate. None stands for the default.
        self.heap_size: int | None = None
        #: Those that its routines go to, in the order in which they are asked.
        self.libraries: list[OfferedLibrary] = []
        #: The `hal.Device` that stands for it.
        self.public: Any = None
        self.lost: Failure | None = None
        self.on_loss: list[Callable[[Failure], None]] = []
        #: At exit and in a forked child, our threads keep away from the driver.
        self.stopped = False
        self._tile_support: TileSupport | None = None

    def check(self) -> None:
        if self.lost is not None:
            forget(self.lost)
            raise consequence(self.lost.error)

    def require(self, feature: Feature, what: str) -> None:
        if feature not in self.info.features:
            raise UnsupportedError(f"{what} needs {feature.value!r}, which {self.uri} lacks")

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the backend outside the scheduler, which must still hear of a lost device."""
        self.check()
        try:
            return function(*args)
        except DeviceLostError as error:
            forget(self.lose(error))
            raise

    def tile_support(self) -> TileSupport:
        if self._tile_support is None:
            self._tile_support = self.call(self.native.tile_support)
        return self._tile_support

    def lose(self, error: Exception) -> Failure:
        """Fails all work, now and for good. It takes the lock, and can be repeated."""
        with LOCK:
            if self.lost is None:
                if not isinstance(error, DeviceLostError):
                    cause, error = error, DeviceLostError(f"{self.uri} was lost: {error!r}")
                    error.__cause__ = cause
                self.lost = Failure(error)
            for listener in self.on_loss:
                listener(self.lost)
            return self.lost

    def stop(self, reason: DeviceLostError | None = None) -> None:
        """Calls no driver and wakes no thread. With a reason, every later use raises that."""
        self.stopped = True
        if reason is not None:
            self.lost = Failure(reason)
            forget(self.lost)


#: Every device that this process, or the one that it was forked from, has opened.
opened: list[DeviceState] = []
