"""Shapes, strides and element types, checked once and shared between arrays."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, TypeAlias

import numpy as np

from halden.compiler import dtypes
from halden.compiler.arguments import UnitArrayType
from halden.compiler.signature import MAX_RANK, ArgumentType, ArrayType
from halden.runtime.base.element_types import as_dtype, check_dtype, field_runs
from halden.runtime.base.mapped import as_numpy
from halden.runtime.base.sizes import Int64

#: Extents, or strides, with one number for each axis.
Shape: TypeAlias = tuple[int, ...]
MAX_NDIM = 32
#: No dtype has a larger unit, so no more than this matters of an address's alignment.
MAX_UNIT = 8
_MAX_BYTES = 1 << 62


class Layout:
    """Strides are in bytes. The elements lie in `[low, high)`, counted from the first one.

    `address` is any number that has the alignment that is known of the first element's address.
    If `fields_only`, the padding of its records may hold other fields, and must not be written.
    """

    __slots__ = (
        "contiguous", "dtype", "fields_only", "high", "key", "kind", "low", "nbytes", "repeats",
        "shape", "size", "strides", "unit", "words",
    )  # fmt: skip

    def __init__(
        self,
        shape: Shape,
        strides: Shape | None,
        dtype: np.dtype[Any],
        address: Any = 0,
        fields_only: bool = False,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.size = size = math.prod(shape)
        itemsize = natural = dtype.itemsize
        self.nbytes = size * itemsize
        in_order = True
        low, high = 0, itemsize if size else 0
        steps: list[int] = []
        for axis in range(len(shape) - 1, -1, -1):
            extent, stride = shape[axis], natural
            # The stride of an axis that is never stepped along must not make layouts differ.
            if extent > 1 and size:
                if strides is not None and strides[axis] != natural:
                    stride, in_order = strides[axis], False
                low += min(stride, 0) * (extent - 1)
                high += max(stride, 0) * (extent - 1)
            steps.insert(0, stride)
            natural *= extent or 1
        if max(natural, high - low) > _MAX_BYTES:
            raise OverflowError(f"{dtype} of shape {shape} is beyond the limit of 2**62 bytes")
        self.low: Int64 = low
        self.high: Int64 = high
        self.strides: Shape = tuple(steps)
        #: Whether it is broadcast, so that work items would race to write one element.
        self.repeats: bool = 0 in steps
        self.fields_only: bool = fields_only and field_runs(dtype) != ((0, itemsize),)
        #: Whether it is all the bytes from its first to its last, in C order.
        self.contiguous = in_order and not self.fields_only
        #: A power of two that its address and its strides are multiples of.
        self.unit = unit = math.gcd(_natural_unit(dtype), address, *steps)
        order = "c" if in_order else "rows" if steps[-1] == itemsize else "any"
        #: How a kernel sees it, if one can, and the same as text, which is quicker to look up.
        self.kind, self.key, count = _kernel_type(dtype, len(shape), order, unit)
        #: The launch words that follow its address.
        self.words: Shape = self._words(count)

    def words_as(self, kind: ArgumentType) -> Shape:
        """`words` for a parameter, which in a bundle may leave more strides open than `kind`."""
        assert isinstance(kind, ArrayType)
        return self._words(kind.stride_words)

    def _words(self, count: int) -> Shape:
        units = self.dtype.itemsize // self.unit
        shape = self.shape if units == 1 else (*self.shape, units)
        return shape + tuple([step // self.unit for step in self.strides[:count]])

    def matches(self, other: Layout) -> bool:
        same = (self.shape, self.strides, self.dtype) == (other.shape, other.strides, other.dtype)
        return same and self.fields_only == other.fields_only

    def describe(self) -> str:
        text = f"{self.dtype} of shape {self.shape}"
        return text if self.contiguous else f"{text} and strides {self.strides}"

    def arranged(self, shape: Shape, strides: Shape | None) -> Layout:
        """For some or all of the same elements."""
        layout: Layout = strided(shape, strides, self.dtype, self.unit, self.fields_only)
        return layout

    def restrided(self, shape: Any, strides: Any, offset: Any) -> Layout:
        """For elements anywhere between its lowest byte and its highest."""
        if _are_ints(shape) and _are_ints(strides):
            known: Layout | None = _restrided.get((self, shape, strides, offset))
            if known is not None:
                return known
        extents, steps = check_shape(shape), _integers(strides, "strides")
        if len(steps) != len(extents):
            raise ValueError(f"the shape {extents} and the strides {steps} differ in length")
        layout = strided(extents, steps, self.dtype, math.gcd(self.unit, offset), self.fields_only)
        if layout.size and not self.low - layout.low <= offset <= self.high - layout.high:
            raise ValueError(
                f"{layout.describe()} at offset {offset} reaches outside {self.describe()}"
            )
        _remember(_restrided, (self, extents, steps, offset), layout)
        return layout

    def field(self, names: Any) -> tuple[Layout, int]:
        """For a name or a list of names: the layout that it selects, and its offset."""
        dtype: Any = self.dtype
        if dtype.names is None:
            raise IndexError(f"an array of {dtype} has no fields, so it has no {names!r}")
        for name in [names] if isinstance(names, str) else names:
            if name not in dtype.fields:
                raise ValueError(f"there is no field {name!r}; the fields are {dtype.names}")
        if not isinstance(names, str):
            return strided(self.shape, self.strides, dtype[names], self.unit, True), 0
        dtype, offset = dtype.fields[names][:2]
        inner: Shape = ()
        while dtype.subdtype is not None:
            dtype, inner = dtype.base, inner + dtype.shape
        part = dense(inner, dtype)
        shape, strides = check_shape(self.shape + inner), self.strides + part.strides
        layout: Layout = strided(shape, strides, part.dtype, math.gcd(self.unit, offset), True)
        return layout, offset if layout.size else 0

    def reinterpreted(self, dtype: Any, address: int) -> Layout:
        """For the same bytes as another dtype, by the rules of NumPy's `view`."""
        key = self, dtype, address % MAX_UNIT
        is_key = isinstance(dtype, np.dtype) and dtype.names is None
        known: Layout | None = _reinterpreted.get(key) if is_key else None
        if known is not None:
            return known
        wanted, shape, strides = check_view_dtype(dtype), self.shape, self.strides
        old, new = self.dtype.itemsize, wanted.itemsize
        problem = ""
        if self.fields_only:
            problem = "it has only some of the bytes of its records; copy it with hal.array(x)"
        elif old != new and not shape:
            problem = "it has no axis whose length could change; reshape it to (1,)"
        elif old != new and strides[-1] != old:
            problem = "its last axis is not contiguous; copy it with hal.array(x)"
        elif old != new and shape[-1] * old % new:
            problem = f"its last axis has {shape[-1] * old} bytes, which is no multiple of {new}"
        if problem:
            raise ValueError(f"cannot view {self.describe()} as {wanted}, since {problem}")
        if old != new:
            shape, strides = (*shape[:-1], shape[-1] * old // new), (*strides[:-1], new)
        layout: Layout = strided(shape, strides, wanted, address % MAX_UNIT)
        if is_key:
            _remember(_reinterpreted, key, layout)
        return layout

    def index(self, key: Any) -> tuple[Layout, int]:
        """The layout that NumPy's basic indexing selects, and the offset of its first element."""
        parts: tuple[Any, ...] = tuple(key) if isinstance(key, tuple) else (key,)
        shape: list[int] = []
        strides: list[int] = []
        axis: Int64 = 0
        offset = 0
        for part in parts:
            is_int = type(part) is not bool and isinstance(part, (int, np.integer))
            if not (is_int or type(part) is slice or part is None or part is Ellipsis):
                raise NotBasicError
        for part in parts:
            if part is None:
                shape.append(1)
                strides.append(0)
            elif part is Ellipsis:
                end: Int64 = axis + max(len(self.shape) - _count_indices(parts), 0)
                shape += self.shape[axis:end]
                strides += self.strides[axis:end]
                axis = end
            elif axis == len(self.shape):
                count = _count_indices(parts)
                raise IndexError(f"{count} indices are too many for shape {self.shape}")
            elif isinstance(part, slice):
                start, stop, step = part.indices(self.shape[axis])
                shape.append(max(stop - start if step == 1 else -((start - stop) // step), 0))
                strides.append(self.strides[axis] * step)
                offset += self.strides[axis] * start
                axis += 1
            else:
                offset += self.strides[axis] * _position(part, self.shape[axis], axis)
                axis += 1
        if axis < len(self.shape):
            shape += self.shape[axis:]
            strides += self.strides[axis:]
        extents = tuple(shape) if len(shape) <= MAX_NDIM else check_shape(shape)
        layout: Layout = self.arranged(extents, tuple(strides))
        return layout, offset if layout.size else 0

    def reshape(self, shape: Any) -> Layout:
        extents = list(_integers(shape))
        if extents.count(-1) == 1:
            known = -math.prod(extents)
            if known > 0:
                extents[extents.index(-1)] = self.size // known
        if min(extents, default=0) < 0 or math.prod(extents) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        if self.contiguous:
            return self.arranged(check_shape(extents), None)
        try:
            strides = phantom(self, 0).reshape(check_shape(extents), copy=False).strides
        except ValueError:
            raise ValueError(
                f"cannot reshape {self.describe()} to {shape} without a copy; "
                "copy it first with hal.array(x)"
            ) from None
        return self.arranged(tuple(extents), strides)


@functools.cache
def _kernel_type(dtype: np.dtype[Any], ndim: int, order: Any, unit: int) -> tuple[Any, str, int]:
    kind: ArrayType | UnitArrayType
    if dtype in dtypes.PLAIN and unit == dtype.itemsize:
        kind = leaf = ArrayType(dtypes.PLAIN[dtype], ndim, order)
    else:
        kind = UnitArrayType(dtype, ndim, order, unit)
        leaf = kind.leaf
    if dtype.kind in "mM" or leaf.ndim > MAX_RANK:
        return None, "", 0
    return kind, repr(kind), leaf.stride_words


_natural_unit = functools.cache(dtypes.natural_unit)
strided = functools.lru_cache(maxsize=4096)(Layout)
_dense_layouts: dict[tuple[Any, Any], Layout] = {}
_restrided: dict[tuple[Any, ...], Layout] = {}
_reinterpreted: dict[tuple[Any, ...], Layout] = {}


def _are_ints(sizes: Any) -> bool:
    """Whether it is a tuple that may be a key: 2.0 and 2 are one key, but only one is a size."""
    return type(sizes) is tuple and not [n for n in sizes if type(n) is not int]


def _remember(layouts: dict[Any, Layout], key: Any, layout: Layout) -> None:
    if len(layouts) > 4096:
        layouts.clear()
    layouts[key] = layout


def dense(shape: Any, dtype: Any) -> Layout:
    """The C-contiguous layout for a user's shape and type."""
    is_key = type(shape) is int or _are_ints(shape)
    try:
        if is_key:
            return _dense_layouts[shape, dtype]
    except (KeyError, TypeError):
        pass
    layout: Layout = strided(check_shape(shape), None, check_dtype(dtype))
    if is_key and isinstance(dtype, str | type | np.dtype):
        _remember(_dense_layouts, (shape, dtype), layout)
    return layout


def check_shape(shape: Any, name: str = "shape") -> Shape:
    extents = _integers(shape, name)
    if len(extents) > MAX_NDIM:
        raise ValueError(f"{name} has {len(extents)} axes, and the limit is {MAX_NDIM}")
    if min(extents, default=0) < 0:
        raise ValueError(f"{name} cannot be negative, but is {shape}")
    return extents


def check_view_dtype(dtype: Any) -> np.dtype[Any]:
    """Bytes that are there already cannot be converted."""
    checked = check_dtype(dtype)
    if checked != as_dtype(dtype):
        raise TypeError(f"a view needs the native byte order, not {as_dtype(dtype)}")
    return checked


def phantom(layout: Layout, offset: int) -> np.ndarray[Any, Any]:
    """A NumPy array with no memory behind it, for NumPy's reasoning about strides. Never read."""
    return as_numpy(array_interface(layout, _MAX_BYTES + offset, True))


def array_interface(layout: Layout, address: int, readonly: bool) -> dict[str, Any]:
    """The fields that NumPy's array interface and CUDA's have in common.

    Records and bfloat16 are described as raw bytes.
    """
    return {
        "version": 3,
        "typestr": f"|V{layout.dtype.itemsize}" if layout.dtype.kind == "V" else layout.dtype.str,
        "shape": layout.shape,
        "strides": None if layout.contiguous else layout.strides,
        "data": (address, readonly),
    }


def _integers(shape: Any, name: str = "shape") -> Shape:
    if isinstance(shape, range):
        # As extents, range(n) starts with a zero, so a launch over it would do nothing.
        raise TypeError(f"{name} must be an int or a tuple of ints, not {shape!r}; give its length")
    try:
        if isinstance(shape, tuple | list) or getattr(shape, "ndim", None) == 1:
            return tuple(map(operator.index, shape))
        return (operator.index(shape),)
    except TypeError:
        raise TypeError(f"{name} must be an int or a tuple of ints, not {shape!r}") from None


def _count_indices(parts: Any) -> int:
    if len([part for part in parts if part is Ellipsis]) > 1:
        raise IndexError("an index can have only one ellipsis")
    return len([part for part in parts if part is not None and part is not Ellipsis])


class NotBasicError(Exception):
    """An index has a part other than an int, a slice, None and an ellipsis."""


def _position(index: Any, extent: int, axis: int) -> int:
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
    return int(index) % extent
