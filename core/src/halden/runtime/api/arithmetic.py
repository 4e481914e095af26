"""NumPy's operators and methods for `Array`, which the array library carries out."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from halden.runtime.api.seam import library

if TYPE_CHECKING:
    from halden.runtime.api.array import Array

_BINARY_OP, _COMPARE_OP = dis.opmap["BINARY_OP"], dis.opmap["COMPARE_OP"]
#: The arguments of `BINARY_OP` from this one on stand for `+=` and its like.
_FIRST_IN_PLACE = 13


def _unary(name: str) -> Callable[[Any], Array]:
    return lambda self: library().unary(name, self)


def _binary(name: str) -> Callable[[Any, Any], Array]:
    return lambda self, other, /: library().binary(name, self, other, other)


def _arithmetic(name: str) -> tuple[Callable[[Any, Any], Array], ...]:
    """An operator, its reflected form and its in-place form."""
    return (
        _binary(name),
        lambda self, other, /: library().binary(name, other, self, other),
        lambda self, other, /: library().in_place(name, self, other),
    )


def _method(name: str) -> Callable[..., Array]:
    def method(self: Any, /, *args: Any, **named: Any) -> Array:
        result: Array = getattr(library().namespace, name)(self, *args, **named)
        return result

    method.__name__, method.__doc__ = name, f"`halden.numpy.{name}` of this array."
    return method


class Arithmetic:
    """A base of `Array`."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")

    all, any = _method("all"), _method("any")
    argmax, argmin = _method("argmax"), _method("argmin")
    argsort, clip = _method("argsort"), _method("clip")
    conj, conjugate = _method("conj"), _method("conj")
    cumprod, cumsum = _method("cumprod"), _method("cumsum")
    dot, nonzero = _method("dot"), _method("nonzero")
    max, mean, min = _method("max"), _method("mean"), _method("min")
    prod, sum = _method("prod"), _method("sum")
    ravel, repeat, round = _method("ravel"), _method("repeat"), _method("round")
    squeeze, swapaxes, take = _method("squeeze"), _method("swapaxes"), _method("take")
    std, var = _method("std"), _method("var")

    def __divmod__(self, other: Any, /) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any, /) -> tuple[Array, Array]:
        return other // self, other % self

    def __contains__(self, value: Any, /) -> bool:
        return bool(library().contains(self, value))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return library().namespace_for(api_version)

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        """Without this, `np.sum(x)` would call `x.sum()`, and not give a NumPy value."""
        return library().call_on_host(function, types, args, named)

    @property
    def __array_priority__(self) -> float:
        """NumPy leaves an operator to the right operand if this is above the left one's.

        That of its scalars is -1e6, and that of its arrays 0. It asks in the same way for
        `host + x`, which is ours, and for `host += x`, which must update `host`. So only the
        instruction that is running can tell them apart.
        """
        caller = sys._getframe().f_back
        if caller is None:
            return -1.0
        opcode, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        is_plain = opcode == _COMPARE_OP or (opcode == _BINARY_OP and argument < _FIRST_IN_PLACE)
        return 1.0 if is_plain else -1.0

    @property
    def real(self) -> Array:
        """A view of the real parts."""
        result: Array = library().unary("real", self)
        return result

    @real.setter
    def real(self, values: Any) -> None:
        self.real[...] = values

    @property
    def imag(self) -> Array:
        """A view of the imaginary parts, or read-only zeros."""
        result: Array = library().unary("imag", self)
        return result

    @imag.setter
    def imag(self, values: Any) -> None:
        self.imag[...] = values

    @property
    def mT(self) -> Array:  # noqa: N802
        """A view with the last two axes swapped."""
        result: Array = library().unary("matrix_transpose", self)
        return result

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Array:
        """The values as another dtype, converted as NumPy does."""
        result: Array = library().namespace.astype(self, dtype, copy=copy)
        return result

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in this order, by default the reverse."""
        order = axes[0] if len(axes) == 1 else axes or None
        result: Array = library().namespace.transpose(self, order)
        return result
