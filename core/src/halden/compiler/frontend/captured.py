"""Python objects that a kernel reads from outside itself, and the assumptions that makes."""

from __future__ import annotations

import functools
import math
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import numpy as np

from halden.compiler import dtypes, fold
from halden.compiler.arguments import field_names, is_frozen
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Bound,
    Complex,
    Record,
    Refused,
    Static,
    Tuple,
    Value,
    check_length,
    home_of,
    is_prelude,
    kind_of,
    literal,
    number,
)
from halden.compiler.signature import Type
from halden.compiler.translation import Assumption

_FIXED_MODULES = ("halden", "math", "cmath", "numpy", "ml_dtypes", "builtins", "operator")
_FIXED_PACKAGES = ("halden.compiler.", "halden.numpy.")
_IMMUTABLE = (np.dtype, np.finfo, np.iinfo, str)
#: Set in a type's flags if its attributes cannot be replaced.
IMMUTABLE_TYPE = 1 << 8
#: What a lookup gives for an attribute that is not there. None could be its value.
ABSENT: Any = object()


def constant(value: object, name: str = "") -> Value:
    """A Python object as the front end sees it."""
    if isinstance(value, int | float | complex | np.generic) and not isinstance(value, str):
        return _number(value, name)
    if isinstance(value, tuple):
        raw = list(tuple.__iter__(value))
        check_length(len(raw))
        items = tuple(constant(item, f"{name}[{n}]") for n, item in enumerate(raw))
        if any(hasattr(type(value), each) for each in getattr(value, "__dict__", ())):
            return Refused(f"'{name}' is a tuple whose own attributes hide those of its class")
        return Tuple(items, type(value), value)
    origin = Static(value, name)
    if is_frozen(type(value)):
        names = _own_names(value)
        items = tuple(_field(getattr(value, each), f"{name}.{each}") for each in names)
        return Record(type(value), names, items, origin=origin, identity=value)
    return origin


def _number(value: Any, name: str) -> Value:
    cls: type = type(value)
    if dtypes.overrides_number(cls):
        return Refused(
            f"'{name}' is a {cls.__name__}, which changes what its numbers do, and a kernel would "
            "not; convert it to its base class outside the kernel"
        )
    if isinstance(value, np.generic):
        if not dtypes.is_number(value.dtype):
            return Static(value, name)
        kind, plain = kind_of(value.dtype, False), value.item()
        parts = (plain.real, plain.imag) if kind.is_complex else (plain,)
        return number(kind, *(fold.const(part, kind.type) for part in parts))
    if isinstance(value, complex):
        return Complex(fold.const(value.real, Type.F64), fold.const(value.imag, Type.F64), True)
    if isinstance(value, bool):
        return literal(value)
    return literal(int(value) if isinstance(value, int) else float(value))


def _field(value: object, name: str) -> Value:
    """A field that the kernel never reads must not have it refused."""
    try:
        return constant(value, name)
    except Refusal as refusal:
        return Refused(refusal.message)


def _own_names(record: Any) -> tuple[str, ...]:
    """Its fields, and what its constructor added, but not what it has cached since."""
    cls: Any = type(record)
    added = [
        name
        for name in getattr(record, "__dict__", ())
        if not isinstance(getattr(cls, name, None), functools.cached_property)
    ]
    names = dict.fromkeys([*field_names(cls), *added])
    return tuple(name for name in names if hasattr(record, name))


def _is_fixed(definition: object) -> bool:
    """Whether a function or a class is halden's own, so that no launch need check on it."""
    return is_prelude(definition) or home_of(definition).startswith("halden.numpy.")


def _may_change(cls: type) -> bool:
    return not _is_fixed(cls) and not cls.__flags__ & IMMUTABLE_TYPE


class Captures:
    """Reads outside state, and records each read so that a launch can tell if it has changed."""

    def __init__(self) -> None:
        self._assumptions: dict[tuple[bool, int, str], Assumption] = {}

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        return tuple(self._assumptions.values())

    def _assume(
        self,
        kind: Literal["item", "attribute", "absent"],
        holder: Any,
        name: str,
        value: Any,
        owner: object = None,
    ) -> None:
        """`owner` tells the holder apart, if that is a view which each read makes anew."""
        key = kind == "attribute", id(holder if owner is None else owner), name
        self._assumptions[key] = Assumption(kind, holder, name, value)

    def read(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        if not _is_fixed(holder):
            self._assume("attribute", holder, name, value)
        return value

    def class_attribute(self, classes: tuple[type, ...], name: str, watch: bool = True) -> Any:
        """What the first of `classes` to define `name` holds, as it is, or else `ABSENT`."""
        if watch and classes and _may_change(classes[0]):
            self.read(classes[0], "__mro__")
        for cls in classes:
            value = vars(cls).get(name, ABSENT)
            if watch and _may_change(cls):
                self._assume("absent" if value is ABSENT else "item", vars(cls), name, value, cls)
            if value is not ABSENT:
                return value
        return ABSENT

    def partial(self, value: functools.partial[Any], name: str) -> Bound:
        """Only its keywords can be changed."""
        code = getattr(value.func, "__code__", None)
        for key in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ():
            self._assume("absent", value.keywords, key, None)
        for key, item in value.keywords.items():
            self._assume("item", value.keywords, key, item)
        keywords = {key: constant(item, key) for key, item in value.keywords.items()}
        args = tuple(constant(item, f"{name}.args[{n}]") for n, item in enumerate(value.args))
        return Bound(constant(value.func, name), args, keywords)

    def variable(self, function: FunctionType, name: str) -> Value:
        """A variable of an enclosing function, a global or a built-in."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        watch = not _is_fixed(function)
        if name in cells:
            try:
                return constant(
                    (self.read if watch else getattr)(cells[name], "cell_contents"), name
                )
            except ValueError:
                raise Refusal(f"'{name}' has no value yet in the enclosing function") from None
        if name in function.__globals__:
            value = function.__globals__[name]
            if watch:
                self._assume("item", function.__globals__, name, value)
            return constant(value, name)
        builtins = getattr(function, "__builtins__")  # noqa: B009  (It is missing from the stubs.)
        if name in builtins:
            if watch:
                self._assume("absent", function.__globals__, name, None)
            return constant(builtins[name], name)
        hint = f"write math.{name} or np.{name}" if hasattr(math, name) else ""
        raise Refusal(f"name '{name}' is not defined", hint or "define it before the first launch")

    def default(self, function: FunctionType, name: str) -> Value | None:
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        if name in positional:
            defaults = self.read(function, "__defaults__") or ()
            found = dict(zip(reversed(positional), reversed(defaults), strict=False))
        else:
            found = self.read(function, "__kwdefaults__") or {}
            if name in found and not _is_fixed(function):
                self._assume("item", found, name, found[name])
        return constant(found[name], name) if name in found else None

    def attribute(self, owner: Static, name: str) -> Value | None:
        """None if each read computes it anew, so that a launch could not tell if it has changed."""
        holder = owner.value
        path = f"{owner.name or type(holder).__name__}.{name}"
        try:
            value = getattr(holder, name)
        except Exception as error:
            raise Refusal(f"{path} cannot be read: {error}") from None
        if isinstance(holder, _IMMUTABLE) or (
            isinstance(holder, ModuleType)
            and (holder.__name__ in _FIXED_MODULES or holder.__name__.startswith(_FIXED_PACKAGES))
        ):
            return constant(value, path)
        if hasattr(type(holder), "__dlpack__") and not callable(value):
            raise unexpected(owner, "a constant")
        if getattr(holder, name) is value:
            self._assume("attribute", holder, name, value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._assume_method(holder, name)
        else:
            return None
        return constant(value, path)

    def _assume_method(self, holder: object, name: str) -> None:
        """Each read makes a new method object, so this watches the places where it is looked up."""
        owners = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
        for namespace in (getattr(owner, "__dict__", {}) for owner in owners):
            if name in namespace:
                self._assume("item", namespace, name, namespace[name])
                return
            self._assume("absent", namespace, name, None)
