"""`@hal.kernel`: a Python function that is compiled for each way in which it is called."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, cast, overload

import attrs
import numpy as np

from halden.compiler import frontend, interpreter, printer
from halden.compiler.arguments import Signature
from halden.compiler.translation import Options, Translation
from halden.records import Feature
from halden.runtime.base import interrupts
from halden.runtime.base.layout import Shape, dense
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import compiling, current, transfer
from halden.runtime.commands.arguments import launch_shape
from halden.runtime.commands.borrowing import Borrowed
from halden.runtime.commands.call import BoundCall, Caller, KernelHandle, take_views
from halden.runtime.commands.variant import Variants, variants_of
from halden.runtime.ordering.storage import View

if TYPE_CHECKING:
    from halden.runtime.api.queue import Queue

_RESERVED = ("over", "groups", "group_size", "queue")


class Kernel(KernelHandle):
    """Call it with its arguments and `over=shape`, or `groups=shape, group_size=shape`.

    The call is queued, on `queue=` or else the current queue, and returns at once.
    """

    __name__: str

    def __init__(self, parameters: inspect.Signature, variants: Variants) -> None:
        super().__init__(Caller(parameters, variants))
        self.__name__ = variants.name

    def __repr__(self) -> str:
        return f"<Kernel {self.__name__}>"

    def __getitem__(self, launch: object) -> NoReturn:
        raise TypeError(
            f"a launch's shape follows its arguments: {self.__name__}(..., over=shape), "
            f"or {self.__name__}(..., groups=shape, group_size=shape)"
        )

    def bind(
        self,
        /,
        *args: Any,
        over: Any = None,
        groups: Any = None,
        group_size: Any = None,
        queue: "Queue | None" = None,
        **named: Any,
    ) -> Callable[..., None]:
        """A prepared call, which takes only an optional `queue`. It keeps its arguments alive."""
        caller, state = self._caller, current.state_of(queue)
        given = caller.values(args, named)
        shape, size = launch_shape(self.__name__, over, groups, group_size)
        values = given.copy()
        ours = take_views(values)
        if not ours:
            # Their libraries may use or move them between calls, so each call borrows them anew.
            Borrowed(state, values, caller.variants.names)
        step = caller.variants.find(state.device, values, len(shape), size).step(values, shape)
        fixed = BoundCall(step) if ours and step and all(u.repeatable for u in step.uses) else None

        def launch(queue: "Queue | None" = queue) -> None:
            if not (fixed and fixed.repeat(queue)):
                caller.launch(current.state_of(queue), given.copy(), shape, size)

        return launch


class PythonKernel(Kernel):
    """A kernel made from a function, which is `__wrapped__`."""

    def __init__(self, function: Callable[..., None], options: Options) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a kernel is made from a Python function, not {function!r}")
        parameters = inspect.signature(function, follow_wrapped=False)
        for parameter in parameters.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"{function.__name__}: a kernel cannot take {parameter}")
        super().__init__(parameters, variants_of(function, list(parameters.parameters), options))
        functools.update_wrapper(self, function)
        self._function, self._options = function, options

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def ir(self, /, *args: Any, **options: Any) -> str:
        """The intermediate representation for a call with these arguments. Nothing runs."""
        return printer.format_kernel(self._translate_call(args, options).kernel)

    def source(self, /, *args: Any, **options: Any) -> str:
        """The code that the queue's backend generates for a call with these arguments."""
        device = current.state_of(options.get("queue")).device
        return compiling.source_for(device, self._translate_call(args, options))

    def interpret(self, /, *args: Any, **options: Any) -> None:
        """Runs a call as plain Python on the host, where a debugger can step through it."""
        values, shape, size, borrowed = self._parse(args, options)
        queue = options.get("queue") or current.handle()
        width = current.state_of(queue).device.info.limits.subgroup_size if size else 1
        parameters = self._caller.parameters
        with interrupts.context_manager(current.made_current)(queue, None):
            hosts = [transfer.read(v, FOREVER) if isinstance(v, View) else v for v in values]
            before = [np.copy(host) for host in hosts]
            named = dict(zip(parameters.parameters, hosts, strict=True))
            bound = inspect.BoundArguments(parameters, named)
            function = functools.partial(self._function, **bound.kwargs)
            try:
                interpreter.interpret(function, bound.args, shape, size, width)
            finally:
                for value, host, old in zip(values, hosts, before, strict=True):
                    if isinstance(value, View) and host.tobytes() != old.tobytes():
                        transfer.upload(current.queue_on(value.storage.home(None)), value, host)
                borrowed.hand_over()

    def _parse(
        self, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[list[Any], Shape, Shape | None, Borrowed]:
        named = {key: value for key, value in options.items() if key not in _RESERVED}
        values, names = self._caller.values(args, named), self._caller.variants.names
        shape, size = launch_shape(self.__name__, *(options.get(key) for key in _RESERVED[:3]))
        take_views(values)
        state = current.state_of(options.get("queue"))
        return values, shape, size, Borrowed(state, values, names, for_launch=False)

    def _translate_call(self, args: tuple[Any, ...], options: dict[str, Any]) -> Translation:
        values, shape, size, _ = self._parse(args, options)
        for number, value in enumerate(values):
            if isinstance(value, np.ndarray):
                values[number] = View(cast(Any, None), 0, dense(value.shape, value.dtype))
        features = current.state_of(options.get("queue")).device.info.features
        return translate(self, self._caller.variants.signature(values, len(shape), size), features)


def translate(
    kernel: PythonKernel, signature: Signature, features: frozenset[Feature] = frozenset()
) -> Translation:
    options = attrs.evolve(kernel._options, features=features)
    return frontend.translate(kernel._function, signature, options)


@overload
def kernel(
    function: Callable[..., None], /, *, checked: bool = True, fast_math: bool = False
) -> PythonKernel: ...
@overload
def kernel(
    *, checked: bool = True, fast_math: bool = False
) -> Callable[[Callable[..., None]], PythonKernel]: ...
def kernel(
    function: Callable[..., None] | None = None, /, *, checked: bool = True, fast_math: bool = False
) -> Any:
    """Makes a function a kernel.

    With `checked=False` its indices are not tested. With `fast_math=True` it may use the hardware's
    approximate division, roots and elementary functions.
    """
    options = Options(bool(checked), bool(fast_math))
    if function is None:
        return functools.partial(PythonKernel, options=options)
    return PythonKernel(function, options)
