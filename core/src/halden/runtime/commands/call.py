"""A kernel call, from its arguments to `issue`."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from halden.backend import Stream
from halden.compiler.signature import MAX_RANK
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Shape
from halden.runtime.base.sizes import Int64
from halden.runtime.commands import heaps
from halden.runtime.commands.arguments import SCALAR_KEYS, launch_shape
from halden.runtime.commands.borrowing import Borrowed
from halden.runtime.commands.compound import FOREIGN, Fields
from halden.runtime.commands.current import state_of
from halden.runtime.commands.flattening import Flat, Form, Place
from halden.runtime.commands.variant import LaunchStep, Variant, Variants
from halden.runtime.memory.elements import Memory
from halden.runtime.ordering.issue import issue
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import Use, deferrals

_VAR_POSITIONAL = inspect.Parameter.VAR_POSITIONAL
_VAR_KEYWORD = inspect.Parameter.VAR_KEYWORD
#: With `**keywords` there is no end to the ways of passing arguments.
_MAX_ORDERS = 1024
_NONE_FOREIGN: dict[int, str] = {}


class Caller:
    """Turns the calls of one kernel into launches."""

    __slots__ = ("_orders", "_positional", "_variadic", "advice", "parameters", "variants")

    def __init__(self, parameters: inspect.Signature, variants: Variants) -> None:
        self.parameters, self.variants = parameters, variants
        #: What to add when the arguments do not fit the parameters.
        self.advice = ""
        kinds = [parameter.kind for parameter in parameters.parameters.values()]
        self._variadic: bool = _VAR_POSITIONAL in kinds or _VAR_KEYWORD in kinds
        by_position = not self._variadic and inspect.Parameter.KEYWORD_ONLY not in kinds
        self._positional: Int64 = len(kinds) if by_position else -1
        #: For each way of passing arguments: where each parameter's value is, and the defaults.
        #: For `*args` that is a tuple of places, and for `**keywords` a dictionary of them.
        self._orders: dict[tuple[Any, ...], tuple[list[Any], tuple[Any, ...]]] = {}

    def values(self, args: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        """The arguments in the order of the parameters."""
        if not named and len(args) == self._positional:
            return list(args)
        key = len(args), *named
        places, defaults = self._orders.get(key) or self._learn_order(key)
        given = *args, *named.values(), *defaults
        if self._variadic:
            return [_gather(given, place) for place in places]
        return [given[place] for place in places]

    def launch(
        self, queue: QueueState, values: list[Any], shape: Shape, size: Shape | None
    ) -> None:
        variants: Variants = self.variants
        variant: Variant | None
        borrowed: Borrowed | None = None
        leaves: list[Any] = values
        foreign: dict[int, str] | None = _take_views(values, variants.places)
        if foreign is None:
            leaves = []
            variant = variants.like_last(queue.device, values, leaves, len(shape), size)
        else:
            borrowed = Borrowed(queue, leaves, foreign) if foreign else None
            variant = variants.find(queue.device, leaves, None, len(shape), size)
        while variant is None:
            flat: Flat = Flat()
            flat.add_all(variants.places, values)
            leaves = flat.leaves
            borrowed = Borrowed(queue, leaves, flat.foreign) if flat.foreign else None
            variant = variants.find(queue.device, leaves, flat, len(shape), size)
        step = variant.step(leaves, shape)
        if step is None:
            return
        if borrowed is not None:
            step.owners = borrowed.owners
        work = heaps.launch(queue, step) if variant.allocates else issue(queue, step)
        if borrowed is not None:
            borrowed.give_back(work, variant.formals)

    def prepare(
        self,
        device: DeviceState,
        values: list[Any],
        rank: int,
        size: Shape | None,
        adopt: Callable[[list[Any], dict[int, str]], object],
    ) -> tuple[Flat, Variant]:
        """Compiles as `launch` does. `adopt` replaces or refuses the foreign leaves."""
        while True:
            flat = self.flatten(values)
            adopt(flat.leaves, flat.foreign)
            variant = self.variants.find(device, flat.leaves, flat, rank, size)
            if variant is not None:
                return flat, variant

    def flatten(self, values: list[Any]) -> Flat:
        flat = Flat()
        flat.add_all(self.variants.places, values)
        return flat

    def _learn_order(self, key: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
        count, keywords = key[0], key[1:]
        try:
            numbered = dict(zip(keywords, range(count, count + len(keywords)), strict=True))
            given = self.parameters.bind(*range(count), **numbered).arguments
        except TypeError as error:
            raise TypeError(f"{self.variants.name}: {error}{self.advice}") from None
        parameters = self.parameters.parameters.values()
        first_default = count + len(keywords)
        empty: dict[Any, Any] = {_VAR_POSITIONAL: (), _VAR_KEYWORD: {}}
        places = [
            given.get(each.name, empty.get(each.kind, first_default + n))
            for n, each in enumerate(parameters)
        ]
        order = places, tuple([each.default for each in parameters])
        if len(self._orders) > _MAX_ORDERS:
            self._orders.clear()
        self._orders[key] = order
        return order


def _gather(given: tuple[Any, ...], place: Any) -> Any:
    if type(place) is int:
        return given[place]
    if type(place) is tuple:
        return given[place[0] : place[-1] + 1] if place else ()
    return Fields(dict, {name: given[number] for name, number in place.items()})


def _take_views(values: list[Any], places: list[Place]) -> dict[int, str] | None:
    """Puts views in the place of our arrays, and gives what `Flat.foreign` would be.

    It gives up, with None, at anything but arrays and numbers.
    """
    foreign: dict[int, str] = _NONE_FOREIGN
    for number in range(len(values)):
        value = values[number]
        if isinstance(value, Memory):
            memory: Memory = value
            values[number] = memory._view
        elif type(value) not in SCALAR_KEYS:
            place: Place = places[number]
            form: Form | None = place.forms.get(type(value))
            if form is None or form.kind is not FOREIGN:
                return None
            foreign = {} if foreign is _NONE_FOREIGN else foreign
            foreign[number] = place.name
    return foreign


class KernelHandle:
    """The base of `Kernel`."""

    __slots__ = ("_caller", "_receiver")

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        #: For a bound method, its first argument.
        self._receiver: tuple[Any, ...] = ()

    def __call__(
        self,
        /,
        *args: Any,
        over: Any = None,
        groups: Any = None,
        group_size: Any = None,
        queue: Any = None,
        **named: Any,
    ) -> None:
        caller, state = self._caller, state_of(queue)
        values = caller.values(self._receiver + args if self._receiver else args, named)
        if groups is None and group_size is None:
            shape, size = _plain_shape(over), None
        else:
            shape, size = _plain_shape(groups), _plain_shape(group_size)
            if over is not None or not 0 < len(shape) == len(size) <= 3:
                shape = ()
        if not shape:
            shape, size = launch_shape(caller.variants.name, over, groups, group_size)
        caller.launch(state, values, shape, size)


class MethodHandle(KernelHandle):
    """The base of a kernel that is a method. Its bound form is a `_bound_class`."""

    __slots__ = ("_bound_class", "_new", "_of_class")

    _bound_class: Any
    #: That class's `__new__`. This runs at every call, and looking it up would show.
    _new: Any
    #: Whether it is bound to a class, and not to an instance.
    _of_class: bool

    def __get__(self, instance: Any, owner: Any) -> Any:
        if self._of_class:
            instance = owner
        elif instance is None:
            return self
        bound: BoundHandle = self._new(self._bound_class)
        bound._caller, bound._receiver, bound._unbound = self._caller, (instance,), self
        return bound


class BoundHandle(KernelHandle):
    __slots__ = ("_unbound",)

    _unbound: Any


def values_of(kernel: Any, args: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
    """The arguments of a call, with that to which a method is bound."""
    if type(kernel) is MethodType:
        return values_of(kernel.__func__, (kernel.__self__, *args), named)
    return caller_of(kernel).values(kernel._receiver + args, named)


def caller_of(kernel: Any) -> Caller:
    if type(kernel) is MethodType and isinstance(kernel.__func__, KernelHandle):
        kernel = kernel.__func__  # As `classmethod` gives it.
    if not isinstance(kernel, KernelHandle):
        raise TypeError(f"expected a kernel, not {kernel!r}; decorate it with @hal.kernel")
    return kernel._caller


def _plain_shape(shape: Any) -> Shape:
    """A shape that needs no further check, or else an empty one."""
    if type(shape) is int:
        return (shape,) if 0 < shape < 1 << 30 else ()
    if type(shape) is not tuple or len(shape) > MAX_RANK:
        return ()
    count = 1
    for extent in shape:
        if type(extent) is not int or extent <= 0:
            return ()
        count *= extent
    return shape if count < 1 << 30 else ()


class BoundCall(LaunchStep):
    """One launch, repeated."""

    __slots__ = ("_launch",)

    def __init__(self, step: LaunchStep) -> None:
        super().__init__(step.variant, step.uses, step.shape, step.words)
        self._launch = step.variant.function.bound_launcher(tuple(step.words))

    def repeat(self, queue: Any) -> bool:
        """Does nothing, and says so, if anything is no longer as it was when bound."""
        use: Use
        state = state_of(queue)
        for use in self.uses:
            if use.storage.keep_alive is None:
                return False
        if deferrals or state.device is not self.variant.device or not self.variant.is_current():
            return False
        issue(state, self)
        return True

    def send(self, stream: Stream, status: int) -> None:
        if not self.variant.fire(stream, status, self.shape, self.words):
            self._launch(stream, status)
