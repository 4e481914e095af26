"""Arguments that are known when compiling, and when two of them may share compiled code.

A key has the contents of immutable values and of functions, and the identity of anything else.
What a kernel reads from such another object is an `Assumption` of its translation.
"""

import dis
import enum
import functools
import struct
import sys
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np

from halden.compiler.arguments import ConstantType, is_frozen
from halden.runtime.commands import compound
from halden.runtime.commands.compound import MAX_DEPTH, MAX_PARTS, Constant

#: Their `==` already tells apart all that a kernel can.
_COMPARABLE = {NoneType, bool, int, str, np.str_, type, np.ufunc, BuiltinFunctionType}
_pack = struct.Struct("dd").pack


def constant(value: Any, /) -> Constant:
    """Marks an argument as known when compiling. Each distinct value gets code of its own."""
    if isinstance(value, Constant):
        return value
    cls: type = type(value)
    kind = compound.kind_of(cls)
    if kind is compound.REFUSED:
        raise TypeError(f"the value of hal.constant {compound.refusal(cls)}")
    if kind in (compound.ARRAY, compound.FOREIGN) or cls is compound.NumberSlot:
        raise TypeError("an array or a slot cannot be a constant; pass it without hal.constant")
    return Constant(value)


def unwrap(value: Any) -> Any:
    return value.value if type(value) is Constant else value


def is_settled(value: Any) -> bool:
    """Whether a record or a constant is sure to be passed in the same way at every call."""
    immutable = int | float | complex | np.dtype | enum.Enum
    if type(value) is FunctionType:
        return not _is_replaceable(value)
    return type(value) in _COMPARABLE or isinstance(value, immutable)


class _Identity:
    """Keeps its object alive, so that no other gets the same address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


class _TooLargeError(Exception):
    pass


def key_of(value: Any) -> Any:
    cls: Any = type(value)
    if cls in _COMPARABLE:
        return cls, value
    if cls is FunctionType and not _is_replaceable(value):
        return cls, value
    try:
        return _Keys().of(value, 0)
    except _TooLargeError:
        return _Identity(value)


class _Keys:
    def __init__(self) -> None:
        self._left = MAX_PARTS
        #: The functions so far, each with its number, since one may refer to itself.
        self._functions: dict[FunctionType, int] = {}
        self.stand_ins: list[Any] = []

    def of(self, value: Any, depth: int) -> Any:
        cls: Any = type(value)
        if cls in _COMPARABLE:
            return cls, value
        if cls is float or cls is complex:
            return cls, _pack(value.real, value.imag)
        if cls is FunctionType:
            if not _is_replaceable(value):
                return cls, value
            if value in self._functions:
                return cls, self._functions[value]
            self._functions[value] = len(self._functions)
            self.stand_ins.append(value)
            code = value.__code__, value.__name__, _Identity(value.__globals__)
            cells = [*map(_contents, value.__closure__ or ())]
            named = value.__kwdefaults__ or {}, vars(value)
            return cls, code, self._all([*cells, *(value.__defaults__ or ())], depth, *named)
        if cls is functools.partial:
            self.stand_ins.append(value)
            return cls, self._all([value.func, *value.args], depth, value.keywords, vars(value))
        if cls is MethodType:
            return cls, self._all([value.__func__, value.__self__], depth)
        if _is_bare_tuple(value):
            return cls, self._all(compound.items_of(value), depth)
        if isinstance(value, np.dtype):
            return cls, value
        if cls is np.iinfo:
            return cls, value.dtype
        if isinstance(value, np.generic) and cls is value.dtype.type:
            return cls, value.dtype, value.tobytes()
        if _is_frozen(cls):
            self.stand_ins.append(value)
            return cls, self._all((), depth, compound.attributes(value))
        return _Identity(value)

    def _all(self, items: Any, depth: int, *named: dict[str, Any]) -> Any:
        self._left -= len(items) + sum(map(len, named))
        if self._left < 0 or depth > MAX_DEPTH:
            raise _TooLargeError
        keys = [self.of(item, depth + 1) for item in items]
        for number, each in enumerate(named):
            for name, item in each.items():
                keys.append((number, name, self.of(item, depth + 1)))
        return tuple(keys)


def describe(value: Any) -> ConstantType:
    """With an equal value whose closures have cells of their own, which nothing will rebind.

    Code compiled from the original would be stale as soon as, say, a loop variable moved on.
    """
    if type(key_of(value)) is _Identity:
        return ConstantType(_Identity(value), value)
    keys, copy = _Keys(), _copy(value, {})
    return ConstantType(keys.of(copy, 0), copy, tuple(keys.stand_ins))


def _copy(value: Any, copies: dict[FunctionType, FunctionType]) -> Any:
    cls: Any = type(value)
    if cls is functools.partial:
        named = {name: _copy(item, copies) for name, item in value.keywords.items()}
        function, *args = [_copy(each, copies) for each in (value.func, *value.args)]
        partial = functools.partial(function, *args, **named)
        vars(partial).update(vars(value))
        return partial
    if _is_bare_tuple(value):
        return compound.with_items(value, [_copy(x, copies) for x in compound.items_of(value)])
    if cls is not FunctionType or not value.__closure__ or not _is_replaceable(value):
        return value
    if value not in copies:
        cells = tuple(CellType() for _ in value.__closure__)
        copy = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
        copies[value] = copy
        copy.__qualname__, copy.__module__ = value.__qualname__, value.__module__
        copy.__defaults__ = _copy(value.__defaults__, copies)
        copy.__kwdefaults__ = dict(value.__kwdefaults__ or {})
        vars(copy).update(vars(value))
        for cell, contents in zip(cells, map(_contents, value.__closure__), strict=True):
            if contents is not compound.ABSENT:
                cell.cell_contents = _copy(contents, copies)
    return copies[value]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return compound.ABSENT


def _is_bare_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and not getattr(value, "__dict__", None)


@functools.lru_cache(maxsize=1024)
def _is_frozen(cls: type) -> bool:
    return compound.kind_of(cls) is compound.RECORD and is_frozen(cls)


def _is_replaceable(function: FunctionType) -> bool:
    """Whether an equal function may stand in for it. One that a module defines is itself.

    One that assigns to its cells can only be for `hal.hostcall`, which must run the original.
    """
    module = getattr(sys.modules.get(function.__module__), "__dict__", function.__globals__)
    if "<" not in function.__code__.co_qualname or module.get(function.__name__) is function:
        return False
    return function.__closure__ is None or not _has_nonlocal(function.__code__)


@functools.lru_cache(maxsize=1024)
def _has_nonlocal(code: CodeType) -> bool:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return any(map(_has_nonlocal, inner)) or any(
        each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars
        for each in dis.get_instructions(code)
    )
