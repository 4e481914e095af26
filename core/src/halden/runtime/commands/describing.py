"""Makes the `Signature` of a flattened call, and learns which attributes the kernel reads."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from halden.compiler import arguments, frontend
from halden.compiler.arguments import (
    Argument,
    RecordType,
    RefusedType,
    Signature,
    TupleType,
)
from halden.compiler.translation import Options, Translation
from halden.errors import CompileError
from halden.runtime.base.layout import Layout, Shape, dense
from halden.runtime.commands import compound, constants
from halden.runtime.commands.arguments import ScalarSlot, array_refusal, leaf_type
from halden.runtime.commands.flattening import Flat, Form, Place, place_of
from halden.runtime.ordering.storage import View

#: CUDA and HIP are sure to take 512 words. Up to 38 go to the launch's status, shape and plan.
MAX_WORDS = 470


class Description:
    """One call. Without `flat`, the `leaves` are its arguments themselves."""

    def __init__(
        self,
        places: Sequence[Place],
        leaves: list[Any],
        flat: Flat | None,
        rank: int,
        size: Shape | None,
    ) -> None:
        #: Whether the kernel read an attribute that the call did not pass.
        self._discovered = False
        #: The records by place, until the translation is done. Its garbage has cycles, which must
        #: not keep their arrays alive.
        self._records: dict[Place, Any] = dict(flat.objects) if flat else {}
        #: That of each leaf. It grows as attributes are discovered, as the parameters do.
        self._shapes: list[Shape] = []
        reader = _Reader(flat or Flat(), self._noting(leaves), self._discover)
        self.signature = Signature(tuple(map(reader.argument, places)), rank, size)
        #: The `Flat.key` of the calls that have this signature.
        self.key = list(reader.entries.values())
        if self.key:
            _check_words(places, self.signature)

    def translate(self, function: Callable[..., Any], options: Options) -> Translation | None:
        """None if the call must be flattened again, since it lacks an attribute."""
        try:
            translation = frontend.translate(function, self.signature, options, self._shapes)
        except CompileError:
            if self._discovered:
                return None
            raise
        finally:
            self._records.clear()
        if self._discovered:
            return None
        info = translation.kernel.info
        if info.allocates and (count := len(info.word_types) - 1 - info.rank) > MAX_WORDS:
            raise ValueError(
                f"{info.name}: its arguments and its heap take {count} words, and the limit is "
                f"{MAX_WORDS}; put numbers in an array, or arrays of one shape in a larger one"
            )
        return translation

    def _noting(self, leaves: list[Any]) -> Iterator[Any]:
        arrays = [leaf.layout if isinstance(leaf, View) else leaf for leaf in leaves]
        self._shapes += [x.shape if isinstance(x, Layout | np.ndarray) else () for x in arrays]
        return iter(leaves)

    def _discover(self, form: Form, name: str) -> Argument | None:
        is_slot = name in compound.members(form.cls)
        if name in form.names or not (is_slot or form.has_dict):
            return None
        self._discovered = True
        place, flat = form.learn(name), Flat()
        flat.add_all([place], [compound.attribute(self._records[form.place], name)])
        self._records |= flat.objects
        for number in flat.foreign:
            # Only a call can borrow it. This ends the translation, and the next one has the array.
            if not isinstance(flat.leaves[number], np.ndarray | ScalarSlot):
                return RefusedType("is not borrowed yet")
        reader = _Reader(flat, self._noting(flat.leaves), self._discover)
        return None if reader.is_absent(place) else reader.argument(place)


class _Reader:
    """Puts the leaves and the key of a `Flat` together again."""

    def __init__(
        self,
        flat: Flat,
        leaves: Iterator[Any],
        discover: Callable[[Form, str], Argument | None],
    ) -> None:
        self._objects, self._leaves, self._discover = flat.objects, leaves, discover
        self.entries = {place_of(entry): entry for entry in flat.key}

    def is_absent(self, place: Place) -> bool:
        return self.entries.get(place) is place

    def argument(self, place: Place) -> Argument:
        entry = self.entries.get(place)
        if entry is None:
            return _leaf(next(self._leaves), place.name)
        if isinstance(entry, Form):
            pairs = zip(entry.names, entry.places, strict=True)
            items = {name: self.argument(at) for name, at in pairs if not self.is_absent(at)}
            discover = functools.partial(self._discover, entry)
            return RecordType(entry.cls, (*items,), (*items.values(),), functools.cache(discover))
        form, detail = entry
        if isinstance(detail, str):
            return RefusedType(detail)
        match form.kind:
            case compound.Kind.TUPLE:
                return TupleType(tuple(map(self.argument, form.places[:detail])), form.cls)
            case compound.Kind.FIELDS:
                return RecordType(detail, form.names, tuple(map(self.argument, form.places)))
            case compound.Kind.NUMBER:
                for _ in arguments.leaves(detail):
                    next(self._leaves)
                number: Argument = detail
                return number
        # Its key is made again, since another thread may have changed a cell meanwhile.
        constant = constants.describe(self._objects[place])
        self.entries[place] = form, constant.key
        return constant


def _leaf(value: Any, name: str) -> Argument:
    if not isinstance(value, np.ndarray):
        return leaf_type(value, name)
    layout = dense(value.shape, value.dtype)
    if layout.kind is None:
        raise TypeError(f"{name} {array_refusal(layout)}")
    kind: Argument = layout.kind
    return kind


def _check_words(places: Sequence[Place], signature: Signature) -> None:
    counts = [
        sum(len(leaf.word_types) for leaf in arguments.leaves(each)) for each in signature.arguments
    ]
    if sum(counts) > MAX_WORDS:
        largest = places[counts.index(max(counts))]
        raise ValueError(
            f"{largest.name} takes {max(counts)} words of a call's {sum(counts)}, and the limit is "
            f"{MAX_WORDS}; put numbers in an array, or arrays of one shape in a larger one"
        )
