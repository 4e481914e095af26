"""Lays the operands of a launch out over as few axes as they allow.

An operand is an array, a number, a `Ramp` or a `Whole`. All but the last are broadcast, and `load`
reads any of them in a kernel. Planning needs only their `pattern`, so plans can be remembered.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import halden as hal

Shape: TypeAlias = tuple[int, ...]
#: An operand's shape and strides, and whether it is an array. None if it is the same everywhere.
Pattern: TypeAlias = tuple[Shape, Shape, bool] | None
#: The shape, strides and offset of a view. None if the operand is passed as it is.
Window: TypeAlias = tuple[Shape, Shape, int] | None
#: A kernel's arrays have at most 8 axes, and the parts of a complex number are one of them.
_MAX_RANK = 7
#: A ramp's commonest steps are compiled in, which saves a 64-bit product for each element.
_PLAIN_STEPS = {step: hal.constant(step) for step in (0, 1)}


class Ramp(NamedTuple):
    """Integers that take no memory: `start`, plus each index times its step."""

    shape: Shape
    steps: Shape
    start: int = 0


class Whole(NamedTuple):
    """An argument that each work item gets as it is, such as a table."""

    value: Any


class Axis(NamedTuple):
    extent: int
    #: The stride of each operand.
    steps: Shape


def load(operand: Any, index: Any) -> Any:
    """In a kernel. An array lacks the last axes if it is broadcast along them."""
    if isinstance(operand, Whole):
        return operand.value
    if isinstance(operand, tuple):
        return operand[0] + sum(i * step for i, step in zip(index, operand[1:], strict=False))
    return operand[index[: operand.ndim]] if isinstance(operand, np.ndarray) else operand


def load_all(operands: Any, index: Any) -> Any:
    return tuple(load(each, index) for each in operands)


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def with_length(shape: Shape, axis: int, n: int) -> Shape:
    return *shape[:axis], n, *shape[axis + 1 :]


def positions(shape: Shape, axes: Iterable[int]) -> Ramp:
    """Each element's place in C order along some of the axes."""
    counted = set(axes)
    extents = tuple(n if axis in counted else 1 for axis, n in enumerate(shape))
    return Ramp(extents, dense_strides(extents, 1))


def pattern(operand: Any) -> Pattern:
    if isinstance(operand, hal.Array):
        return operand.shape, operand.strides, True
    return (operand.shape, operand.steps, False) if type(operand) is Ramp else None


def common_shape(patterns: Iterable[Pattern]) -> Shape:
    shapes = [each[0] for each in patterns if each]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(shape_text, shapes))
        raise ValueError(f"operands could not be broadcast together with shapes {listed}") from None


def shape_text(shape: Shape) -> str:
    """As NumPy's messages write it."""
    return str(shape).replace(" ", "")


def axes_of(shape: Shape, patterns: Sequence[Pattern]) -> list[Axis]:
    """The patterns must broadcast to the shape."""

    def step(pattern: Pattern, back: int) -> int:
        return pattern[1][-back] if pattern and math.prod(pattern[0][-back:][:1]) != 1 else 0

    return [
        Axis(extent, tuple(step(p, back) if p and back <= len(p[0]) else 0 for p in patterns))
        for extent, back in zip(shape, range(len(shape), 0, -1), strict=True)
    ]


def largest(patterns: Sequence[Pattern]) -> int:
    """The number of the array that has the most elements of its own, whose layout matters most."""

    def size(pattern: Pattern) -> int:
        if not pattern or not pattern[2]:
            return 0
        return math.prod(n for n, step in zip(*pattern[:2], strict=True) if step)

    return max(range(len(patterns)), key=lambda number: size(patterns[number]))


def in_memory_order(axes: Iterable[Axis], operand: int) -> list[Axis]:
    """With the axis along which an operand's elements are closest last."""
    return sorted(axes, key=lambda axis: -abs(axis.steps[operand]) or -math.inf)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Joins neighbours that every operand steps through evenly, and drops those of length 1."""
    result: list[Axis] = []
    for extent, steps in axes:
        if extent == 1:
            continue
        if result and result[-1].steps == tuple(step * extent for step in steps):
            extent *= result.pop().extent
        result.append(Axis(extent, steps))
    return result


def is_read_along(along: Axis, kept: Sequence[Axis], operand: int) -> bool:
    """Whether neighbouring items read an operand better along an axis than across the others."""
    inner = kept[-1] if kept else Axis(1, along.steps)
    return inner.extent < 16 or not 0 < abs(inner.steps[operand]) < abs(along.steps[operand])


def pieces(axes: Sequence[Axis], others: int, count: int) -> Iterator[tuple[list[Axis], Shape]]:
    """The axes of each launch, and the offset of each of `count` operands in it.

    There is one, unless these and so many `others` are more axes than a kernel takes.
    """
    by_length = sorted(range(len(axes)), key=lambda number: axes[number].extent)
    surplus = by_length[: max(len(axes) + others - _MAX_RANK, 0)]
    rest = [axis for number, axis in enumerate(axes) if number not in surplus]
    for index in itertools.product(*(range(axes[number].extent) for number in surplus)):
        moves = [(i, axes[number].steps) for i, number in zip(index, surplus, strict=True)]
        yield rest, tuple(sum(i * steps[n] for i, steps in moves) for n in range(count))


def window(pattern: Pattern, axes: Sequence[Axis], operand: int, offset: int) -> Window:
    if pattern is None:
        return None
    shape, strides = [axis.extent for axis in axes], [axis.steps[operand] for axis in axes]
    while strides and not strides[-1]:
        del shape[-1], strides[-1]
    found = tuple(shape), tuple(strides)
    return None if (*found, True) == pattern and not offset else (*found, offset)


def viewed(operands: Sequence[Any], windows: Sequence[Window]) -> tuple[Any, ...]:
    """The arguments for a kernel."""
    arguments = []
    for number, view in enumerate(windows):  # A strict zip would add 0.3 µs to each launch.
        operand = operands[number]
        if view is None:
            arguments.append(operand)
        elif type(operand) is Ramp:
            arguments.append((operand.start + view[2], *[_PLAIN_STEPS.get(n, n) for n in view[1]]))
        else:
            arguments.append(operand.as_strided(*view))
    return tuple(arguments)


def group_size(largest: int = 256) -> int:
    """The items of a group that suit the current device, or 0 if it has no groups."""
    device = hal.device()
    if hal.Feature.GROUPS not in device.features:
        return 0
    limits = device.limits
    most = min(largest, limits.max_group_items, limits.max_group_size[0])
    if device.info.kind == "cpu":  # One core runs a group, so more than two vectors gain nothing.
        most = min(most, 32)
    return 1 << most.bit_length() - 1


def unravel(number: Any, shape: Any) -> Any:
    """In a kernel, the index of the element with a number.

    The library's kernels are written so that nothing in them needs a check, as a division by zero
    would. A single check doubles a kernel's code, and takes several times as long to compile.
    """
    index: Any = ()
    for extent in shape[:0:-1]:
        number, rest = divmod(number, max(extent, 1))
        index = (rest, *index)
    return (number, *index)
