"""Python's object model: attributes, properties, methods and special methods."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence

import numpy as np

from halden.compiler.arguments import is_frozen
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.captured import ABSENT, IMMUTABLE_TYPE, constant
from halden.compiler.frontend.descriptions import describe, is_mutable_data, unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Array,
    Bound,
    Closure,
    Complex,
    Conflict,
    Instance,
    Method,
    Partial,
    Range,
    Record,
    Refused,
    Scalar,
    SomeTuple,
    Static,
    Text,
    Tuple,
    Value,
)

_BUILT_IN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_DICT_METHODS = ("get", "items", "keys", "values")


def class_of(value: Value) -> type:
    """`type(value)`, for anything but a number that has several."""
    match value:
        case Tuple() | Record() | Instance() if value.cls is not SomeTuple:
            return value.cls
        case Static():
            return type(value.value)
        case Scalar() | Complex():
            return type(value.kind.zero)
        case Array():
            return np.void if value.is_void else np.ndarray
        case Text():
            return str
        case Range():
            return range
        case Closure():
            return types.FunctionType
    raise unexpected(value, "a value whose class is known")


def is_object(value: Value) -> bool:
    """Whether its class was written in Python, and so may have special methods."""
    if isinstance(value, Tuple | Record | Instance):
        return not value.cls.__flags__ & IMMUTABLE_TYPE
    return isinstance(value, Static) and not (
        type(value.value).__flags__ & IMMUTABLE_TYPE
        or isinstance(value.value, type | np.dtype)
        or is_mutable_data(value.value)
    )


def special(b: Builder, value: Value, name: str) -> Value | None:
    """The special method `name`, bound, unless the class has none or only a built-in one."""
    if not is_object(value) or (isinstance(value, Tuple) and value.cls is SomeTuple):
        return None
    method = b.captures.class_attribute(class_of(value).__mro__, name)
    if method is ABSENT or isinstance(method, _BUILT_IN_METHODS):
        return None
    return _through(b, method, value, name)


def call_special(b: Builder, value: Value, name: str, *args: Value) -> Value | None:
    method = special(b, value, name)
    return None if method is None else b.call(method, args)


def usable(value: Value, name: str) -> Value:
    """A variable or an attribute that is being read."""
    if isinstance(value, Conflict):
        raise Refusal(f"'{name}' is {describe(value)}", unexpected(value, "").hint)
    if isinstance(value, Refused):
        raise Refusal(value.message)
    return value


def attribute(b: Builder, owner: Tuple | Record | Instance | Static, name: str) -> Value:
    if isinstance(owner, Record) and owner.cls is super:
        return _inherited(b, owner, name)
    if isinstance(owner, Record) and owner.cls is dict and name in _DICT_METHODS:
        return Method(owner, name)
    origin = owner.origin if isinstance(owner, Record) else owner
    if isinstance(origin, Static):
        return usable(_captured(b, owner, origin, name), name)
    assert not isinstance(owner, Static)
    if name == "__class__":
        return Static(class_of(owner))
    classes = owner.cls.__mro__
    if not isinstance(
        b.captures.class_attribute(classes, "__getattribute__", watch=False), _BUILT_IN_METHODS
    ):
        raise Refusal(
            f"{owner.cls.__name__} defines __getattribute__, which a kernel cannot follow"
        )
    # Fields are read far more often than classes change, so no launch checks that they still are.
    found = b.captures.class_attribute(classes, name, watch=False)
    if isinstance(owner, Tuple) and type(found).__name__ == "_tuplegetter":
        return usable(owner.items[found.__reduce__()[1][0]], name)
    overrides = hasattr(type(found), "__set__") and not isinstance(
        found, types.MemberDescriptorType
    )
    if not overrides and (own := _own(b, owner, name, found is ABSENT)):
        return usable(own, name)
    found = b.captures.class_attribute(classes, name)
    if found is not ABSENT and not isinstance(found, types.MemberDescriptorType):
        return usable(_through(b, found, owner, name), name)
    if fallback := call_special(b, owner, "__getattr__", Static(name)):
        return fallback
    raise Refusal(f"{describe(owner)} has no attribute '{name}'")


def _captured(b: Builder, owner: Value, origin: Static, name: str) -> Value:
    if value := b.captures.attribute(origin, name):
        return value
    found = b.captures.class_attribute(type(origin.value).__mro__, name)
    if isinstance(found, property) and is_object(owner):
        return _through(b, found, owner, name)
    path = f"{origin.name or type(origin.value).__name__}.{name}"
    raise Refusal(
        f"{path} is computed anew at each read, so a kernel cannot capture it",
        "pass it as an argument, or read it into a variable outside the kernel",
    )


def _own(b: Builder, owner: Tuple | Record | Instance, name: str, needed: bool) -> Value | None:
    """An attribute of the object itself. Unless it is `needed`, its class has one too."""
    if isinstance(owner, Tuple):
        return None
    if isinstance(owner, Record):
        return None if owner.cls in (dict, np.void) else owner.get(name)
    _require_alive(b, owner)
    b.reads += 1
    value = b.heap.get((owner, name))
    if not isinstance(value, Partial):
        return value
    if not needed:
        raise Refusal(f"'{name}' is set on only some paths", "give it a value in __init__")
    message = f"'{owner.cls.__name__}' object has no attribute '{name}'"
    b.check(value.bound, AttributeError, message)
    return value.value


def _require_alive(b: Builder, owner: Instance) -> None:
    if (owner, "__class__") not in b.heap:
        raise Refusal(
            f"{describe(owner)} is used where not every path has made it",
            "make it before the branch or the loop",
        )


def _through(b: Builder, found: object, owner: Value, name: str) -> Value:
    """What reading a class's attribute through an instance gives."""
    if isinstance(found, types.FunctionType):
        return Bound(Static(found, name), (owner,))
    if isinstance(found, staticmethod):
        return constant(found.__func__, name)
    if isinstance(found, classmethod):
        return Bound(constant(found.__func__, name), (Static(class_of(owner)),))
    if isinstance(found, property) and found.fget:
        return b.call(Static(found.fget, name), [owner])
    if isinstance(found, functools.cached_property):
        reads = b.reads
        value = b.keep(b.call(Static(found.func, name), [owner]))
        if isinstance(owner, Instance):
            store(b, owner, name, value)
        elif b.reads != reads:
            raise Refusal(
                f"{describe(owner)} cannot remember '{name}', and what that reads may change",
                "make it a plain property, and keep its value in a variable",
            )
        return value
    if isinstance(found, types.WrapperDescriptorType) or hasattr(found, "__wrapped__"):
        return Bound(Static(found, name), (owner,))
    if hasattr(type(found), "__get__"):
        raise Refusal(f"{describe(owner)} has no '{name}' in a kernel")
    return constant(found, f"{class_of(owner).__name__}.{name}")


def super_(b: Builder, /, *args: Value) -> Value:
    scope = b.scope
    if not args and "__class__" in scope.function.__code__.co_freevars and not scope.enclosing:
        first = (scope.node.args.posonlyargs + scope.node.args.args)[0].arg
        args = b.captures.variable(scope.function, "__class__"), scope.variables[first]
    if len(args) != 2 or not isinstance(args[0], Static):
        raise Refusal("super() works only in a method, or with a class and an object")
    return Record(super, ("__thisclass__", "__self__"), args)


def _inherited(b: Builder, proxy: Record, name: str) -> Value:
    start, receiver = proxy.items
    assert isinstance(start, Static)
    is_class = isinstance(receiver, Static) and isinstance(receiver.value, type)
    cls = receiver.value if isinstance(receiver, Static) and is_class else class_of(receiver)
    later = cls.__mro__[cls.__mro__.index(start.value) + 1 :] if start.value in cls.__mro__ else ()
    found = b.captures.class_attribute(later, name)
    if found is ABSENT:
        raise Refusal(f"no base class of {cls.__name__} has an attribute '{name}'")
    if is_class and isinstance(found, classmethod):
        return Bound(constant(found.__func__, name), (receiver,))
    return _through(b, found, receiver, name)


def allocate(b: Builder, cls: type) -> Instance:
    instance = Instance(cls)
    store(b, instance, "__class__", Static(cls))
    return instance


def store(b: Builder, owner: Instance, name: str, value: Value) -> None:
    """Sets an attribute of the object itself, whatever its class says."""
    b.heap = {**b.heap, (owner, name): b.keep(value, name)}


def freeze(b: Builder, instance: Instance) -> Record:
    """An object that has been set up and will never change, as a value that paths may join."""
    found = {name: value for (owner, name), value in b.heap.items() if owner is instance}
    # A function that it stores may refer to it as it was while being made.
    if not any(isinstance(value, Bound | Closure | Instance) for value in found.values()):
        b.heap = {key: value for key, value in b.heap.items() if key[0] is not instance}
    names = tuple(name for name in found if name != "__class__")
    if unset := [name for name in names if isinstance(found[name], Partial)]:
        raise Refusal(f"'{unset[0]}' is set on only some paths", "give it a value in __init__")
    return Record(instance.cls, names, tuple(found[name] for name in names))


def set_attribute(b: Builder, owner: Value, name: str, value: Value) -> None:
    """`owner.name = value`."""
    if isinstance(owner, Instance) and is_frozen(owner.cls):
        raise _unchangeable(owner, name)
    if isinstance(owner, Instance) and call_special(b, owner, "__setattr__", Static(name), value):
        return
    set_plainly(b, owner, name, value)


def set_plainly(b: Builder, owner: Value, name: str, value: Value) -> None:
    """`object.__setattr__(owner, name, value)`."""
    if not isinstance(owner, Instance):
        raise _unchangeable(owner, name)
    _require_alive(b, owner)
    found = b.captures.class_attribute(owner.cls.__mro__, name, watch=False)
    if isinstance(found, property) and found.fset:
        b.captures.class_attribute(owner.cls.__mro__, name)
        b.call(Static(found.fset, name), [owner, value])
    elif isinstance(found, types.MemberDescriptorType) or (
        owner.cls.__dictoffset__ and not hasattr(type(found), "__set__")
    ):
        store(b, owner, name, value)
    else:
        raise Refusal(f"'{name}' of {describe(owner)} cannot be set")


def _unchangeable(owner: Value, name: str) -> Refusal:
    return Refusal(
        f"a kernel cannot set '{name}' of {describe(owner)}",
        "only an object that the kernel itself makes can change, and not a frozen one; write "
        "results to an array argument",
    )


def is_sequence(b: Builder, value: Value) -> bool:
    """Whether NumPy would make an array of it."""
    methods: Sequence[str] = ("__len__", "__getitem__")
    return isinstance(value, Tuple) or all(special(b, value, name) for name in methods)
