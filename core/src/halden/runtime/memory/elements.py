"""Strided memory as libraries describe it to each other, and the classes that stand for ours."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.runtime.base.element_types import unshared
from halden.runtime.base.layout import Layout, array_interface
from halden.runtime.base.mapped import as_numpy
from halden.runtime.ordering.storage import View

#: DLPack's device type and id.
Place = tuple[int, int]
HOST: Place = (1, 0)
CUDA, ROCM, UNNAMED = 2, 10, 12


class Elements:
    """Memory that `owner` keeps valid. `address` is that of the first element."""

    __slots__ = ("address", "layout", "owner", "place", "readonly")

    def __init__(
        self, place: Place, address: int, layout: Layout, readonly: bool, owner: object
    ) -> None:
        self.place, self.address, self.layout = place, address, layout
        self.readonly, self.owner = readonly, owner

    def is_writable(self) -> bool:
        return not (self.readonly or self.layout.repeats)

    def as_numpy(self) -> NDArray[Any]:
        """Unless the place is the host, it must never be read."""
        if self.layout.size:
            interface = array_interface(self.layout, self.address, self.readonly)
            return as_numpy(interface, self.owner).view(self.layout.dtype)
        empty = np.empty(self.layout.shape, self.layout.dtype)
        empty.flags.writeable = not self.readonly
        return empty


class Memory:
    """The base of `Array` and `Buffer`, which are a view and nothing more."""

    __slots__ = ("__weakref__", "_view")

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def device(self) -> Any:
        return self._view.storage.home(None).public


class TypedMemory(Memory):
    """The base of `Array`. Every operator reads these, and here they are compiled."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._view.layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = self._view.layout.dtype
        return dtype if dtype.names is None else unshared(dtype)

    @property
    def itemsize(self) -> int:
        return self._view.layout.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self._view.layout.shape)

    @property
    def size(self) -> int:
        return self._view.layout.size


class RawMemory(Memory):
    """The base of `Buffer`, whose bytes have no type."""

    __slots__ = ()


def view_of(value: Any, name: str = "the array") -> View:
    if isinstance(value, Memory):
        return value._view
    cure = "; share it with hal.from_dlpack(x)" if is_foreign(value) else ""
    raise TypeError(f"{name} must be a halden Array or Buffer, not {type(value).__name__}{cure}")


def is_foreign(value: Any) -> bool:
    """Whether it is an array that is neither ours nor NumPy's."""
    if isinstance(value, (Memory, np.ndarray, np.generic, type)):
        return False
    return speaks_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def speaks_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")
