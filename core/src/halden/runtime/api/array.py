"""Buffers, which are ranges of bytes, and arrays, which are typed and strided views of them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halden.records import MemoryKind
from halden.runtime.api.arithmetic import Arithmetic
from halden.runtime.api.seam import library
from halden.runtime.base import interrupts
from halden.runtime.base.element_types import unshared
from halden.runtime.base.layout import Layout, NotBasicError, check_view_dtype, dense
from halden.runtime.base.mapped import host_bytes
from halden.runtime.base.process import locked
from halden.runtime.base.waiting import FOREVER, Deadline, this_thread
from halden.runtime.commands import borrowing, creation, current, exporting, moves, transfer
from halden.runtime.commands.residency import SharedStorage
from halden.runtime.commands.slots import SlotStorage
from halden.runtime.memory import producers
from halden.runtime.memory.elements import Memory, RawMemory, TypedMemory, view_of
from halden.runtime.ordering import scheduler
from halden.runtime.ordering.issue import issue_all
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import READ, UPDATE, View
from halden.runtime.ordering.work import lend_stream

if TYPE_CHECKING:
    from halden.runtime.api.context import Context
    from halden.runtime.api.device import Device

#: The modules of `WeakKeyDictionary` and `WeakSet`.
_WEAK_TABLES = "weakref", "_weakrefset"


class _Shared(Memory):
    """What arrays and buffers have in common."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def device(self) -> Device: ...

    @property
    def context(self) -> Context | None:
        """The context among whose devices it moves, if it has one."""
        storage = self._view.storage
        return storage.context if isinstance(storage, SharedStorage) else None

    @property
    def nbytes(self) -> int:
        return self._view.layout.nbytes

    @property
    def readonly(self) -> bool:
        return self._view.is_readonly()

    @property
    def address(self) -> int:
        """The device address of the first element, for use inside `queue.native`."""
        storage = self._view.storage
        storage.check_live("the array")
        if storage.device is not storage.home(None):
            raise ValueError("a context's array has no one address; use a copy, x.to(device)")
        return storage.block.address + self._view.offset

    def free(self) -> None:
        """Frees the whole allocation in queue order, without waiting. Later use raises."""
        self._view.storage.free()

    def numpy(self, out: NDArray[Any] | None = None, timeout: float | None = None) -> NDArray[Any]:
        """Waits for the values, and gives a copy of them, or writes them to `out`."""
        if out is not None:
            _check_destination(out, self._view.layout)
        values = transfer.read(self._view, FOREVER if timeout is None else Deadline(timeout), out)
        if out is None:
            return values if values.dtype.names is None else values.view(unshared(values.dtype))
        if values is out:
            return out
        np.copyto(out, values)
        return out

    def copy_from(self, source: Any) -> None:
        """Queues a copy of host values, as they are now, or of an array on any device."""
        queue = current.queue_on(self._view.storage.home(None))
        if isinstance(source, Memory) or producers.is_on_device(source):
            borrowing.copy(queue, self, source)
        else:
            transfer.upload(queue, self._view, moves.host_values(self, source))

    def overlaps(self, other: Array | Buffer) -> bool:
        """Whether the two share a byte. Where that is too hard to tell, they are taken to."""
        return self._view.overlaps(view_of(other))

    def _part(self, layout: Layout, offset: int = 0) -> View:
        return View(self._view.storage, self._view.offset + offset, layout)

    def _state(self) -> str:
        storage = self._view.storage
        return "freed" if storage.keep_alive is None else f"on {storage.place()}"


class Buffer(_Shared, RawMemory):
    """A range of bytes. Get one from `device.allocator.allocate`, or as `array.buffer`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Buffer of {self.nbytes} bytes, {self._state()}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} cannot be copied or pickled; use its numpy()")

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, key: slice) -> Buffer:
        """A subspan. Unlike a list's slice, it must lie within the buffer."""
        if not isinstance(key, slice):
            raise TypeError(f"a buffer takes a slice of bytes, not {key!r}")
        if key.step not in (None, 1):
            raise ValueError(f"a subspan has no step, but this one has {key.step}; use view()")
        start, stop, _ = key.indices(self.nbytes)
        ends = [end for end in (key.start, key.stop) if end is not None]
        if start > stop or any(abs(end) > self.nbytes for end in ends):
            span = f"[{key.start}:{key.stop}]"
            raise ValueError(f"the subspan {span} is not within {self.nbytes} bytes")
        return Buffer(self._part(dense(stop - start, "uint8"), start))

    @property
    def memory(self) -> MemoryKind:
        return self._view.storage.block.allocation.memory

    def view(self, dtype: DTypeLike, shape: Any = None) -> Array:
        """An array over the first bytes, or without a shape, over all of them."""
        checked = check_view_dtype(dtype)
        if shape is None and self.nbytes % checked.itemsize:
            raise ValueError(f"{self.nbytes} bytes are no whole number of {checked}")
        layout = dense(self.nbytes // checked.itemsize if shape is None else shape, checked)
        if layout.nbytes > self.nbytes:
            raise ValueError(
                f"{layout.describe()} needs {layout.nbytes} bytes, but there are {self.nbytes}"
            )
        address = self._view.storage.block.address + self._view.offset
        if address % checked.alignment:
            raise ValueError(
                f"a view of {checked} must start at a multiple of {checked.alignment} "
                f"bytes, but the subspan starts at {self._view.offset}"
            )
        return Array(self._part(layout.reinterpreted(checked, address)))

    @interrupts.context_manager
    def map(self, timeout: float | None = None) -> Iterator[NDArray[np.uint8]]:
        """The bytes of pinned or mapped memory, in place, once earlier work on them has finished.

        Work on them that is submitted inside the block waits for its end.
        """
        view, storage, deadline = self._view, self._view.storage, Deadline(timeout)
        mode, host = READ if storage.readonly else UPDATE, storage.block.allocation.host
        use = view.use(storage.home(None), mode, "the buffer")
        if host is None:
            raise ValueError(
                "the host cannot address device memory; allocate with memory='pinned' or 'mapped'"
            )
        values = host_bytes(host + view.offset, self.nbytes, storage.keep_alive)
        if storage.readonly:
            values.flags.writeable = False
        queue = transfer.reading_queue(view, storage.device, mode)
        with locked():
            last = queue.last_pending()
        if last is not None:
            scheduler.wait_until_issued(last, deadline)
        queue = QueueState(queue.stream)  # Its own, so that the current queue goes on meanwhile.
        with lend_stream(queue, [use], deadline) as loan:
            scheduler.wait_for_serial(queue, loan.mark(), deadline)
            view.sync(to_device=False)
            try:
                yield values
            finally:
                view.sync(to_device=True)


class Array(_Shared, TypedMemory, Arithmetic):
    """A typed, strided view of device memory, with NumPy's operators and methods."""

    #: `_reflexive` is set only on the result of `x == x`.
    __slots__ = ("_reflexive",)

    def __repr__(self) -> str:
        # Debuggers and error messages call it, so it must neither raise nor use up an error.
        outer = this_thread.peeking
        try:
            this_thread.peeking = True
            return self._text(library().represent)
        except Exception as error:
            return self._summary(f", unreadable: {type(error).__name__}")
        finally:
            this_thread.peeking = outer

    def __str__(self) -> str:
        return self._text(library().to_text)

    def _text(self, show: Callable[[Array], str | None]) -> str:
        return (self._has_values() and show(self)) or self._summary()

    def _summary(self, remark: str = "") -> str:
        return f"<Array {self._view.layout.describe()}, {self._state()}{remark}>"

    def _has_values(self) -> bool:
        storage = self._view.storage
        return storage.keep_alive is not None and not isinstance(storage, SlotStorage)

    def __format__(self, spec: str) -> str:
        if spec and self.shape:
            raise TypeError(f"only one element takes a format, not the shape {self.shape}")
        return format(self.item(), spec) if spec else str(self)

    def __reduce__(self) -> Any:
        return library().pickled(self)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        """NumPy's indexing. Masks and integer arrays give a copy, and all else a view.

        A single element is a 0-d view.
        """
        try:
            return Array(self._view.index(key))
        except NotBasicError:
            pass
        gathered: Array = library().get_item(self, key)
        return gathered

    def __setitem__(self, key: Any, source: Any) -> None:
        try:
            target = self._view.index(key)
        except NotBasicError:
            target = None
        if target is None:
            library().set_item(self, key, source)
        elif isinstance(source, int | float | np.number) and target.layout.dtype.kind in "biufc":
            Array(target)._assign_number(source)
        elif not isinstance(source, Array):
            Array(target).copy_from(source)
        elif not target.is_same(source._view):  # As it is at the end of `x[1:] += 1`.
            library().assign(Array(target), source)

    def _assign_number(self, number: Any) -> None:
        """A number of a higher kind will do if nothing of it is lost, as 1 will for a bool."""
        kind = self.dtype.kind
        if kind in "biu" and isinstance(number, float | np.floating) and number.is_integer():
            number = int(number)
        if kind == "b" and isinstance(number, int | np.integer) and number in (0, 1):
            number = bool(number)
        element = moves.host_values(Array(self._part(self._view.layout.arranged((), ()))), number)
        queue = current.queue_on(self._view.storage.home(None))
        issue_all(queue, moves.fill(queue.device, self._view, element.tobytes()))

    def __eq__(self, other: object) -> Any:
        if other is not self:
            return library().binary("equal", self, other, other)
        # Weak references are compared with `if x == x`, which must hold for any array. The
        # standard library's tables get that answer with no launch and no wait, also for a nan.
        caller = sys._getframe().f_back
        if not self._has_values() or (caller and caller.f_globals.get("__name__") in _WEAK_TABLES):
            return True
        result = library().self_equal(self)
        result._reflexive = True
        return result

    def __ne__(self, other: object) -> Any:
        return library().binary("not_equal", self, other, other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self.size == 1:
            return bool(self.item())
        if hasattr(self, "_reflexive"):
            return True
        which = "an array with more than one element" if self.size else "an empty array"
        raise ValueError(f"The truth value of {which} is ambiguous. Use a.any() or a.all()")

    def __complex__(self) -> complex:
        return complex(self._element())

    def __float__(self) -> float:
        return float(self._element())

    def __int__(self) -> int:
        return int(self._element())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._element(), digits)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self)

    def _element(self) -> Any:
        if self._view.layout.shape:
            raise TypeError(f"only one element converts to a number, not the shape {self.shape}")
        return transfer.read(self._view, FOREVER).item()

    def item(self, *index: Any) -> Any:
        """Waits for the only element, or the one at an index, and gives it as a Python value."""
        where = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        if len(where) == 1:
            place = operator.index(where[0])
            if not -self.size <= place < self.size:
                raise IndexError(f"index {place} is out of bounds for size {self.size}")
            where = np.unravel_index(place % self.size, self.shape or (1,))[: self.ndim]
        element = self[where]
        if element.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return element.numpy().item()

    def tolist(self) -> Any:
        """Waits for the values, and gives them as nested lists."""
        return self.numpy().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("NumPy gets a copy of an Array; np.from_dlpack shares host memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule of its memory. `stream`, or on a CPU the host, waits for our work on it."""
        return exporting.to_capsule(self._view, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.place_of(self._view)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Only on a CUDA device. Unlike DLPack, it waits for our work on the array."""
        return exporting.to_cuda_interface(self._view)

    @property
    def buffer(self) -> Buffer:
        """The bytes from its lowest element to its highest."""
        return Buffer(self._view.as_bytes())

    @property
    def T(self) -> Array:  # noqa: N802
        return Array(self._part(self._view.layout.arranged(self.shape[::-1], self.strides[::-1])))

    def reshape(self, *shape: Any) -> Array:
        """A view with another shape. It raises if that would need a copy."""
        return Array(self._part(self._view.layout.reshape(shape[0] if len(shape) == 1 else shape)))

    def as_strided(self, shape: Any, strides: Any, offset: int = 0) -> Array:
        """Any view within its `buffer`. Strides and the offset from its first element are in bytes.

        A view with a stride of 0 is broadcast, and read-only.
        """
        return Array(self._view.restrided(shape, strides, operator.index(offset)))

    def view(self, dtype: DTypeLike) -> Array:
        """The same bytes as another dtype. Another item size changes the last axis's length."""
        address = self._view.storage.block.address + self._view.offset
        return Array(self._part(self._view.layout.reinterpreted(dtype, address)))

    def to(self, device: str | Device) -> Array:
        """A copy on a device, made in queue order without waiting."""
        return Array(creation.clone(self._view, creation.queue_for(device).device))

    def to_device(self, device: str | Device, /, *, stream: Any = None) -> Array:
        """The array API standard's `to`, which makes no copy of what is there already."""
        if stream is not None:
            raise ValueError("to_device takes no stream; choose a queue with hal.use")
        there = self.context is None and creation.queue_for(device).device.public is self.device
        return self if there else self.to(device)

    def copy(self) -> Array:
        """A contiguous copy."""
        copy: Array = library().namespace.array(self)
        return copy

    def flatten(self) -> Array:
        """A copy with one axis."""
        return self.copy().reshape(-1)

    def fill(self, value: Any) -> None:
        """Sets every element to a value."""
        self[...] = value


def _check_destination(out: Any, layout: Layout) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.dtype.newbyteorder("=") != layout.dtype:
        raise TypeError(f"out is {out.dtype} but the array is {layout.dtype}")
    if out.shape != layout.shape:
        raise ValueError(f"out has shape {out.shape} but the array has shape {layout.shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if any(step == 0 and n > 1 for step, n in zip(out.strides, out.shape, strict=True)):
        raise ValueError("out is broadcast, so its elements overlap")
