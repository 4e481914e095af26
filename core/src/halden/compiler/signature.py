"""Types, and all that must be known to call a compiled kernel without its IR.

A launch passes one flat list of 8-byte *words*:

1. the address of the queue's status block (see `status`);
2. the launch shape, `rank` words in C order: work items for `over=`, else groups;
3. each parameter in turn. A scalar is one word. An array is its address, its shape, and those
   strides, in elements, that its layout leaves open.

A kernel that `allocates` has more parameters than its function, and backends treat all alike.
Its launch shape is `(1, ..., 1, threads)`, which counts groups if it has them. The added ones are:

1. the shape that the user gave, a scalar for each axis. Its places are numbered in C order;
2. the scalars `first`, `turns` and `count`. In each turn, a thread runs the place
   `first + turn * threads + thread`, if that is below `count`;
3. the cursor, a uint32 without axes that starts as zero;
4. the heap, a vector of bytes.

The last values of each of its checks are the user's work item.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from halden.records import Feature, Frame

#: The most axes of an `over=` launch or of an array argument. Groups have at most three.
MAX_RANK = 8
#: For all local arrays together. A GPU reserves it for every work item that can be resident.
MAX_LOCAL_BYTES = 32 << 10
#: Marks a field that was added to the end of a released record. Records are stored by position, and
#: such a field is left out while it has its default, so older and newer data read alike.
ADDED = "added"
#: A heap is handed out in units of so many bytes. The limits keep its cursor from wrapping round.
HEAP_GRANULE, MAX_HEAP_BYTES, MAX_HEAP_THREADS = 16, 1 << 35, 1 << 15


class Type(Enum):
    """A scalar type. The value is NumPy's name for it."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"

    # Enum's own hash is written in Python, and the compiler hashes a type with every node.
    __hash__ = object.__hash__

    def __init__(self, name: str) -> None:
        self.dtype: np.dtype[Any] = np.dtype(name)
        self.size: int = self.dtype.itemsize
        self.bits: int = 8 * self.size
        self.is_float: bool = self.dtype.kind == "f"
        self.is_signed: bool = self.dtype.kind == "i"
        self.is_integer: bool = self.dtype.kind in "iu"

    @property
    def word(self) -> Type:
        """The type that an argument of this type is widened to in a launch."""
        if self.is_float:
            return Type.F64
        return Type.U64 if self is Type.U64 else Type.I64


@attrs.frozen(cache_hash=True)
class ScalarType:
    """A number of some `type`. If `weak`, it is a Python bool, int or float, and else NumPy's."""

    type: Type
    weak: bool = False

    @property
    def word_types(self) -> tuple[Type, ...]:
        return (self.type.word,)


@attrs.frozen(cache_hash=True)
class ArrayType:
    """An array of `ndim` axes, whose elements have the given `type`.

    The `layout` "c" is C-contiguous; "rows" has a last stride of one element; "any" is the rest.
    """

    type: Type
    ndim: int
    layout: Literal["c", "rows", "any"] = "c"

    @property
    def stride_words(self) -> int:
        """How many strides a launch passes, starting from the first axis."""
        return {"c": 0, "rows": self.ndim - 1, "any": self.ndim}[self.layout]

    @property
    def word_types(self) -> tuple[Type, ...]:
        """Those of its address, its shape and its strides."""
        return Type.U64, *[Type.I64] * (self.ndim + self.stride_words)


ArgumentType: TypeAlias = ScalarType | ArrayType


@attrs.frozen
class Parameter:
    """One parameter of a kernel.

    - `name`: what the user's function calls it.
    - `type`: what the kernel was specialised on.
    - `reads`, `writes`: whether the kernel may read, and may write, an array's elements.
    - `bounds`: the inclusive range of a Python int that every work item converts to a narrower
      type. The launch raises OverflowError for a value outside it.
    """

    name: str
    type: ArgumentType
    reads: bool = False
    writes: bool = False
    bounds: tuple[int, int] | None = None


@attrs.frozen
class Field:
    """A run-time value in a message, formatted as an f-string would format it."""

    index: int
    conversion: Literal["", "r", "s", "a"] = ""
    spec: str = ""
    #: The value at `index` is then its real part, and the next one its imaginary part.
    is_complex: bool = attrs.field(default=False, repr=False, metadata={ADDED: True})
    #: If given, the field is shown only when the value at the first has the second.
    when: tuple[int, int] | None = attrs.field(default=None, repr=False, metadata={ADDED: True})
    #: If given, the values from `index` on are an array of this dtype and shape, in C order.
    array: tuple[str, tuple[int, ...]] | None = attrs.field(
        default=None, repr=False, metadata={ADDED: True}
    )


@attrs.frozen
class Site:
    """A place where a kernel talks to the host: a check, a `print` or a host call.

    All of its text stays on the host. The device sends only the site's number and values.
    """

    #: Outermost first.
    frames: tuple[Frame, ...]
    #: The message, or the printed text with its line end.
    parts: tuple[str | Field, ...] = ()
    types: tuple[ScalarType, ...] = ()
    #: The name of the built-in exception that a failed check also is.
    exception: str = ""
    #: For a host call: the function's number in `status.host_functions`, and its result type.
    function: int | None = None
    result: Type | None = None


@attrs.frozen(slots=False)
class KernelInfo:
    """The calling convention of one specialised kernel.

    - `name`: a user's text, so it is not safe in generated code.
    - `parameters`: in the order in which their words follow the launch shape.
    - `rank`: how many axes the launch shape has.
    - `group_size`: the work items of a group, in C order. It is None for an `over=` kernel.
    - `location`: where the kernel is defined.
    - `sites`: its checks, prints and host calls, which the IR and the device name by position.
    - `features`: what a device must declare to run it.
    - `shared_bytes`: the size of its own shared arrays, each rounded up to 8 bytes.
    - `prints`: whether it calls `print`.
    - `fast_math`: whether approximate math is allowed. A backend may ignore it.
    - `spread`: whether it is an `over=` kernel each of whose work items has become a group.
    - `allocates`: whether it takes arrays from a heap. That concerns only the runtime.
    """

    name: str
    parameters: tuple[Parameter, ...]
    rank: int
    group_size: tuple[int, ...] | None
    location: Frame
    sites: tuple[Site, ...] = ()
    features: frozenset[Feature] = frozenset()
    shared_bytes: int = 0
    prints: bool = False
    fast_math: bool = attrs.field(default=False, metadata={ADDED: True})
    spread: bool = attrs.field(default=False, metadata={ADDED: True})
    allocates: bool = attrs.field(default=False, metadata={ADDED: True})

    @property
    def passed(self) -> int:
        """How many of the parameters are the caller's."""
        return len(self.parameters) - (self.rank + 5) * self.allocates

    @functools.cached_property
    def id(self) -> int:
        """Names the site table in reports from the device. Never zero, and below 2**63."""
        # The work item in a spread kernel's report is read with the help of its group size.
        facts = self.name, self.rank, self.sites, *[self.group_size] * self.spread
        text = repr(facts).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:8], "little") >> 1 | 1

    @functools.cached_property
    def word_types(self) -> tuple[Type, ...]:
        passed = (word for parameter in self.parameters for word in parameter.type.word_types)
        return Type.U64, *[Type.I64] * self.rank, *passed

    @functools.cached_property
    def word_format(self) -> str:
        """The words as a `struct` format."""
        codes = {Type.U64: "Q", Type.I64: "q", Type.F64: "d"}
        return "=" + "".join(codes[word] for word in self.word_types)

    @functools.cached_property
    def first_words(self) -> tuple[int, ...]:
        """Where each parameter starts among the words."""
        starts, position = [], 1 + self.rank
        for parameter in self.parameters:
            starts.append(position)
            position += len(parameter.type.word_types)
        return tuple(starts)

    def without_float64(self) -> KernelInfo:
        """For code that emulates float64. It is launched, and reports, in the same way."""
        info = attrs.evolve(self, features=self.features - {Feature.FLOAT64})
        # A bundle's kernel keeps the id that it was compiled with.
        object.__setattr__(info, "id", self.id)
        return info

    def spans(self, words: Sequence[Any]) -> Iterator[tuple[int, int, bool]]:
        """The start and end address of each array that a launch touches, and if it writes it."""
        for parameter, first in zip(self.parameters, self.first_words, strict=True):
            kind = parameter.type
            if not isinstance(kind, ArrayType) or not (parameter.reads or parameter.writes):
                continue
            shape = words[first + 1 : first + 1 + kind.ndim]
            if 0 in shape:
                continue
            low = high = 0
            dense = 1
            for axis in reversed(range(kind.ndim)):
                stride = words[first + 1 + kind.ndim + axis] if axis < kind.stride_words else dense
                reach = stride * (shape[axis] - 1)
                low, high = low + min(reach, 0), high + max(reach, 0)
                dense *= shape[axis]
            size = kind.type.size
            yield words[first] + low * size, words[first] + (high + 1) * size, parameter.writes
