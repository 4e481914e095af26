"""Making objects, and the methods that dataclasses, attrs and named tuples write for a class.

Those have no source to inline, so each is translated from the class's fields.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import attrs

from halden.compiler import ir
from halden.compiler.arguments import is_frozen
from halden.compiler.frontend import comparisons, messages, objects, sequences
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.captured import constant
from halden.compiler.frontend.descriptions import describe, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Bound,
    Instance,
    Piece,
    Record,
    Static,
    Tuple,
    Value,
)

_GENERATORS = ("__create_fn__.", "namedtuple.", "_make_order.")
_COMPARISONS: dict[str, ir.CompareOp] = {
    "__eq__": "eq", "__lt__": "lt", "__le__": "le", "__gt__": "gt", "__ge__": "ge",
}  # fmt: skip
_Keywords = Mapping[str, Value]


def instantiate(b: Builder, cls: type, args: Sequence[Value], keywords: _Keywords) -> Value:
    """`cls(*args, **keywords)`."""
    if inspect.isabstract(cls):
        raise Refusal(f"{cls.__name__} is an abstract class")
    new = b.captures.class_attribute(cls.__mro__, "__new__")
    result: Value
    if new is object.__new__:
        result = objects.allocate(b, cls)
    else:
        callee = Static(getattr(new, "__func__", new), cls.__name__)
        result = b.call(callee, [Static(cls), *args], keywords)
    if not isinstance(result, Tuple | Instance) or not issubclass(result.cls, cls):
        return result
    if initialise := objects.special(b, result, "__init__"):
        b.call(initialise, args, keywords)
    elif new is object.__new__ and (args or keywords):
        raise Refusal(f"{cls.__name__}() takes no arguments")
    return objects.freeze(b, result) if isinstance(result, Instance) and is_frozen(cls) else result


def is_generated(function: FunctionType) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return (
        code.co_qualname.startswith(_GENERATORS)
        or code.co_filename.startswith("<attrs generated")
        or str(function.__module__).startswith("namedtuple_")
    )


def call_generated(
    b: Builder, function: FunctionType, args: Sequence[Value], keywords: _Keywords
) -> Value:
    name = function.__name__
    try:
        given = inspect.signature(function).bind(*args, **keywords).arguments
    except TypeError as error:
        raise Refusal(f"{function.__qualname__}(): {error}") from None
    receiver = given.pop(next(iter(given)))
    if name in ("__new__", "_make"):
        return _new_named_tuple(b, function, receiver, given)
    classes = objects.class_of(receiver).__mro__
    owner = next((cls for cls in classes if function in vars(cls).values()), None)
    if owner is None:
        raise unexpected(receiver, f"an instance for {function.__qualname__}()")
    if name == "__init__" and isinstance(receiver, Instance):
        _initialise(b, function, owner, receiver, given)
        return NONE
    if name in _COMPARISONS:
        return _compare(b, _COMPARISONS[name], owner, receiver, *given.values())
    if name == "__repr__":
        return _show(b, owner, receiver)
    if name in ("_replace", "__replace__") and isinstance(receiver, Tuple):
        fields = _by_field(owner, Tuple(sequences.items_of(b, receiver)))
        if unknown := keywords.keys() - fields.keys():
            raise Refusal(f"{describe(receiver)} has no field '{min(unknown)}'")
        return Tuple(tuple((fields | dict(keywords)).values()), receiver.cls)
    if name == "_asdict" and isinstance(receiver, Tuple):
        fields = _by_field(owner, Tuple(sequences.items_of(b, receiver)))
        return Record(dict, tuple(fields), tuple(fields.values()))
    raise Refusal(f"a kernel cannot call {function.__qualname__}()")


def _by_field(cls: Any, value: Tuple) -> dict[str, Value]:
    if len(cls._fields) != len(value.items):
        raise Refusal(f"{cls.__name__} has {len(cls._fields)} fields, not {len(value.items)}")
    return dict(zip(cls._fields, value.items, strict=True))


def _new_named_tuple(
    b: Builder, function: FunctionType, cls: Value, given: dict[str, Value]
) -> Value:
    assert isinstance(cls, Static)
    names = cls.value._fields
    if function.__name__ == "_make":
        items = sequences.items_of(b, given["iterable"], len(names))
        if len(items) != len(names):
            raise Refusal(f"{cls.value.__name__} has {len(names)} fields, not {len(items)}")
    else:
        items = tuple(given.get(n) or b.captures.default(function, n) or NONE for n in names)
    return Tuple(items, cls.value)


def _initialise(
    b: Builder, function: FunctionType, cls: Any, instance: Instance, given: dict[str, Value]
) -> None:
    if attrs.has(cls):
        _initialise_attrs(b, cls, instance, given)
        return
    fields = dataclasses.fields(cls)
    for field in fields:
        if field.name in given:
            value = given[field.name]
        elif field.default_factory is not dataclasses.MISSING:
            value = b.call(constant(field.default_factory, field.name), [])
        elif field.default is not dataclasses.MISSING:
            value = b.captures.default(function, field.name) or constant(field.default, field.name)
        else:
            continue
        _set_field(b, instance, field.name, value)
    if hasattr(cls, "__post_init__"):
        parameters = inspect.signature(function).parameters
        passed = parameters.keys() - {field.name for field in fields}
        init_only = [name for name in cls.__dataclass_fields__ if name in passed]
        extra = [given.get(name) or constant(parameters[name].default) for name in init_only]
        b.call(objects.attribute(b, instance, "__post_init__"), extra)


def _initialise_attrs(b: Builder, cls: Any, instance: Instance, given: dict[str, Value]) -> None:
    fields = attrs.fields(cls)
    if hasattr(cls, "__attrs_pre_init__") or any(field.validator for field in fields):
        raise Refusal(f"a kernel cannot run the validators or the pre-init hook of {cls.__name__}")
    for field in fields:
        if field.alias in given:
            value = given[field.alias]
        elif hasattr(field.default, "takes_self"):
            factory = constant(field.default.factory, field.name)
            value = b.call(factory, [instance] * field.default.takes_self)
        elif field.default is not attrs.NOTHING:
            value = constant(field.default, field.name)
        else:
            continue
        if field.converter:
            value = b.call(constant(field.converter, field.name), [value])
        objects.set_plainly(b, instance, field.name, value)
    if hasattr(cls, "__attrs_post_init__"):
        b.call(objects.attribute(b, instance, "__attrs_post_init__"), [])


def _set_field(b: Builder, instance: Instance, name: str, value: Value) -> None:
    setter = objects.set_plainly if is_frozen(instance.cls) else objects.set_attribute
    setter(b, instance, name, value)


def _read(b: Builder, value: Value, names: Sequence[str]) -> list[Value]:
    assert isinstance(value, Tuple | Record | Instance | Static)
    return [objects.attribute(b, value, name) for name in names]


def _compare(b: Builder, op: ir.CompareOp, cls: Any, left: Value, right: Value) -> Value:
    if not objects.is_object(right) or objects.class_of(right) is not objects.class_of(left):
        return Static(NotImplemented)
    if not attrs.has(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
    elif any(field.eq_key or field.order_key for field in attrs.fields(cls)):
        raise Refusal(f"a kernel cannot compare the fields of {cls.__name__} by a key")
    else:
        names = [each.name for each in attrs.fields(cls) if (each.eq if op == "eq" else each.order)]
    first, second = (Tuple(tuple(_read(b, value, names))) for value in (left, right))
    return comparisons.compare(b, op, first, second)


def _show(b: Builder, cls: Any, value: Value) -> Value:
    title = objects.class_of(value).__name__
    if isinstance(value, Tuple):
        shown = _by_field(cls, value)
    else:
        fields = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
        if any(callable(field.repr) for field in fields):
            raise Refusal(f"a kernel cannot show the fields of {cls.__name__} by a function")
        names = [field.name for field in fields if field.repr]
        shown = dict(zip(names, _read(b, value, names), strict=True))
        title = objects.class_of(value).__qualname__
        title = title.rpartition(">.")[2] if attrs.has(cls) else title
    parts: list[str | Piece] = [f"{title}("]
    for number, (name, item) in enumerate(shown.items()):
        parts += [", " * bool(number) + f"{name}=", *messages.formatted(b, item, "r")]
    return messages.text([*parts, ")"])


def _replace(b: Builder, original: Value, /, **changes: Value) -> Value:
    """`dataclasses.replace` and `attrs.evolve`."""
    cls: Any = objects.class_of(original)
    if attrs.has(cls):
        names = {field.alias: field.name for field in attrs.fields(cls) if field.init}
    elif dataclasses.is_dataclass(cls):
        names = {field.name: field.name for field in dataclasses.fields(cls) if field.init}
    else:
        raise unexpected(original, "a dataclass")
    kept = {key: name for key, name in names.items() if key not in changes}
    values = dict(zip(kept, _read(b, original, list(kept.values())), strict=True))
    return instantiate(b, cls, (), values | changes)


def _partial(b: Builder, function: Value, /, *args: Value, **keywords: Value) -> Value:
    kept = {name: b.keep(value) for name, value in keywords.items()}
    return Bound(function, tuple(map(b.keep, args)), kept)


def _class(value: Value, base: type) -> type:
    if (
        isinstance(value, Static)
        and isinstance(value.value, type)
        and issubclass(value.value, base)
    ):
        return value.value
    raise unexpected(value, f"a subclass of {base.__name__}")


def _new_tuple(b: Builder, cls: Value, items: Value | None = None, /) -> Value:
    return Tuple(() if items is None else sequences.items_of(b, items), _class(cls, tuple))


def _set_attribute(b: Builder, owner: Value, name: Value, value: Value, /) -> Value:
    objects.set_plainly(b, owner, messages.constant_string(name), value)
    return NONE


def _of_plain_tuple(operation: Callable[..., Value]) -> Handler:
    """A method of `tuple` itself, which a subclass reaches through `super()`."""

    def handler(b: Builder, receiver: Value, /, *args: Value) -> Value:
        if not isinstance(receiver, Tuple):
            raise unexpected(receiver, "a tuple")
        return operation(b, Tuple(receiver.items), *args)

    return handler


FUNCTIONS: dict[object, Handler] = {
    super: objects.super_,
    object.__new__: lambda b, cls, /: objects.allocate(b, _class(cls, object)),
    object.__init__: lambda b, instance, /: NONE,
    object.__setattr__: _set_attribute,
    tuple.__new__: _new_tuple,
    tuple.__getitem__: _of_plain_tuple(sequences.subscript),
    tuple.__iter__: _of_plain_tuple(lambda b, items: items),
    tuple.__len__: _of_plain_tuple(lambda b, items: constant(len(items.items))),
    functools.partial: _partial,
    dataclasses.replace: _replace,
    attrs.evolve: _replace,
}
