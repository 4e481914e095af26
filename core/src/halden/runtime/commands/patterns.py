"""A shortcut for a call whose tuples and records are just like those of the call before it.

Checking them against a pattern while taking their leaves costs a third of what flattening does.
"""

from __future__ import annotations

from typing import Any

from halden.runtime.base.sizes import Int64
from halden.runtime.commands import constants
from halden.runtime.commands.arguments import SCALAR_KEYS
from halden.runtime.commands.compound import ABSENT, CONSTANT, RECORD, REFUSED, TUPLE
from halden.runtime.commands.flattening import Form, Place, place_of
from halden.runtime.memory.elements import Memory
from halden.runtime.ordering.storage import View

_NOTHING = object()


class Pattern:
    """For what is not a leaf. A tuple or a record has `parts`, and a constant has a `key`."""

    __slots__ = ("form", "key", "parts")

    def __init__(self, form: Form, parts: list[Any], key: Any) -> None:
        self.form, self.parts, self.key = form, parts, key


def patterns_of(places: list[Place], key: list[Any], leaf_keys: Any) -> list[Any]:
    """For each place of a flattened call: the key of a leaf, a `Pattern`, or `ABSENT`."""
    return _build(places, {place_of(entry): entry for entry in key}, iter(leaf_keys))


def _build(places: list[Place], entries: dict[Any, Any], leaf_keys: Any) -> list[Any]:
    patterns: list[Any] = []
    for place in places:
        entry = entries.get(place)
        if entry is None or entry is place:
            patterns.append(next(leaf_keys) if entry is None else ABSENT)
            continue
        form, detail = entry if type(entry) is tuple else (entry, len(entry.places))
        if type(detail) is int:
            patterns.append(Pattern(form, _build(form.places[:detail], entries, leaf_keys), None))
        elif form.kind is CONSTANT or form.kind is REFUSED:
            patterns.append(Pattern(form, [], detail))
        else:  # It is rare enough to be flattened each time, so this matches nothing.
            patterns.append(_NOTHING)
    return patterns


def match(patterns: list[Any], values: Any, leaves: list[Any]) -> bool:
    """Appends the leaves of `values` while they fit. There is a value for each pattern."""
    view: View
    number: Int64 = 0
    for value in values:
        wanted = patterns[number]
        number += 1  # noqa: SIM113
        if type(wanted) is Pattern:
            pattern: Pattern = wanted
            form: Form = pattern.form
            if type(value) is not form.cls:
                return False
            if form.kind is RECORD:
                if not match(pattern.parts, form.attributes(value), leaves):
                    return False
            elif form.kind is TUPLE:
                items = form.items(value)
                if items is None or len(items) != len(pattern.parts):
                    return False
                if not match(pattern.parts, items, leaves):
                    return False
            elif form.kind is CONSTANT and constants.key_of(constants.unwrap(value)) != pattern.key:
                return False
        elif isinstance(value, Memory):
            memory: Memory = value
            view = memory._view
            if view.layout.key is not wanted:
                return False
            leaves.append(view)
        elif SCALAR_KEYS.get(type(value)) is wanted:
            leaves.append(value)
        elif type(value) is View:
            view = value
            if view.layout.key is not wanted:
                return False
            leaves.append(view)
        elif value is not ABSENT or wanted is not ABSENT:
            return False
    return True
