"""Checks fills, copies and updates, and turns them into steps."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend import MAX_UPDATE, Copy, Fill, Update
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.element_types import scalar_bytes, with_object_fields
from halden.runtime.base.layout import MAX_NDIM, Layout, dense, strided
from halden.runtime.commands import importing, strided_moves
from halden.runtime.memory.elements import Memory, RawMemory, speaks_dlpack, view_of
from halden.runtime.memory.pool import allocate
from halden.runtime.memory.producers import is_on_device, is_torch_bfloat16
from halden.runtime.ordering.issue import CommandStep, Step
from halden.runtime.ordering.storage import OVERWRITE, READ, UPDATE, View

_PATTERN_SIZES = 1, 2, 4, 8


def fill(device: DeviceState, dst: View, pattern: bytes) -> list[Step]:
    """`pattern` is one element, or for bytes what `fill_pattern` gave."""
    layout = dst.layout
    pattern = pattern[: (pattern * 2).index(pattern, 1)]  # Its shortest period.
    if layout.size and _is_solid(layout) and len(pattern) in _PATTERN_SIZES:
        use = dst.use(device, OVERWRITE, "dst")
        return [CommandStep(Fill(use.address + layout.low, layout.nbytes, pattern), [use])]
    dst.use(device, UPDATE, "dst")
    if not layout.size:
        return []
    if strided_moves.unit_of(dst) % len(pattern) == 0:
        return strided_moves.fill(device, dst, pattern)
    # No one store can write the pattern, so every element is a copy of one.
    element = allocate(device, "device", dense(layout.dtype.itemsize, "uint8"), None)
    steps = update(
        device, element, np.resize(np.frombuffer(pattern, np.uint8), element.layout.size)
    )
    repeated = strided(layout.shape, (0,) * len(layout.shape), layout.dtype)
    return steps + strided_moves.copy(device, dst, View(element.storage, 0, repeated))


def _is_solid(layout: Layout) -> bool:
    """Whether it has every byte from its lowest to its highest, in any order."""
    return layout.high - layout.low == layout.nbytes and not layout.fields_only


def copy(device: DeviceState, dst: View, src: View) -> list[Step]:
    """For views that `check_copy` has accepted."""
    to, source = dst.layout, src.layout
    whole = to.contiguous and source.contiguous
    whole = whole or (to.strides == source.strides and _is_solid(to))
    writing = dst.use(device, OVERWRITE if whole else UPDATE, "dst")
    reading = src.use(device, READ, "src")
    if not to.size:
        return []
    if not whole:
        return strided_moves.copy(device, dst, src)
    command = Copy(writing.address + to.low, reading.address + source.low, to.nbytes)
    return [CommandStep(command, [writing, reading])]


def update(device: DeviceState, dst: View, values: NDArray[Any]) -> list[Step]:
    """Steps that hold a copy of `values`, which `host_values` gave."""
    layout = dst.layout
    use = dst.use(device, OVERWRITE, "dst")
    if not layout.size:
        return []
    if layout.contiguous and layout.nbytes <= MAX_UPDATE:
        return [CommandStep(Update(use.address, values.tobytes()), [use])]
    staging = allocate(device, "pinned", dense(layout.shape, layout.dtype), None)
    np.copyto(staging.storage.block.host_array(staging.layout), values)
    staging.sync(True)
    return copy(device, dst, staging)


def fill_pattern(dst: Any, value: Any) -> bytes:
    layout = view_of(dst, "dst").layout
    if not isinstance(dst, RawMemory):
        return scalar_bytes(value, layout.dtype)
    if isinstance(value, np.number | np.bool_):
        pattern = value.tobytes()
    elif isinstance(value, bytes | bytearray):
        pattern = bytes(value)
    elif isinstance(value, int):
        pattern = scalar_bytes(value, layout.dtype, "the fill byte")
    else:
        raise TypeError(
            f"a buffer is filled with a byte, bytes or a NumPy scalar, not {type(value).__name__}"
        )
    if len(pattern) not in _PATTERN_SIZES:
        raise ValueError(f"a fill pattern has 1, 2, 4 or 8 bytes, not {len(pattern)}")
    if layout.nbytes % len(pattern):
        raise ValueError(f"dst has {layout.nbytes} bytes, which is no multiple of {len(pattern)}")
    return pattern


def check_copy(dst: View, src: View, raw: bool) -> None:
    """`raw` says that one of them is a buffer."""
    to, source = dst.layout, src.layout
    if raw:
        if to.nbytes != source.nbytes:
            raise ValueError(f"dst has {to.nbytes} bytes but src has {source.nbytes}")
        if not (to.contiguous and source.contiguous):
            raise ValueError("an array must be contiguous to be copied to or from a buffer")
    elif to.dtype != source.dtype:
        raise TypeError(f"dst is {to.dtype} but src is {source.dtype}; a kernel can convert them")
    elif to.shape != source.shape:
        raise ValueError(f"dst has shape {to.shape} but src has shape {source.shape}")
    if dst.overlaps(src):
        raise ValueError("dst and src overlap; copy through a third array")


def host_values(dst: Any, data: Any) -> NDArray[Any]:
    """Host data with the shape and type of `dst`. It may be strided, and share `data`'s memory."""
    layout = view_of(dst, "dst").layout
    if isinstance(data, Memory) or is_on_device(data):
        raise TypeError("the data is on a device already; use copy")
    untyped = isinstance(data, memoryview) and data.format in ("B", "c")
    if untyped or isinstance(data, (bytes, bytearray)) or isinstance(dst, RawMemory):
        raw = raw_bytes(data)
        if raw.size != layout.nbytes:
            raise ValueError(f"dst has {layout.nbytes} bytes but the data has {raw.size}")
        return raw.view(layout.dtype).reshape(layout.shape)
    # Only a dtype tells NumPy that a tuple is a record.
    tuples = layout.dtype.names and not isinstance(data, (np.ndarray, np.generic))
    values = _convert(
        to_numpy(data, with_object_fields(layout.dtype) if tuples else None), layout.dtype
    )
    if values.shape == layout.shape:
        return values
    try:
        return np.broadcast_to(values, layout.shape)
    except ValueError:
        raise ValueError(
            f"dst has shape {layout.shape} but the data has shape {values.shape}"
        ) from None


def to_numpy(data: Any, dtype: Any = None) -> NDArray[Any]:
    if _has_mask(data):
        raise TypeError("a masked array would lose its mask; pass x.filled(value)")
    # PyTorch's `__array__` refuses bfloat16.
    direct = hasattr(data, "__array__") and not is_torch_bfloat16(data)
    if not direct and speaks_dlpack(data):
        data = importing.to_numpy(data)
    return np.asarray(data, dtype)


def _has_mask(data: Any) -> bool:
    """Whether it is an array with masked elements, or lists and tuples that hold one."""
    if not isinstance(data, (list, tuple)):
        return hasattr(data, "filled") and np.ma.is_masked(data)
    level: list[Any] = [data]
    for _ in range(MAX_NDIM):
        items = list(itertools.chain.from_iterable(level))
        kinds = set(map(type, items))
        if [kind for kind in kinds if hasattr(kind, "filled")] and any(map(np.ma.is_masked, items)):
            return True
        if not [kind for kind in kinds if issubclass(kind, (list, tuple))]:
            break
        level = list({id(x): x for x in items if isinstance(x, (list, tuple))}.values())
    return False


def raw_bytes(data: Any) -> NDArray[np.uint8]:
    if isinstance(data, np.ndarray | np.generic) and not data.dtype.hasobject:
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    try:
        memory = memoryview(data)
    except (TypeError, ValueError):
        memory = None
    if memory is None or "O" in memory.format:
        raise TypeError(f"a buffer takes bytes or a numeric array, not {type(data).__name__}")
    return np.frombuffer(memory if memory.c_contiguous else memory.tobytes(), np.uint8)


def _convert(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if values.dtype == dtype:
        return values
    if dtype.names is not None and len(values.dtype.names or dtype.names) == len(dtype.names):
        return _convert_fields(values, dtype)
    if values.dtype == object:
        values = np.array(values.tolist(), dtype if dtype.kind == "S" else None).reshape(
            values.shape
        )
    if dtype.kind in "mM":
        return _convert_times(values, dtype)
    integers = values.dtype.kind in "iu" and dtype.kind in "iu"
    if values.size and not (integers or np.can_cast(values.dtype, dtype, "same_kind")):
        raise TypeError(f"dst is {dtype} but the data is {values.dtype}; convert it with astype")
    if integers and values.size:
        limits = np.iinfo(dtype)
        for extreme in (int(values.min()), int(values.max())):
            if not limits.min <= extreme <= limits.max:
                raise OverflowError(f"the data holds {extreme}, which is out of range for {dtype}")
    return values.astype(dtype)


def _convert_times(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An integer counts the dtype's units. Times may be rounded, but must be in range."""
    if values.dtype.kind in "iu" or not values.size:
        return _convert(values, np.dtype("int64")).astype(dtype)
    if values.dtype.kind in "UO":
        values = values.astype(f"{dtype.kind}8")
    if values.dtype.kind != dtype.kind:
        raise TypeError(f"dst is {dtype} but the data is {values.dtype}; convert it with astype")
    result = values.astype(dtype, casting="same_kind")
    if np.can_cast(values.dtype, dtype, "safe"):
        wrapped = values[(result.astype(values.dtype) != values) & ~np.isnat(values)]
        if wrapped.size:
            raise OverflowError(f"the data holds {wrapped[0]}, which is out of range for {dtype}")
    return result


def _convert_fields(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As in NumPy, records go by position, and a number goes to every field."""
    records, given = np.zeros(values.shape, dtype), values.dtype.names
    for number, name in enumerate(dtype.names or ()):
        field, part = records[name], values if given is None else values[given[number]]
        spread = np.expand_dims(
            part, tuple(range(values.ndim, values.ndim + field.ndim - part.ndim))
        )
        field[...] = _convert(spread, field.dtype)
    return records
