"""Indexing with arrays of integers, and assignment through a mask."""

from __future__ import annotations

import attrs

from halden.compiler import fold, ir
from halden.compiler.frontend import (
    conversions,
    elements,
    elementwise,
    extents,
    iteration,
    sequences,
)
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import Exprs
from halden.compiler.frontend.values import (
    Array,
    Slice,
    Static,
    Tuple,
    Value,
    is_none,
    kind_of,
)

_NO_MASKS = "use np.where(mask, x, y), or assign a number through the mask"


def _keys(key: Value) -> tuple[Value, ...]:
    return key.items if isinstance(key, Tuple) else (key,)


def applies(container: Value, key: Value) -> bool:
    """Whether this is what NumPy calls advanced indexing."""
    return isinstance(container, Array) and any(
        elementwise.has_axes(item) or isinstance(item, Tuple) for item in _keys(key)
    )


def _is_mask(key: Value) -> bool:
    return isinstance(key, Array) and key.dtype == bool


class _Selection:
    """The elements that an index with arrays in it selects. They have the constant `shape`."""

    def __init__(self, b: Builder, array: Array, key: Value) -> None:
        elements.require_number(array)
        keys = [b.keep(item) for item in _keys(key)]
        # Beside an array, an integer counts as one too.
        places = [n for n, item in enumerate(keys) if not isinstance(item, Slice | Static)]
        adjacent = places[-1] - places[0] == len(places) - 1
        self._b, self._array = b, array
        indices = {n: self._index(keys[n]) for n in places}
        common = elementwise.common_shape(list(indices.values()))
        basic = [sequences.WHOLE if n in indices else item for n, item in enumerate(keys)]
        view = sequences.view(b, array, Tuple(tuple(basic)))
        self._view = attrs.evolve(view, name=array.name) if view.shape == array.shape else view
        dots = next((n for n, item in enumerate(keys) if sequences.is_ellipsis(item)), len(keys))
        self._indices = {
            (n if n < dots else len(view.shape) - len(keys) + n): elementwise.broadcast_to(
                b, index, tuple(map(fold.index, common))
            )
            for n, index in indices.items()
        }
        others = [n for n in range(len(view.shape)) if n not in self._indices]
        rest = view.part(view.offset, tuple(view.shape[n] for n in others))
        lengths = extents.shape_of(extents.fixed(b, rest))
        self._others, self._first = others, min(self._indices) if adjacent else 0
        self._rank = len(common)
        self.shape = *lengths[: self._first], *common, *lengths[self._first :]

    def _index(self, key: Value) -> Array:
        index = extents.fixed(self._b, elementwise.as_array(self._b, key))
        if _is_mask(index):
            raise Refusal("the shape that a mask selects is known only at run time", _NO_MASKS)
        if index.dtype.kind not in "iu":
            raise Refusal(f"arrays used as indices must be of integer type, not {index.dtype}")
        return index

    def detach(self) -> None:
        """Keeps the indices as they are while the array is written."""
        b, array = self._b, self._array
        for axis, index in self._indices.items():
            if iteration.may_overlap(b, index, array):
                self._indices[axis] = iteration.copy(b, index)

    def element(self, position: Exprs) -> Array:
        b, end = self._b, self._first + self._rank
        chosen = position[self._first : end]
        indices = dict(zip(self._others, position[: self._first] + position[end:], strict=True))
        for axis, index in self._indices.items():
            number = elements.load(b, iteration.at(index, chosen))
            given = conversions.integer(b, number, "an index", saturate=True)
            indices[axis] = sequences.checked_index(b, self._view, axis, {axis: given})
        return iteration.at(self._view, [indices[n] for n in sorted(indices)])


def gather(b: Builder, array: Array, key: Value) -> Array:
    selection = _Selection(b, array, key)
    result = iteration.generate(
        b, selection.shape, lambda place: elements.load(b, selection.element(place.indices))
    )
    b.unordered.add(result.memory)
    return result


def scatter(b: Builder, array: Array, key: Value, value: Value) -> None:
    kind = kind_of(array.dtype, False)
    if isinstance(key, Array) and _is_mask(key):
        _fill_where(b, array, key, value)
        return
    selection = _Selection(b, array, key)
    selection.detach()
    if isinstance(value, Array):
        source = elementwise.converted(b, value, array.dtype)
    else:
        source = elementwise.from_items(b, value, kind.dtype)
    shape = tuple(map(fold.index, selection.shape))
    _, (source,) = elementwise.fitted(b, source.part(source.offset, shape), [source], apart=True)
    with iteration.each(b, shape) as place:  # Every check comes before any store.
        selection.element(place.indices)
    # In order, since of the writes to one element the last wins.
    with iteration.loops(b, shape) as position:
        number = elements.load(b, iteration.at(source, position))
        elements.store(b, selection.element(position), number)


def _fill_where(b: Builder, array: Array, mask: Array, value: Value) -> None:
    if elementwise.has_axes(value) or isinstance(value, Tuple) or is_none(value):
        raise Refusal("a kernel assigns only one number through a mask", _NO_MASKS)
    elements.require_number(array)
    array, mask = extents.fixed(b, array), extents.fixed(b, mask)
    if mask.shape != array.shape[: len(mask.shape)]:
        shown = (extents.shown(extents.shape_of(each)) for each in (mask, array))
        raise Refusal("boolean index of shape {} did not match indexed array of {}".format(*shown))
    number = conversions.construct_number(b, value, kind_of(array.dtype, False), storing=True)
    mask = elementwise.unshared(b, mask, array)
    with iteration.each(b, array.shape) as place:
        chosen: ir.Expr = elements.load(
            b, iteration.at(mask, place.indices[: len(mask.shape)])
        ).exprs[0]
        with iteration.when(b, chosen):
            elements.store(b, iteration.at(array, place.indices), number)
