"""Matrix products and asynchronous copies, with the rules that only a run can check."""

import ctypes
import functools
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halden.compiler import ir
from halden.compiler.evaluator import scalars
from halden.compiler.evaluator.memory import AccessHook
from halden.compiler.signature import Type
from halden.compiler.verifier import InvalidKernelError
from halden.records import MatrixUnit

_COPY_BYTES = 16
_WORDS = {1: "=16B", 2: "=8H", 4: "=4I", 8: "=2Q"}

_Indices = NDArray[np.intp]
_Halves = NDArray[np.uint16]


def blank(kind: Type) -> Any:
    """The poison of operands and of unfinished copies. It is a nan as any kind of float.

    The usual poison would pass for zero as a bfloat16.
    """
    return scalars.from_bits((1 << 64) - 1, kind)


def misaligned(address: int, alignment: int) -> None:
    raise InvalidKernelError(f"the address {address:#x} is not aligned to {alignment} bytes")


class _Copy(NamedTuple):
    array: list[Any]
    place: slice
    poison: list[Any]
    values: Sequence[Any]


class Copies:
    """The asynchronous copies of one work item. Each lands as late as it may."""

    def __init__(self, hook: AccessHook | None) -> None:
        self._hook = hook
        self._started: list[_Copy] = []
        self._batches: deque[list[_Copy]] = deque()

    def start(
        self, array: list[Any], kind: Type, offset: int, address: int, alignment: int, present: bool
    ) -> None:
        count = _COPY_BYTES // kind.size
        if offset % count or not 0 <= offset <= len(array) - count:
            raise InvalidKernelError(
                f"a copy to element {offset} of {len(array)} is misaligned or out of range"
            )
        data = bytes(_COPY_BYTES)
        if present:
            if address % (alignment := max(alignment, _COPY_BYTES)):
                misaligned(address, alignment)
            if self._hook:
                self._hook(address, _COPY_BYTES, False)
            data = ctypes.string_at(address, _COPY_BYTES)
        values: Sequence[Any] = struct.unpack(_WORDS[kind.size], data)
        if kind.is_signed or not kind.is_integer:
            values = [scalars.from_bits(bits, kind) for bits in values]
        copy = _Copy(array, slice(offset, offset + count), [blank(kind)] * count, values)
        array[copy.place] = copy.poison
        self._started.append(copy)

    def wait(self, pending: int) -> None:
        self._batches.append(self._started)
        self._started = []
        while len(self._batches) > pending:
            for array, place, poison, values in self._batches.popleft():
                if array[place] != poison:
                    raise InvalidKernelError(
                        f"element {place.start} was written while a copy to it was under way"
                    )
                array[place] = values


class Products:
    """The matrix products of one group. `arrays` are the shared arrays that hold operands.

    Teams do not wait for each other, so an operand must stay as it is from the barrier before its
    product to the barrier after it. Comparing values finds each race that could change a result.
    """

    def __init__(self, arrays: dict[str, list[Any]]) -> None:
        self._arrays = arrays
        self._at_barrier = {name: array.copy() for name, array in arrays.items()}
        self._read: list[tuple[ir.Scratch, _Indices]] = []

    def barrier(self) -> None:
        """Also called when the group ends."""
        for memory in {memory for memory, _ in self._read}:
            changed = self._now(memory) != _halves(self._at_barrier[memory.name], memory.type)
            if any(changed[indices].any() for other, indices in self._read if other == memory):
                raise InvalidKernelError(
                    f"an operand in {memory.name} was written with no barrier between that and "
                    "its product"
                )
        self._read.clear()
        self._at_barrier = {name: array.copy() for name, array in self._arrays.items()}

    def multiply(
        self, product: ir.MatrixMultiply, items: Sequence[tuple[tuple[int, int], list[float]]]
    ) -> None:
        """`items` has the offsets of the two operands, and the sums, of each item in order."""
        unit, (m, n, k) = product.unit, product.shape
        size, (rows, columns) = 1 << len(unit.items), _places(unit, m, n)
        bits = {each.memory: self._now(each.memory) for each in (product.left, product.right)}

        def operand(matrix: ir.Matrix, offset: int, shape: tuple[int, int]) -> NDArray[np.float32]:
            halves = bits[matrix.memory]
            indices = offset + _layout(shape, matrix.stride, matrix.transposed, unit.swizzled)
            if offset % (512 if unit.swizzled else 8) or offset < 0 or indices.max() >= halves.size:
                raise InvalidKernelError(
                    f"the {shape[0]} by {shape[1]} operand at {offset} in {matrix.memory.name} is "
                    "misaligned or out of range"
                )
            self._read.append((matrix.memory, indices))
            if unit.dtype == "float16":
                return halves[indices].view(np.float16).astype(np.float32)
            return (halves[indices].astype(np.uint32) << 16).view(np.float32)

        for first in range(0, len(items), size):
            offsets, sums = zip(*items[first : first + size], strict=True)
            if len(set(offsets)) > 1:
                raise InvalidKernelError("the items of a team disagree on an operand's offset")
            with np.errstate(all="ignore"):
                left = operand(product.left, offsets[0][0], (m, k))
                right = operand(product.right, offsets[0][1], (k, n))
                totals = np.array(sums, np.float32) + (left @ right)[rows, columns]
            for own, values in zip(sums, totals.tolist(), strict=True):
                own[:] = values

    def _now(self, memory: ir.Scratch) -> _Halves:
        return _halves(self._arrays[memory.name], memory.type)


def _halves(array: list[int], kind: Type) -> _Halves:
    """The first of a pair is the low half of its word."""
    return np.array(array, kind.dtype.newbyteorder("<")).view("<u2")


@functools.lru_cache(64)
def _layout(shape: tuple[int, int], stride: int, transposed: bool, swizzled: bool) -> _Indices:
    """Where each element of an operand is, from its offset."""
    line, place = np.indices(shape)[:: -1 if transposed else 1]
    indices: _Indices = line * stride + place
    if swizzled:
        indices = place // 64 * stride + line * 64 + (place % 64 ^ line % 8 * 8)
    return indices


@functools.lru_cache(64)
def _places(unit: MatrixUnit, m: int, n: int) -> _Indices:
    """The rows and the columns of a team's sums, by item and then by place in its array."""

    def spanned(steps: Sequence[tuple[int, int]]) -> _Indices:
        places = np.zeros((1, 2), np.intp)
        for step in steps:
            places = np.concatenate([places, places + step])
        return places

    height, width, _ = unit.shape
    fragments = np.array([(i, j) for i in range(0, m, height) for j in range(0, n, width)])
    own = (fragments[:, None] + spanned(unit.elements)).reshape(-1, 2)
    places: _Indices = np.moveaxis(spanned(unit.items)[:, None] + own, -1, 0)
    return places
