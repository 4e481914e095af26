"""`@hal.kernel`: a Python function that is compiled for each way in which it is called."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NoReturn, cast, overload

from halden.compiler import frontend, interpreter, printer
from halden.compiler.arguments import Signature
from halden.compiler.translation import Options, Translation
from halden.runtime.base import interrupts
from halden.runtime.base.layout import Shape
from halden.runtime.commands import compiling, constants, current
from halden.runtime.commands.arguments import launch_shape
from halden.runtime.commands.borrowing import Borrowed
from halden.runtime.commands.call import (
    BoundCall,
    BoundHandle,
    Caller,
    KernelHandle,
    MethodHandle,
    values_of,
)
from halden.runtime.commands.describing import Description
from halden.runtime.commands.host_copies import HostCopies
from halden.runtime.commands.variant import Variants, variants_of

if TYPE_CHECKING:
    from halden.runtime.api.queue import Queue

_RESERVED = ("over", "groups", "group_size", "queue")
_SELF = ("self",)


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
        """A prepared call, which takes only an optional `queue`. It keeps its arguments alive.

        Each call passes what the records among them hold at that time.
        """
        caller, state = self._caller, current.state_of(queue)
        given = values_of(self, args, named)
        shape, size = launch_shape(self.__name__, over, groups, group_size)
        borrow = functools.partial(Borrowed, state)
        flat, variant = caller.prepare(state.device, given, len(shape), size, borrow)
        step = variant.step(flat.leaves, shape)
        # Foreign arrays may move between calls, and records and closures may change, so each call
        # takes those apart anew.
        settled = not flat.foreign and all(map(constants.is_settled, flat.objects.values()))
        repeatable = settled and step is not None and all(use.repeatable for use in step.uses)
        fixed = BoundCall(step) if repeatable and step and not variant.allocates else None

        def launch(queue: "Queue | None" = queue) -> None:
            if not (fixed and fixed.repeat(queue)):
                caller.launch(current.state_of(queue), given.copy(), shape, size)

        return launch


class PythonKernel(Kernel):
    """A kernel made from a function, which is `__wrapped__`."""

    def __init__(self, function: FunctionType, options: Options) -> None:
        parameters = inspect.signature(function, follow_wrapped=False)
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
        values, shape, size = self._parse(args, options)
        queue = options.get("queue") or current.handle()
        state = current.state_of(queue)
        width = state.device.info.limits.subgroup_size if size else 1
        parameters, places = self._caller.parameters, self._caller.variants.places
        with interrupts.context_manager(current.made_current)(queue, None):
            copies = HostCopies(state)
            try:
                named = {p.path: copies.of(v, p) for p, v in zip(places, values, strict=True)}
                bound = inspect.BoundArguments(parameters, named)
                function = functools.partial(self._function, **bound.kwargs)
                interpreter.interpret(function, bound.args, shape, size, width)
            finally:
                copies.write_back()

    def _parse(
        self, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[list[Any], Shape, Shape | None]:
        named = {key: value for key, value in options.items() if key not in _RESERVED}
        values = values_of(self, args, named)
        return values, *launch_shape(self.__name__, *(options.get(key) for key in _RESERVED[:3]))

    def _translate_call(self, args: tuple[Any, ...], options: dict[str, Any]) -> Translation:
        values, shape, size = self._parse(args, options)
        caller, state = self._caller, current.state_of(options.get("queue"))
        known = compiling.options_for(state.device, self._options)
        translation = None
        while translation is None:
            flat = caller.flatten(values)
            Borrowed(state, flat.leaves, flat.foreign, for_launch=False)
            call = Description(caller.variants.places, flat.leaves, flat, len(shape), size)
            translation = call.translate(self._function, known)
        return translation


class BoundKernel(BoundHandle, PythonKernel):
    """A kernel that is a method, with its instance or class as `__self__`."""

    @property
    def __self__(self) -> Any:
        return self._receiver[0]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self._function, self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unbound, name)

    def __repr__(self) -> str:
        return f"<Kernel {self.__name__} of a {type(self.__self__).__name__}>"

    def __eq__(self, other: object) -> bool:
        alike = isinstance(other, BoundKernel) and other._unbound is self._unbound
        return alike and cast(Any, other).__self__ is self.__self__

    def __hash__(self) -> int:
        return hash((self._unbound, id(self.__self__)))

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


class MethodKernel(MethodHandle, PythonKernel):
    """A kernel whose first parameter is the instance, or the class, that it is read from."""

    def __init__(self, function: FunctionType, options: Options, of_class: bool) -> None:
        PythonKernel.__init__(self, function, options)
        self._bound_class, self._new, self._of_class = BoundKernel, BoundKernel.__new__, of_class


def _decorate(function: Any, options: Options) -> PythonKernel:
    wrapper = type(function) if isinstance(function, staticmethod | classmethod) else None
    function = function.__func__ if wrapper else function
    if not isinstance(function, FunctionType):
        raise TypeError(f"a kernel is made from a Python function, not {function!r}")
    code = function.__code__
    # Any other kernel that is kept in a class is not bound, and takes just what it is given.
    if wrapper is classmethod or (
        not wrapper and code.co_varnames[: code.co_argcount][:1] == _SELF
    ):
        return MethodKernel(function, options, wrapper is classmethod)
    made = PythonKernel(function, options)
    if not wrapper and code.co_qualname.rpartition(".")[0][-1:] not in ("", ">"):
        made._caller.advice = (
            "; a kernel is a method only if its first parameter is named self, or if "
            "@hal.kernel is written above @classmethod"
        )
    return made


def translate(kernel: PythonKernel, signature: Signature) -> Translation:
    return frontend.translate(kernel._function, signature, kernel._options)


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
        return functools.partial(_decorate, options=options)
    return _decorate(function, options)
