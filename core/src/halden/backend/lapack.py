"""The factorisations of NumPy's LAPACK, which the core falls back on for every device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend.libraries import HostPlan, Library, Operand

_Array = NDArray[Any]
#: For each matrix, and for each of the n³ steps of an LU factorisation, on one core.
_MATRIX_SECONDS, _STEP_SECONDS = 1e-6, 1e-10


def _reporting(factorise: Callable[..., None]) -> Callable[..., None]:
    """NumPy does not say which matrix has failed, so the first is found by halving the stack.

    It and those after it hold nans.
    """

    def succeeds(arrays: tuple[_Array, ...], part: slice) -> bool:
        try:
            factorise(*[array[part] for array in arrays])
        except np.linalg.LinAlgError:
            return False
        return True

    def run(status: _Array, *arrays: _Array) -> None:
        status[...] = 0
        if succeeds(arrays, slice(None)):
            return
        low, high = 0, len(status)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if succeeds(arrays, slice(low, middle)) else (low, middle)
        status[low] = 1
        for array in arrays:
            array[low:] = np.nan

    return run


class HostLapack(Library):
    """A device that shares the host's cores may subclass it, and override `schedule`."""

    @classmethod
    def describe(cls) -> str:
        return f"that of NumPy {np.__version__}, {np.linalg.__path__[0]}"

    def schedule(self, run: Callable[..., None], count: int, seconds: float) -> HostPlan:
        """May spread `run` over cores. Each of its arrays has a first axis of length `count`."""
        return HostPlan(run, seconds)

    def _plan(self, run: Callable[..., None], a: Operand, effort: int) -> HostPlan:
        """`effort` is the cost beside that of an LU factorisation."""
        count, rows, columns = a.shape
        steps = rows * columns * (min(rows, columns) + 100)
        return self.schedule(run, count, count * effort * (_MATRIX_SECONDS + _STEP_SECONDS * steps))

    def solve(self, status: Operand, a: Operand, b: Operand) -> HostPlan:
        def run(a: _Array, b: _Array) -> None:
            b[...] = np.linalg.solve(a, b)

        return self._plan(_reporting(run), a, 1 + 3 * b.shape[2] // b.shape[1])

    def det(self, value: Operand, a: Operand, log: Operand | None = None) -> HostPlan:
        def run(value: _Array, a: _Array, log: _Array | None = None) -> None:
            if log is None:
                value[...] = np.linalg.det(a)
            else:
                value[...], log[...] = np.linalg.slogdet(a)

        return self._plan(run, a, 1)

    def cholesky(self, status: Operand, a: Operand) -> HostPlan:
        def run(a: _Array) -> None:
            a[...] = np.linalg.cholesky(a)

        return self._plan(_reporting(run), a, 1)

    def qr(self, a: Operand, q: Operand | None = None) -> HostPlan:
        def run(a: _Array, q: _Array | None = None) -> None:
            r: Any
            if q is None:
                r = np.linalg.qr(a, "r")
            else:
                q[...], r = np.linalg.qr(a, "complete" if q.shape[1] == q.shape[2] else "reduced")
            a[:, : r.shape[1]] = r

        return self._plan(run, a, 4 * (q.shape[2] // min(a.shape[1:]) if q else 1))

    def eigh(self, status: Operand, w: Operand, a: Operand, *, vectors: bool) -> HostPlan:
        def run(w: _Array, a: _Array) -> None:
            if vectors:
                w[...], a[...] = np.linalg.eigh(a)
            else:
                w[...] = np.linalg.eigvalsh(a)

        return self._plan(_reporting(run), a, 10)

    def eig(self, status: Operand, w: Operand, a: Operand, v: Operand | None = None) -> HostPlan:
        def run(w: _Array, a: _Array, v: _Array | None = None) -> None:
            if v is None:
                w[...] = np.linalg.eigvals(a)
            else:
                w[...], v[...] = np.linalg.eig(a)

        return self._plan(_reporting(run), a, 40)

    def svd(
        self,
        status: Operand,
        s: Operand,
        a: Operand,
        u: Operand | None = None,
        vh: Operand | None = None,
    ) -> HostPlan:
        def run(s: _Array, a: _Array, u: _Array | None = None, vh: _Array | None = None) -> None:
            if u is None or vh is None:
                s[...] = np.linalg.svd(a, compute_uv=False)
            else:
                u[...], s[...], vh[...] = np.linalg.svd(a, u.shape[1] == u.shape[2])

        return self._plan(_reporting(run), a, 20 * (u.shape[2] // a.shape[2] if u else 1))
