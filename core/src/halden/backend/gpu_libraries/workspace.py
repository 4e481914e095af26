"""The parts of a workspace."""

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
