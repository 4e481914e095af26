"""Python objects that a kernel reads from outside itself, and the assumptions that makes."""

from __future__ import annotations

import math
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import numpy as np

from halden.compiler.frontend import fold, operators
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Scalar, Static, Tuple, Value, literal, unexpected
from halden.compiler.signature import Type
from halden.compiler.translation import Assumption

_FIXED_MODULES = ("halden", "math", "numpy", "builtins", "operator")
_IMMUTABLE = (np.dtype, np.finfo, np.iinfo, str)
_NAMES = {scalar_type.value for scalar_type in Type}


def constant(value: object, name: str = "") -> Value:
    """A Python object as the front end sees it."""
    if isinstance(value, np.generic) and value.dtype.name in _NAMES:
        return Scalar(fold.const(value.item(), Type(value.dtype.name)))
    if isinstance(value, bool):
        return literal(value)
    if isinstance(value, int | float):
        return literal(int(value) if isinstance(value, int) else float(value))
    if isinstance(value, tuple):
        operators.check_length(len(value))
        items = tuple(constant(item, f"{name}[{n}]") for n, item in enumerate(value))
        return Tuple(items, getattr(type(value), "_fields", ()))
    return Static(value, name)


class Captures:
    """Reads outside state, and records each read so that a launch can tell if it has changed."""

    def __init__(self) -> None:
        self._assumptions: dict[tuple[str, int, str], Assumption] = {}

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        return tuple(self._assumptions.values())

    def _assume(
        self, kind: Literal["item", "attribute", "absent"], holder: Any, name: str, value: Any
    ) -> None:
        self._assumptions[kind, id(holder), name] = Assumption(kind, holder, name, value)

    def read(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        self._assume("attribute", holder, name, value)
        return value

    def variable(self, function: FunctionType, name: str) -> Value:
        """A variable of an enclosing function, a global or a built-in."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            try:
                return constant(self.read(cells[name], "cell_contents"), name)
            except ValueError:
                raise Refusal(f"'{name}' has no value yet in the enclosing function") from None
        if name in function.__globals__:
            value = function.__globals__[name]
            self._assume("item", function.__globals__, name, value)
            return constant(value, name)
        builtins = getattr(function, "__builtins__")  # noqa: B009  (It is missing from the stubs.)
        if name in builtins:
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
            if name in found:
                self._assume("item", found, name, found[name])
        return constant(found[name], name) if name in found else None

    def attribute(self, owner: Static, name: str) -> Value:
        holder = owner.value
        path = f"{owner.name or type(holder).__name__}.{name}"
        try:
            value = getattr(holder, name)
        except Exception as error:
            raise Refusal(f"{path} cannot be read: {error}") from None
        if isinstance(holder, _IMMUTABLE) or (
            isinstance(holder, ModuleType) and holder.__name__ in _FIXED_MODULES
        ):
            return constant(value, path)
        if hasattr(type(holder), "__dlpack__") and not callable(value):
            raise unexpected(owner, "a constant")
        if getattr(holder, name) is value:
            self._assume("attribute", holder, name, value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._assume_method(holder, name)
        else:
            raise Refusal(
                f"{path} is computed anew at each read, so a kernel cannot capture it",
                "pass it as an argument, or read it into a variable outside the kernel",
            )
        return constant(value, path)

    def _assume_method(self, holder: object, name: str) -> None:
        """Each read makes a new method object, so this watches the places where it is looked up."""
        owners = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
        for namespace in (getattr(owner, "__dict__", {}) for owner in owners):
            if name in namespace:
                self._assume("item", namespace, name, namespace[name])
                return
            self._assume("absent", namespace, name, None)
