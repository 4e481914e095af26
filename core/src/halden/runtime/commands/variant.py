"""A kernel compiled for one signature and loaded on one device, and finding the one for a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from halden.backend import Binary, Command, KernelFunction, Launch, Stream
from halden.compiler import frontend
from halden.compiler.signature import ArrayType, KernelInfo, Parameter, Type
from halden.compiler.translation import Assumption, Options
from halden.records import Feature
from halden.runtime.base import reports
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Shape
from halden.runtime.base.process import log
from halden.runtime.base.sizes import Int64
from halden.runtime.commands import compiling
from halden.runtime.commands.arguments import INT64_RANGE, SCALAR_KEYS, ScalarSlot
from halden.runtime.commands.describing import Description
from halden.runtime.commands.flattening import Flat, Place
from halden.runtime.commands.patterns import match, patterns_of
from halden.runtime.ordering import tracer
from halden.runtime.ordering.cleanup import after_last_use
from halden.runtime.ordering.issue import Step
from halden.runtime.ordering.outcome import MAILBOX, OUTPUT, STATUS
from halden.runtime.ordering.storage import READ, UPDATE, Use, View

#: The compiled build writes to these as to C arrays.
Int64Buffer: TypeAlias = "memoryview[int]"
Float64Buffer: TypeAlias = "memoryview[float]"
MAX_COMPOUND_VARIANTS = 256
_CHANGING_CONSTANTS = (
    "a constant, or a value inside a function that it is given, keeps changing, so pass that as "
    "an ordinary argument"
)
_CHANGING_EXTENTS = (
    "it computes with whole arrays whose shape keeps changing, so pad them to a few lengths, or "
    "read blocks of one shape with hal.load"
)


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
        "_shape", "_stream", "allocates", "device", "extents", "formals", "function", "info",
        "launch", "needs", "patterns",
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
        extents: Sequence[tuple[int, int, int]] = (),
    ) -> None:
        self.device, self.info = device, info
        #: Those of `Translation`, or None if it is right for arrays of any shape.
        self.extents: tuple[Any, ...] | None = tuple(sorted(extents)) or None
        #: For a call with more than arrays and numbers, what its arguments look like.
        self.patterns: list[Any] | None = None
        self.formals: list[Formal] = [Formal(info.name, p) for p in info.parameters[: info.passed]]
        #: If so, a step lacks the last parameters, and only `heaps` can launch or record it.
        self.allocates: bool = info.allocates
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

    def fits(self, leaves: list[Any]) -> bool:
        """Whether the views among the leaves have the extents that it was compiled for."""
        for number, axis, length in self.extents or ():
            view: View = leaves[number]
            if view.layout.shape[axis] != length:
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
    """All the variants of one kernel.

    `load` makes one that is missing. It gives None if the kernel turned out to read attributes that
    were not passed, so that the arguments must be flattened again.
    """

    __slots__ = ("_by_extents", "_known", "_last", "_limited", "_load", "_warned", "name", "places")

    def __init__(
        self,
        name: str,
        names: Sequence[str],
        load: Callable[[DeviceState, Description], Variant | None],
    ) -> None:
        self.name = name
        self.places: list[Place] = [Place(name, parameter, None) for parameter in names]
        self._load = load
        #: For each key, the variant that was used last.
        self._known: dict[tuple[Any, ...], Variant] = {}
        #: For each key, all those that have extents.
        self._by_extents: dict[tuple[Any, ...], dict[Any, Variant]] = {}
        #: The key and extents of those with extents or more than arrays and numbers, oldest first.
        self._limited: dict[tuple[Any, ...], None] = {}
        self._warned: bool = False
        #: The last call's key, its variant, and its `Flat.key`.
        self._last: tuple[Any, ...] = ((None,), None, None)

    def __contains__(self, variant: object) -> bool:
        return variant in self._known.values()

    def find(
        self,
        device: DeviceState,
        leaves: list[Any],
        flat: Flat | None,
        rank: int,
        size: Shape | None,
    ) -> Variant | None:
        """For views and scalars, the number of the launch's axes, and its group size.

        Without `flat`, the leaves are the arguments themselves, and there is always a result.
        """
        key: tuple[Any, ...]
        variant: Variant | None
        key, variant, last = self._last
        structure: Any = None if flat is None else flat.key or None
        # Most calls are like the one before, and comparing is quicker than making a key.
        same: bool = key[0] is device and key[1] == rank and key[2] == size and last == structure
        number: Int64 = 4
        if same:
            for leaf in leaves:
                if _key_of(leaf) is not key[number]:
                    same = False
                    break
                number += 1
        if not same:
            key = device, rank, size, structure and tuple(structure), *[_key_of(x) for x in leaves]
            variant = self._known.get(key)
            self._last = key, variant, structure
        if variant is None or variant.extents is not None:
            variant = self._fitting(key, variant, leaves, structure)
        if variant is None or not variant.is_current():
            return self._compile(key, leaves, flat)
        return variant

    def like_last(
        self,
        device: DeviceState,
        values: list[Any],
        leaves: list[Any],
        rank: int,
        size: Shape | None,
    ) -> Variant | None:
        """The last call's variant, if it takes these arguments too. It appends their leaves."""
        last: tuple[Any, ...] = self._last
        key: tuple[Any, ...] = last[0]
        variant: Variant | None = last[1]
        if variant is None or variant.patterns is None:
            return None
        same: bool = key[0] is device and key[1] == rank and key[2] == size
        if not same or not match(variant.patterns, values, leaves):
            return None
        if variant.extents is not None:
            variant = self._fitting(key, variant, leaves, last[2])
        return variant if variant is not None and variant.is_current() else None

    def _fitting(
        self, key: tuple[Any, ...], first: Variant | None, leaves: list[Any], structure: Any
    ) -> Variant | None:
        """The variant of a key for the extents of these leaves. `first` is the likeliest."""
        variant: Variant
        if first is not None and first.fits(leaves):
            return first
        # The newest come first, since they replace older ones whose globals have changed.
        for variant in list(self._by_extents.get(key, {}).values())[::-1]:
            if variant.fits(leaves):
                self._known[key] = variant
                self._last = key, variant, structure
                return variant
        return None

    def _compile(self, key: tuple[Any, ...], leaves: list[Any], flat: Any) -> Variant | None:
        device, rank, size = key[:3]
        call = Description(self.places, leaves, flat, rank, size)
        device.check()
        if size is not None:
            device.require(Feature.GROUPS, "a launch with groups=")
            compiling.check_group_size(device, self.name, size)
        with tracer.on_host("compile", f"compile {self.name}", device=device.uri):
            variant = self._load(device, call)
        if variant is not None:
            key = device, rank, size, tuple(call.key) or None, *key[4:]
            if call.key:
                variant.patterns = patterns_of(self.places, call.key, key[4:])
            if variant.extents is not None:
                siblings = self._by_extents.setdefault(key, {})
                siblings.pop(variant.extents, None)
                siblings[variant.extents] = variant
            if call.key or variant.extents is not None:
                self._limit(key, variant.extents)
            self._known[key] = variant
            self._last = key, variant, call.key or None
        return variant

    def _limit(self, key: tuple[Any, ...], extents: Any) -> None:
        """Constants and extents have no end of values, so the oldest variants are dropped."""
        self._limited[key, extents] = None
        for old_key, old_extents in list(self._limited)[:-MAX_COMPOUND_VARIANTS]:
            self._limited.pop((old_key, old_extents), None)
            self._known.pop(old_key, None)
            siblings = self._by_extents.get(old_key, {})
            siblings.pop(old_extents, None)
            if not siblings:
                self._by_extents.pop(old_key, None)
            if not self._warned:
                self._warned = True
                log.warning(
                    "%s has been compiled over %d times; %s",
                    self.name,
                    MAX_COMPOUND_VARIANTS,
                    _CHANGING_EXTENTS if siblings else _CHANGING_CONSTANTS,
                )

    def steps(self, device: DeviceState, values: list[Any], shape: Shape) -> list[Step]:
        """For views and scalars."""
        variant = self.find(device, values, None, len(shape), None)
        assert variant is not None
        step = variant.step(values, shape)
        return [] if step is None else [step]


def _key_of(leaf: Any) -> Any:
    """Empty for what is no leaf after all, which is then refused on the way to compiling."""
    if type(leaf) is View:
        view: View = leaf
        return view.layout.key
    return SCALAR_KEYS.get(type(leaf)) or (leaf.key if type(leaf) is ScalarSlot else "")


def variants_of(function: Any, parameters: Sequence[str], options: Options) -> Variants:
    """For a Python function, which is compiled as it is needed."""
    frontend.capture(function)

    def compile_for(device: DeviceState, call: Description) -> Variant | None:
        translation = call.translate(function, compiling.options_for(device, options))
        if translation is None:
            return None
        info, binary = compiling.compile_for(device, translation)
        return Variant(device, info, binary, translation.assumptions, translation.extents)

    return Variants(function.__name__, parameters, compile_for)
