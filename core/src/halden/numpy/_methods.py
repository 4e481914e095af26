"""What `hal.Array` and `hal.fuse` ask of the library. The runtime imports no other part of it."""

from typing import Any

import numpy as np

import halden as hal
import halden.numpy as namespace
from halden.numpy import _dtypes, _elementwise, _products, _statistics
from halden.numpy._elementwise import apply
from halden.numpy._fusion import call_fused
from halden.numpy._indexing import assign, get_item, set_item
from halden.numpy._operands import is_operand, placed
from halden.numpy._printing import represent, to_text

__all__ = ["assign", "call_fused", "get_item", "namespace", "represent", "set_item", "to_text"]

_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"
_UFUNCS = {name: each.ufunc for name, each in vars(_elementwise).items() if hasattr(each, "ufunc")}


def namespace_for(version: str | None) -> Any:
    if version is not None and version not in _VERSIONS:
        raise ValueError(f"Version {version!r} of the Array API Standard is not supported.")
    return namespace


def unary(name: str, x: hal.Array) -> Any:
    return getattr(namespace, name)(x)


def binary(name: str, a: Any, b: Any, other: Any) -> Any:
    """`other` is whichever of them the operator's owner is not."""
    if type(other) is not hal.Array and not is_operand(other):
        return NotImplemented
    return _products.matmul(a, b) if name == "matmul" else apply(_UFUNCS[name], (a, b))


def in_place(name: str, x: hal.Array, other: Any) -> Any:
    if not is_operand(other):
        return NotImplemented
    if name != "matmul":
        return apply(_UFUNCS[name], (x, other), x)
    product = _products.matmul(x, other)
    if product.shape != x.shape:
        raise ValueError(
            f"the product has the shape {product.shape}, so it cannot replace {x.shape}"
        )
    assign(x, product)
    return x


@placed
def self_equal(x: hal.Array) -> Any:
    """Also of records, times and dtypes that the device lacks, which only the host can compare."""
    if _dtypes.computable(x.dtype):
        return apply(np.equal, (x, x))
    values = x.numpy()
    return hal.array(values == values)


def contains(x: hal.Array, value: Any) -> Any:
    return is_operand(value) and _statistics.any(apply(np.equal, (x, value)))


def pickled(x: hal.Array) -> Any:
    """A NumPy array and no device, so that it loads on any machine."""
    return hal.array, (x.numpy(),)


class _Bare:
    """An array without the methods that NumPy's functions would call in place of their own."""

    def __init__(self, array: hal.Array) -> None:
        self._array = array
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size
        self.dtype = array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._array.__array__(dtype, copy)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: Any) -> Any:
        return self._array.numpy()[key]

    def __index__(self) -> int:
        return self._array.__index__()


def call_on_host(function: Any, types: Any, args: Any, named: Any) -> Any:
    if not all(issubclass(kind, (hal.Array, np.ndarray)) for kind in types):
        return NotImplemented

    def bare(value: Any) -> Any:
        return _Bare(value) if isinstance(value, hal.Array) else value

    args, named = tuple(map(bare, args)), {name: bare(value) for name, value in named.items()}
    return np.empty(0).__array_function__(function, (np.ndarray,), args, named)
