"""The steps of a fused call, as a graph.

Nodes hold no arrays or numbers, and equal ones are one object. So a call that repeats another has
the same nodes, by which its kernels are found again.
"""

import dataclasses
import functools
from typing import Any, TypeVar, cast

from halden.numpy._axes import Shape
from halden.numpy._map import Function
from halden.numpy._reduce import Reducer

_N = TypeVar("_N", bound="Node")


@dataclasses.dataclass(eq=False, frozen=True)
class Node:
    shape: Shape
    #: None for a number, and for the terms of a reduction.
    dtype: Any


@dataclasses.dataclass(eq=False, frozen=True)
class Leaf(Node):
    #: Its place among the inputs.
    number: int
    #: The strides of an array, or the class of a number.
    form: Any


@dataclasses.dataclass(eq=False, frozen=True)
class Map(Node):
    function: Function
    sources: tuple[Node, ...]


@dataclasses.dataclass(eq=False, frozen=True)
class Reshape(Node):
    """It adds or drops axes of length 1."""

    source: Node


@dataclasses.dataclass(eq=False, frozen=True)
class Reduction(Node):
    """It keeps the reduced axes, with a length of 1."""

    reducer: Reducer
    terms: Map
    axes: Shape
    extra: Leaf


@functools.lru_cache(maxsize=1 << 14, typed=True)
def _shared(kind: Any, *fields: Any) -> Any:
    return kind(*fields)


def node(kind: type[_N], *fields: Any) -> _N:
    made: _N = _shared(cast(Any, kind), *fields)
    return made


def reshaped(source: Node, shape: Shape) -> Node:
    return source if source.shape == shape else node(Reshape, shape, source.dtype, source)


def sources_of(step: Node) -> tuple[Node, ...]:
    match step:
        case Map():
            return step.sources
        case Reshape():
            return (step.source,)
        case Reduction():
            return (step.terms,)
    return ()
