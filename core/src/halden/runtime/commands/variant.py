"""A kernel compiled for one signature and loaded on one device, and finding the one for a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from halden.backend import Binary, Command, KernelFunction, Launch, Stream
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.compiler.signature import ArrayType, KernelInfo, Parameter, Type
from halden.compiler.translation import Assumption, Options
from halden.records import Feature
from halden.runtime.base import reports
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Shape
from halden.runtime.base.sizes import Int64
from halden.runtime.commands import compiling
from halden.runtime.commands.arguments import INT64_RANGE, SCALAR_KEYS, ScalarSlot, classify
from halden.runtime.ordering import tracer
from halden.runtime.ordering.cleanup import after_last_use
from halden.runtime.ordering.issue import Step
from halden.runtime.ordering.outcome import MAILBOX, OUTPUT, STATUS
from halden.runtime.ordering.storage import READ, UPDATE, Use, View

#: The compiled build writes to these as to C arrays.
Int64Buffer: TypeAlias = "memoryview[int]"
Float64Buffer: TypeAlias = "memoryview[float]"


class Formal:
    """One parameter of a variant, in the form that a call needs."""

    __slots__ = ("high", "is_float", "kind", "low", "mode", "name", "words")

    def __init__(self, kernel: str, parameter: Parameter) -> None:
        self.kind = kind = parameter.type
        self.name = f"{kernel}: argument {parameter.name!r}"
        self.mode = UPDATE if parameter.writes else READ
        self.is_float: bool = kind.type.is_float
        #: For an array, how many words follow its address. For a scalar it is negative.
        self.words: Int64 = len(kind.word_types) - 1 if isinstance(kind, ArrayType) else -1
        whole = (0, (1 << 64) - 1) if kind.type is Type.U64 else INT64_RANGE
        self.low, self.high = parameter.bounds or whole

    def scalar_word(self, value: Any, name: str) -> Any:
        """A slot stays in the words as itself."""
        if type(value) is ScalarSlot:
            if value.kind.type.is_float != self.is_float:
                raise TypeError(f"{name} is a float, so its slot must be like a float")
            return value
        if self.is_float:
            return float(value)
        number = int(value)
        if not self.low <= number <= self.high:
            raise OverflowError(
                f"{name} is {number}, but the kernel needs it from {self.low} to {self.high}"
            )
        return number


class Variant:
    __slots__ = (
        "__weakref__", "_absent", "_aim", "_attributes", "_fire", "_floats", "_ints", "_items",
        "_shape", "_stream", "device", "formals", "function", "info", "launch", "needs",
    )  # fmt: skip

    _items: list[Any]
    _attributes: list[Any]
    _absent: list[Any]
    _aim: Any

    def __init__(
        self,
        device: DeviceState,
        info: KernelInfo,
        binary: Binary,
        assumed: Sequence[Assumption] = (),
    ) -> None:
        self.device, self.info = device, info
        self.formals: list[Formal] = [Formal(info.name, each) for each in info.parameters]
        calls_host = Feature.HOSTCALL in info.features
        self.needs: Int64 = STATUS | OUTPUT * info.prints | MAILBOX * calls_host
        self._items, self._attributes, self._absent = [
            [(each.holder, each.name, each.value) for each in assumed if each.kind == kind]
            for kind in ("item", "attribute", "absent")
        ]
        reports.kernels[info.id] = info
        self.function: KernelFunction = device.call(device.native.load_kernel, binary, info)
        after_last_use(device, self, self.function.close)
        self.launch = self.function.launcher()
        buffer, self._aim = self.function.prepared_launcher() or (memoryview(bytearray(8)), None)
        self._ints: Int64Buffer = buffer.cast("B").cast("q")
        self._floats: Float64Buffer = buffer.cast("B").cast("d")
        #: What the prepared launcher is aimed at.
        self._stream: Stream | None = None
        self._shape: Shape = ()
        self._fire: Any = None

    def fire(self, stream: Stream, status: int, shape: Shape, words: list[Any]) -> bool:
        """Launches through the backend's prepared launcher, if it has one and that can."""
        if self._aim is None:
            return False
        if stream is not self._stream or shape != self._shape:
            # Cleared first and set last, so that an interrupt leaves nothing half aimed.
            self._stream = None
            self._fire, self._shape = self._aim(stream, shape), shape
            self._stream = stream
        at: Int64 = 1
        try:
            self._ints[0] = status
            for word in words:
                if type(word) is float:
                    self._floats[at] = word
                else:
                    self._ints[at] = word
                at += 1
        except (OverflowError, ValueError):  # An unsigned word has its top bit set.
            return False
        return not self._fire()

    def is_current(self) -> bool:
        """Whether each `Assumption` holds, so that the kernel's globals are as they were."""
        try:
            for holder, name, value in self._items:
                if holder[name] is not value:
                    return False
            for holder, name, value in self._attributes:
                if getattr(holder, name) is not value:
                    return False
            for holder, name, _ in self._absent:
                if name in holder:
                    return False
        except (LookupError, AttributeError, ValueError):
            return False
        return True

    def step(self, values: list[Any], shape: Shape) -> LaunchStep | None:
        """Checks views and scalars, and lays them out as words. None if there are no items."""
        formal: Formal
        words: list[Any] = list(shape)
        uses: list[Use] = []
        number: Int64 = 0
        for formal in self.formals:
            if formal.words < 0:
                words.append(formal.scalar_word(values[number], formal.name))
            else:
                view: View = values[number]
                use = view.use(self.device, formal.mode, formal.name)
                uses.append(use)
                words.append(use.address)
                known = view.layout.words
                if len(known) != formal.words:
                    known = view.layout.words_as(formal.kind)
                for word in known:
                    words.append(word)
            number += 1  # noqa: SIM113
        return None if 0 in shape else LaunchStep(self, uses, shape, words)


class LaunchStep(Step):
    __slots__ = ("shape", "variant", "words")

    def __init__(self, variant: Variant, uses: list[Use], shape: Shape, words: list[Any]) -> None:
        self.variant = self.code = variant
        self.uses, self.needs, self.owners = uses, variant.needs, None
        self.shape = shape
        #: All but the first, which is the address of the status block.
        self.words = words

    def send(self, stream: Stream, status: int) -> None:
        if not self.variant.fire(stream, status, self.shape, self.words):
            self.variant.launch(stream, status, *self.words)

    def command(self) -> Command:
        return Launch(self.variant.function, (0, *self.words))


class Variants:
    """All the variants of one kernel. `load` makes one that is missing."""

    __slots__ = ("_known", "_last", "_load", "name", "names")

    def __init__(
        self, name: str, names: Sequence[str], load: Callable[[DeviceState, Signature], Variant]
    ) -> None:
        self.name = name
        #: What error messages call the arguments.
        self.names: list[str] = [f"{name}: argument {parameter!r}" for parameter in names]
        self._load = load
        self._known: dict[tuple[Any, ...], Variant] = {}
        self._last: tuple[Any, ...] = ((None,), None)

    def __contains__(self, variant: object) -> bool:
        return variant in self._known.values()

    def signature(self, values: list[Any], rank: int, size: Shape | None) -> Signature:
        return Signature(tuple(map(classify, values, self.names)), rank, size)

    def find(
        self, device: DeviceState, values: list[Any], rank: int, size: Shape | None
    ) -> Variant:
        """For views and scalars, the number of the launch's axes, and its group size."""
        key: tuple[Any, ...]
        variant: Variant | None
        key, variant = self._last
        # Most calls are like the one before, and comparing is quicker than making a key.
        same: bool = key[0] is device and key[1] == rank and key[2] == size
        number: Int64 = 0
        while same and number < len(values):
            same = self._key_of(values[number], number) is key[3 + number]
            number += 1
        if not same:
            key = device, rank, size, *[self._key_of(values[n], n) for n in range(len(values))]
            variant = self._known.get(key)
            self._last = key, variant
        if variant is None or not variant.is_current():
            signature = self.signature(values, rank, size)
            device.check()
            if size is not None:
                device.require(Feature.GROUPS, "a launch with groups=")
                compiling.check_group_size(device, self.name, size)
            with tracer.on_host("compile", f"compile {self.name}", device=device.uri):
                variant = self._known[key] = self._load(device, signature)
            self._last = key, variant
        return variant

    def _key_of(self, value: Any, number: Int64) -> str:
        if type(value) is View:
            view: View = value
            return view.layout.key
        return SCALAR_KEYS.get(type(value)) or repr(classify(value, self.names[number]))

    def steps(
        self, device: DeviceState, values: list[Any], shape: Shape, size: Shape | None = None
    ) -> list[Step]:
        step = self.find(device, values, len(shape), size).step(values, shape)
        return [] if step is None else [step]


def variants_of(function: Any, parameters: Sequence[str], options: Options) -> Variants:
    """For a Python function, which is compiled as it is needed."""
    frontend.capture(function)

    def compile_for(device: DeviceState, signature: Signature) -> Variant:
        known = attrs.evolve(options, features=device.info.features)
        translation = frontend.translate(function, signature, known)
        info, binary = compiling.compile_for(device, translation)
        return Variant(device, info, binary, translation.assumptions)

    return Variants(function.__name__, parameters, compile_for)
