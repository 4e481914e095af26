"""What a plugin implements to run products, transforms, sorts and factorisations with a library.

A library looks at the layouts and types of a call, and gives a plan or declines. The core checks
the operands, keeps the plan for calls like that one, allocates its workspace and puts it in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from halden.backend.interfaces import Device, Stream

#: halden's kernel for one small product takes sums of up to this many terms.
_SHORT_SUM = 128
#: A library has a cost for each matrix of a stack, which halden's kernels do not.
_TINY_WORK, _MANY = 256, 4096


@attrs.frozen
class Operand:
    """An array without its address. It is never empty.

    - `strides`: in elements. Those of an input may be zero or negative.
    - `alignment`: a power of two, from the item size up to 16, that divides its address.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    alignment: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def leading_dimension(self) -> tuple[bool, int] | None:
        """Whether its matrices lie row by row, and the step between those rows or else columns.

        It is None if BLAS cannot take them.
        """
        (rows, columns), (down, across) = self.shape[-2:], self.strides[-2:]
        if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
            return True, down if rows > 1 else columns
        if (rows == 1 or down == 1) and (columns == 1 or across >= rows):
            return False, across if columns > 1 else rows
        return None


def is_small_product(out: Operand, a: Operand, least_work: int) -> bool:
    """Whether `matmul` had better decline: for many tiny products, or for one small one.

    `least_work` is how many multiplications halden's kernel does while the library gets started.
    """
    *batch, rows, columns = out.shape
    k = a.shape[-1]
    if batch:
        return rows * k * columns <= _TINY_WORK and math.prod(batch) >= _MANY
    return rows * k * columns <= least_work and k <= _SHORT_SUM


@attrs.frozen
class StreamPlan:
    """Work on the library's stream.

    - `launch`: gets the address of each operand, and then of the workspace if there is one. It must
      queue the work, and is *serialised*.
    - `workspace`: how many bytes of device memory each launch needs.
    - `blocks`: true if `launch` may wait for the device, or take long. It then runs on a thread of
      its own, is not serialised, and so must use nothing of the stream but its `handle`.
    - `close`: should release what the plan owns. Its work has finished.
    """

    launch: Callable[..., object]
    workspace: int = 0
    blocks: bool = False
    close: Callable[[], object] | None = None


@attrs.frozen
class HostPlan:
    """Work on the host, once the queue's earlier work has finished.

    - `run`: gets a NumPy array for each operand, and must not keep them. With `Feature.HOST_MEMORY`
      they are the device's own memory. Otherwise the core copies them both ways.
    - `seconds`: roughly how long that takes. Up to 0.1 ms, it may run on the calling thread, and
      is then *serialised*.
    """

    run: Callable[..., object]
    seconds: float = math.inf


Plan: TypeAlias = StreamPlan | HostPlan


class Library:
    """A library's handles for one stream. A subclass overrides the routines that it has.

    Each routine may return None, to decline. Routines are called with no lock held, perhaps on
    several threads at once. What they write is dense, and overlaps no other operand.

    The matrices of a factorisation are a stack with one leading axis, of float32, float64,
    complex64 or complex128. Each lies column by column, as LAPACK has it, and the routine may
    overwrite them. It must set each matrix's int32 in `status`: to zero, or to anything else for a
    matrix that is singular, is not positive definite or does not converge. It need not compute
    the matrices that follow such a one.
    """

    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream

    @classmethod
    def describe(cls) -> str:
        """Should load the native library, and give its version and path.

        It raises `DriverUnavailableError`, with the cure, to have the library left out. It is
        called once, before there is any instance.
        """
        return f"{cls.__module__}.{cls.__qualname__}"

    def close(self) -> None:
        """Should release the handles. No queue uses them any more, and all plans are closed."""

    def matmul(self, out: Operand, a: Operand, b: Operand) -> Plan | None:
        """May set `out` to `a @ b`. All have one dtype, and the same leading axes, if any."""
        return None

    def fft(self, out: Operand, x: Operand, *, axes: tuple[int, ...], inverse: bool) -> Plan | None:
        """May transform complex numbers along axes, which ascend. Neither direction is scaled."""
        return None

    def rfft(self, out: Operand, x: Operand, *, axis: int) -> Plan | None:
        """May transform real numbers along an axis, to the first `n // 2 + 1` frequencies."""
        return None

    def irfft(self, out: Operand, x: Operand, *, axis: int) -> Plan | None:
        """May do the reverse of `rfft`, unscaled, and overwrite `x`.

        The frequencies that must be real are.
        """
        return None

    def sort(self, out: Operand, x: Operand, *, descending: bool) -> Plan | None:
        """May sort each row of a matrix of real numbers. A nan is greater than any number.

        The sort must be stable, which shows in the signs of zeros and the bits of nans.
        """
        return None

    def solve(self, status: Operand, a: Operand, b: Operand) -> Plan | None:
        """May replace `b` with the `x` of `a @ x = b`."""
        return None

    def lu(self, pivots: Operand, a: Operand) -> Plan | None:
        """May factorise square matrices as LAPACK's `getrf` does, whose int32 pivots count from 1.

        It serves for determinants, so a library needs only one of this and `det`.
        """
        return None

    def det(self, value: Operand, a: Operand, log: Operand | None = None) -> Plan | None:
        """May give the determinants, or with `log` their signs and their logarithms."""
        return None

    def cholesky(self, status: Operand, a: Operand) -> Plan | None:
        """May replace the lower triangle of `a` with its Cholesky factor. The rest is ignored."""
        return None

    def qr(self, a: Operand, q: Operand | None = None) -> Plan | None:
        """May leave R in the upper triangle of `a`, and the first columns of Q in `q`.

        `q` arrives as the first columns of the identity: all of them, or as many as `a` has.
        """
        return None

    def eigh(self, status: Operand, w: Operand, a: Operand, *, vectors: bool) -> Plan | None:
        """May give the ascending eigenvalues of Hermitian matrices, from their lower triangles.

        With `vectors`, it replaces the columns of `a` with the eigenvectors. `a` is finite.
        """
        return None

    def eig(self, status: Operand, w: Operand, a: Operand, v: Operand | None = None) -> Plan | None:
        """May give eigenvalues, and right eigenvectors of length 1, always as complex numbers.

        `a` is finite.
        """
        return None

    def svd(
        self,
        status: Operand,
        s: Operand,
        a: Operand,
        u: Operand | None = None,
        vh: Operand | None = None,
    ) -> Plan | None:
        """May give the descending singular values, and both `u` and `vh` or neither.

        `a` is finite, and has no more columns than rows. `u` is square, or has the shape of `a`.
        """
        return None


#: The names of the methods of `Library` that are routines.
ROUTINES = (
    "matmul", "fft", "rfft", "irfft", "sort", "solve", "lu", "det", "cholesky", "qr", "eigh", "eig",
    "svd",
)  # fmt: skip
RegisterLibrary = Callable[[str, str, type[Library]], None]
