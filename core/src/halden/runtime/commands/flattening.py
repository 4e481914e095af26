"""Takes the arguments of a call apart, into leaves and a key for all that is not a leaf.

This runs at every call. What can be decided from a class alone is kept in a tree for each kernel:
a `Place` has a `Form` for each class that has been there, and a form has places for its parts.
"""

from __future__ import annotations

import operator
from types import MethodType
from typing import Any

import numpy as np

from halden.runtime.base.sizes import Int64
from halden.runtime.commands import compound, constants
from halden.runtime.commands.arguments import SCALAR_KEYS, array_refusal, scalar_base
from halden.runtime.commands.compound import (
    ABSENT,
    ARRAY,
    CONSTANT,
    FIELDS,
    FOREIGN,
    MAX_DEPTH,
    MAX_PARTS,
    NUMBER,
    RECORD,
    SCALAR,
    TUPLE,
)
from halden.runtime.memory.elements import Memory, is_foreign
from halden.runtime.ordering.storage import View

#: A program may make classes without end.
_MAX_FORMS = 256
#: These give the items of a tuple, whatever its class overrides.
_subscript: Any = tuple.__getitem__
_ALL = slice(None)


class Place:
    """A path from a parameter to a value, such as `matrix.values`."""

    __slots__ = ("depth", "forms", "kernel", "name", "outer", "path")

    def __init__(self, kernel: str, path: str, outer: Place | None) -> None:
        self.kernel, self.path, self.outer = kernel, path, outer
        #: What error messages call it.
        self.name = f"{kernel}: argument {path!r}"
        self.depth: Int64 = 0 if outer is None else outer.depth + 1
        self.forms: dict[Any, Any] = {}
        if self.depth > MAX_DEPTH:
            raise ValueError(f"{self.name} is nested too deeply; the limit is {MAX_DEPTH} levels")

    def inner(self, suffix: str) -> Place:
        return Place(self.kernel, self.path + suffix, self)


class Form:
    """How the instances of one class are taken apart at one place.

    For a record, `names` are the attributes that are passed. They never change: a form with more
    takes this one's place, as `forms[label]`, so that older keys no longer match.
    """

    __slots__ = (
        "cls", "getter", "has_dict", "in_dict", "kind", "label", "names", "place", "places",
        "transparent", "unusual",
    )  # fmt: skip

    def __init__(
        self, place: Place, label: Any, cls: type, names: tuple[str, ...], places: list[Place]
    ) -> None:
        self.place, self.label, self.cls, self.names, self.places = place, label, cls, names, places
        self.kind = compound.kind_of(cls)
        members = compound.members(cls)
        self.has_dict: bool = compound.has_dict(cls)
        #: Whether all the names are looked up in `__dict__`.
        self.in_dict: bool = self.has_dict and members.keys().isdisjoint(names)
        in_slots = len(names) > 1 and members.keys() >= set(names)
        #: Reads all the names at once, from the instance or from its `__dict__`, if it has them.
        self.getter: Any = operator.attrgetter(*names) if in_slots else None
        if self.in_dict and len(names) > 1:
            self.getter = operator.itemgetter(*names)
        own = [getattr(cls, name, None) is vars(tuple)[name] for name in ("__iter__", "__len__")]
        #: Whether a loop over a tuple of this class, and its `len`, run no code of the class.
        self.transparent: bool = all(own)
        #: Whether an instance may be a foreign array, or one of the records that hold it.
        self.unusual: bool = False
        if self.kind is RECORD:
            self.unusual = compound.may_speak_for_an_array(cls)
            outer: Place | None = place.outer
            while outer is not None:
                self.unusual = self.unusual or cls in outer.forms
                outer = outer.outer
            if hasattr(cls, "__getattr__"):
                self.getter = None
        if len(place.forms) > _MAX_FORMS:
            place.forms.clear()
        place.forms[label] = self

    def attributes(self, record: Any) -> Any:
        """The value of each of `names`, or `ABSENT`."""
        if self.in_dict:
            own = record.__dict__
            getter = self.getter
            if getter is not None and type(own) is dict:
                try:
                    return getter(own)
                except KeyError:  # It would be slow to find that out at every call.
                    self.getter = None
            values: list[Any] = []
            for name in self.names:
                values.append(own.get(name, ABSENT))
            return values
        if self.getter is not None:
            try:
                return self.getter(record)
            except AttributeError:
                pass
        return [compound.attribute(record, name) for name in self.names]

    def items(self, value: Any) -> Any:
        """Those of a tuple, or None if it also has attributes."""
        if self.has_dict and value.__dict__:
            return None
        return value if self.transparent else _subscript(value, _ALL)

    def learn(self, name: str) -> Place:
        """Makes later calls pass another attribute."""
        form: Form = self.place.forms.get(self.label, self)
        if name not in form.names:
            places = [*form.places, self.place.inner(f".{name}")]
            form = Form(self.place, self.label, self.cls, (*form.names, name), places)
        place: Place = form.places[form.names.index(name)]
        return place


def _first_form(place: Place, cls: type) -> Form:
    names: tuple[str, ...] = ()
    if compound.kind_of(cls) is RECORD and (place.path != "self" or cls is MethodType):
        names = compound.declared_fields(cls)
    return Form(place, cls, cls, names, [place.inner(f".{name}") for name in names])


def place_of(entry: Any) -> Place:
    """For an entry of `Flat.key`."""
    if type(entry) is Place:
        return entry
    form: Form = entry[0] if type(entry) is tuple else entry
    return form.place


class Flat:
    """The arguments of one call."""

    __slots__ = ("foreign", "key", "leaves", "objects")

    def __init__(self) -> None:
        #: Views, numbers and what `foreign` lists, depth first.
        self.leaves: list[Any] = []
        #: An entry for each place that holds no leaf: the `Form` of a record, the `Place` of an
        #: absent attribute, or else a form and what tells its instances apart.
        self.key: list[Any] = []
        #: The records and constants, by place.
        self.objects: dict[Any, Any] = {}
        #: The name of each foreign array and scalar slot, by its position among the leaves.
        self.foreign: dict[int, str] = {}

    def add_all(self, places: list[Place], values: Any) -> None:
        leaves: list[Any] = self.leaves
        number: Int64 = 0
        for value in values:
            if isinstance(value, Memory):
                memory: Memory = value
                view: View = memory._view
                if view.layout.key:
                    leaves.append(view)
                else:
                    self.add(places[number], view)
            elif type(value) in SCALAR_KEYS:
                leaves.append(value)
            elif value is ABSENT:
                self.key.append(places[number])
            else:
                self.add(places[number], value)
            number += 1  # noqa: SIM113

    def add(self, place: Place, value: Any) -> None:
        form: Form | None = place.forms.get(type(value))
        if form is None:
            form = _first_form(place, type(value))
        if form.kind is RECORD:
            self._add_record(form, value)
        elif form.kind is TUPLE:
            self._add_tuple(form, value)
        elif form.kind is FOREIGN:
            self._add_foreign(form, value)
        elif form.kind is ARRAY:
            view: View = value
            if view.layout.key:
                self.leaves.append(view)
            else:
                self._refuse(form, array_refusal(view.layout))
        elif form.kind is CONSTANT:
            self.objects[place] = value = constants.unwrap(value)
            self.key.append((form, constants.key_of(value)))
        elif form.kind is SCALAR:
            base: Any = scalar_base(form.cls)
            self.leaves.append(base(value))
        elif form.kind is NUMBER:
            self._add_number(place, value)
        elif form.kind is FIELDS:
            self._add_fields(place, value)
        elif is_foreign(value):
            self._add_foreign(form, value)
        else:
            self._refuse(form, compound.refusal(form.cls))

    def _add_record(self, form: Form, value: Any) -> None:
        own: Any = value.__dict__ if form.has_dict else ()
        if form.unusual or "__cuda_array_interface__" in own or "__dlpack__" in own:
            if is_foreign(value):
                self._add_foreign(form, value)
                return
            form = self._without_cycle(form, value)
        self.key.append(form)
        self.objects[form.place] = value
        if len(self.key) > MAX_PARTS:
            raise _too_many(form.place)
        self.add_all(form.places, form.attributes(value))

    def _without_cycle(self, form: Form, value: Any) -> Form:
        """Inside itself, a record passes only what the kernel reads there."""
        outer: Place | None = form.place.outer
        while outer is not None:
            if self.objects.get(outer) is value:
                label = form.cls, "again"
                return form.place.forms.get(label) or Form(form.place, label, form.cls, (), [])
            outer = outer.outer
        return form

    def _add_tuple(self, form: Form, value: Any) -> None:
        items = form.items(value)
        if items is None:
            self._refuse(form, "is a tuple with attributes of its own; pass a dataclass")
            return
        count: Int64 = len(items)
        if len(self.key) + len(self.leaves) + count > MAX_PARTS:
            raise _too_many(form.place)
        if count > len(form.places):
            self._add_places(form, count)
        self.key.append((form, count))
        self.add_all(form.places, items)

    def _add_places(self, form: Form, count: Int64) -> None:
        # One assignment, so that threads which race here cannot shift each other's places.
        known: Int64 = len(form.places)
        more = [compound.item_path(form.cls, n) for n in range(known, count)]
        form.places[known:count] = [form.place.inner(suffix) for suffix in more]

    def _add_number(self, place: Place, value: Any) -> None:
        kind, parts = compound.split_number(value)
        # One form for all classes, so that a slot shares code with the number that it stands for.
        form = place.forms.get(complex) or _first_form(place, complex)
        self.key.append((form, kind))
        self.add_all([place, place], parts)

    def _add_fields(self, place: Place, value: Any) -> None:
        fields = compound.fields_of(value)
        label = fields.cls, tuple(fields.items)
        form: Form | None = place.forms.get(label)
        if form is None:
            places = [place.inner(f"[{name!r}]") for name in label[1]]
            form = Form(place, label, compound.Fields, label[1], places)
        self.key.append((form, fields.cls))
        if fields.cls is np.void:  # It is a view, so `bind` must read it anew.
            self.objects[place] = value
        self.add_all(form.places, fields.items.values())

    def _add_foreign(self, form: Form, value: Any) -> None:
        if form.place.depth and isinstance(value, np.ndarray) and value.dtype.kind in "OSTUMm":
            self._refuse(form, "is an array of objects, text or times, which a kernel cannot take")
        else:
            self.foreign[len(self.leaves)] = form.place.name
            self.leaves.append(value)

    def _refuse(self, form: Form, reason: str) -> None:
        """Inside a record it is an error only if the kernel reads the value."""
        if not form.place.depth:
            raise TypeError(f"{form.place.name} {reason}")
        self.key.append((form, reason))


def _too_many(place: Place) -> ValueError:
    return ValueError(
        f"{place.name} brings the call to more than {MAX_PARTS:,} values; put numbers in an array"
    )
