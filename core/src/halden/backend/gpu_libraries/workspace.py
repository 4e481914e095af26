"""The parts of a workspace."""

import numpy as np

from halden.backend.interfaces import MAX_UPDATE, Stream, Update
from halden.backend.libraries import Operand

POINTER_BYTES, INT_BYTES = 8, 4
_ALIGNMENT = 256


def parts(*sizes: int) -> list[int]:
    """The offset of each part, and then the size of the whole."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets


def item_bytes(stack: Operand) -> int:
    """Of each matrix or vector of a dense stack."""
    return stack.size // stack.shape[0] * stack.dtype.itemsize


def write_pointers(stream: Stream, table: int, stack: Operand, address: int) -> None:
    """Batched functions take the address of each matrix, in a table on the device."""
    steps = np.arange(stack.shape[0], dtype=np.uint64) * np.uint64(item_bytes(stack))
    data = (steps + np.uint64(address)).tobytes()
    for start in range(0, len(data), MAX_UPDATE):
        stream.execute(Update(table + start, data[start : start + MAX_UPDATE]))
