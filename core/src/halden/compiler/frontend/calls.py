"""Translates calls. A Python function is inlined at each call, with that call's types."""

from __future__ import annotations

import ast
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MappingProxyType, MethodType

import numpy as np

from halden.compiler import fold
from halden.compiler.frontend import (
    array_calls,
    atomics,
    attributes,
    builtin_calls,
    classes,
    collectives,
    complex_numbers,
    device_calls,
    flow,
    generators,
    liveness,
    math_calls,
    numpy_calls,
    objects,
    source,
    windows,
)
from halden.compiler.frontend.builder import Builder, Handler, PathEnded, Position
from halden.compiler.frontend.captured import IMMUTABLE_TYPE, constant
from halden.compiler.frontend.descriptions import describe
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.translator import Translator
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Bound,
    Closure,
    Iterator,
    Method,
    Record,
    Refused,
    Scope,
    Static,
    Tuple,
    Value,
    check_length,
    home_of,
    is_none,
    kind_of,
)

MAX_CALL_DEPTH = 32
#: How often one function may be in a chain of calls.
_MAX_REPEATS = 8
#: By identity, since a user's callable may define `==` as it likes, or have no hash.
_HANDLERS: dict[int, Handler] = {
    id(function): handler
    for module in (
        builtin_calls,
        math_calls,
        numpy_calls,
        array_calls,
        windows,
        complex_numbers,
        classes,
        device_calls,
        atomics,
        collectives,
    )
    for function, handler in module.FUNCTIONS.items()
}
#: These only read what they are given, so a list may pass for a tuple.
_TAKING_LISTS = frozenset(
    id(function) for module in (numpy_calls, array_calls, windows) for function in module.FUNCTIONS
)
_FOREIGN = (
    "numpy",
    "random",
    "statistics",
    "halden.runtime",
    "enum",
    "fractions",
    "copy",
    "dataclasses",
)
_NO_KEYWORDS: Mapping[str, Value] = MappingProxyType({})
_signature = functools.cache(inspect.signature)


def call(t: Translator, node: ast.Call) -> Value:
    callee = t.value(node.func)
    if isinstance(callee, Static) and (reduction := generators.reduction(callee, node)):
        return _reduce(t, callee.value, *reduction)
    args: tuple[Value, ...]
    if len(node.args) == 1 and isinstance(node.args[0], ast.List) and generators.reduces(callee):
        args = (t.sequence(node.args[0]),)
    elif _takes_lists(callee):
        args = _with_lists(t, node.args)
    else:
        args = t.items(node.args)
    keywords: dict[str, Value] = {}
    for keyword in node.keywords:
        value = t.value(keyword.value)
        for name, item in [(keyword.arg, value)] if keyword.arg else _unpacked(value):
            if name in keywords:
                raise Refusal(f"this call got multiple values for argument '{name}'")
            keywords[name] = item
    return apply(t, callee, args, keywords, ast.unparse(node.func))


def _takes_lists(callee: Value) -> bool:
    if isinstance(callee, Method):
        return isinstance(callee.receiver, Array)
    return isinstance(callee, Static) and id(callee.value) in _TAKING_LISTS


def _with_lists(t: Translator, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
    found: list[Value] = []
    for node in nodes:
        if isinstance(node, ast.List):
            found.append(Tuple(_with_lists(t, node.elts)))
        else:
            found += [t.sequence(node)] if isinstance(node, ast.ListComp) else t.items([node])
    check_length(len(found))
    return tuple(found)


def collect(t: Translator, node: generators.Comprehension) -> Value:
    """Its items, as a tuple."""
    return _reduce(t, tuple, node, None)


def _reduce(
    t: Translator,
    function: Callable[..., object],
    node: generators.Comprehension,
    second: ast.expr | None,
) -> Value:
    b = t.builder
    scope = _nested_scope(generators.rewrite(function, node), b.scope)
    scope.variables[generators.ITERABLE] = t.sequence(node.generators[0].iter)
    given = scope.variables[generators.GIVEN] = b.keep(t.value(second)) if second else NONE
    if second and is_none(given):
        raise Refusal("a kernel cannot reduce from None, nor to it")
    return _inline(t, scope)


def _unpacked(value: Value) -> list[tuple[str, Value]]:
    if not isinstance(value, Record) or value.cls is not dict:
        raise Refusal(
            f"** takes only a function's own **keywords in a kernel, not {describe(value)}",
            "name each argument",
        )
    return list(zip(value.names, value.items, strict=True))


def apply(
    t: Translator,
    callee: Value,
    args: Sequence[Value],
    keywords: Mapping[str, Value] = _NO_KEYWORDS,
    name: str = "",
) -> Value:
    """`callee(*args, **keywords)`. Errors call it by `name`."""
    b = t.builder
    if isinstance(callee, Static) and type(callee.value) is functools.partial:
        callee = b.captures.partial(callee.value, callee.name)
    if isinstance(callee, Bound):
        merged = {**callee.keywords, **keywords}
        return apply(t, callee.function, (*callee.args, *args), merged, name)
    if isinstance(callee, Closure):
        scope = _nested_scope(callee.node, callee.scope)
        bind(b, scope, args, keywords, callee.defaults.get)
        return _inline(t, scope)
    if isinstance(callee, Method):
        method = attributes.handler_of(callee)
        _check_arguments(method, name, (b, callee.receiver, *args), keywords)
        if isinstance(callee.receiver, Array):
            return method(b, callee.receiver, *args, **keywords)
        return flow.dispatch(b, lambda x: method(b, x, *args, **keywords), callee.receiver)
    function = callee.value if isinstance(callee, Static) else None
    name = name or getattr(function, "__name__", "") or describe(callee)
    if handler := _HANDLERS.get(id(function)) or _of_ml_dtypes(function):
        _check_arguments(handler, name, (b, *args), keywords)
        return handler(b, *args, **keywords)
    if isinstance(function, MethodType):
        receiver = constant(function.__self__, name.rpartition(".")[0])
        return apply(t, Static(function.__func__), (receiver, *args), keywords, name)
    if _is_array_library(function) and not _is_array_library(b.scope.function):
        hint = "halden.numpy queues work from the host; in a kernel, call NumPy's own function"
        raise Refusal(f"a kernel cannot call {name}()", hint)
    if isinstance(function, FunctionType) and classes.is_generated(function):
        return classes.call_generated(b, function, args, keywords)
    if isinstance(function, FunctionType) and (_is_foreign(t.kernel) or not _is_foreign(function)):
        scope = _function_scope(t, function)
        bind(b, scope, args, keywords, functools.partial(b.captures.default, function))
        return _inline(t, scope)
    if isinstance(function, type) and _is_plain_class(function):
        return classes.instantiate(b, function, args, keywords)
    is_decorated = isinstance(getattr(function, "__wrapped__", None), FunctionType)
    if not is_decorated and (own := objects.special(b, callee, "__call__")):
        return apply(t, own, args, keywords, name)
    if isinstance(callee, Refused):
        raise Refusal(callee.message)
    if not callable(function):
        raise Refusal(f"{name} is {describe(callee)}, which cannot be called")
    raise Refusal(f"a kernel cannot call {name}()", _cure(function, name))


def _cure(function: object, name: str) -> str:
    wrapped = getattr(function, "__wrapped__", None)
    if function is list:
        return "use a tuple, or an array from np.array() or np.zeros()"
    if "random" in name.split("."):
        return "make a generator for each work item, as in hal.Random(seed, hal.global_id(0))"
    if isinstance(wrapped, FunctionType) and not _is_foreign(wrapped):
        return "a helper needs no decorator: call the plain Python function"
    return (
        "a kernel calls plain Python functions, those of math and cmath, and the part of NumPy "
        "that the manual lists; hal.hostcall() runs any other on the host"
    )


def _of_ml_dtypes(function: object) -> Handler | None:
    """By name, since the package may not be installed."""
    if not isinstance(function, type) or function.__module__.partition(".")[0] != "ml_dtypes":
        return None
    if function.__name__ == "bfloat16":
        return numpy_calls.constructor(kind_of(np.dtype(function), False))
    return numpy_calls.type_info(function) if function.__name__ == "finfo" else None


def _is_plain_class(cls: type) -> bool:
    """Whether it was written in Python, on top of `object` or `tuple`, and is made as usual."""
    built_in = {base for base in cls.__mro__ if base.__flags__ & IMMUTABLE_TYPE}
    is_called_as_usual = type(cls).__call__ is type.__call__
    return (
        built_in <= {object, tuple, typing.Generic} and is_called_as_usual and not _is_foreign(cls)
    )


def _is_foreign(function: FunctionType | type) -> bool:
    """Library code that is no kernel code, where a refusal deep inside would only confuse."""
    module = f"{function.__module__}."
    return module.startswith(tuple(f"{name}." for name in _FOREIGN))


def _is_array_library(function: object) -> bool:
    """What `hal.fuse` gives is written in the seam."""
    return f"{home_of(function)}.".startswith(("halden.numpy.", "halden.runtime.api.seam."))


def _check_arguments(
    handler: Handler, name: str, args: Sequence[object], keywords: Mapping[str, Value]
) -> None:
    try:
        _signature(handler).bind(*args, **keywords)
    except TypeError as error:
        message = f"{name}() does not take these arguments in a kernel: {error}"
        hint = "give the array and the index apart, as in hal.atomic_add(counts, i, 1)"
        raise Refusal(message, hint if "atomic_" in name else "") from None


def closure(t: Translator, node: source.Definition) -> Closure:
    if isinstance(node, ast.FunctionDef) and node.decorator_list:
        raise Refusal("a function defined inside a kernel cannot have a decorator")
    spec = node.args
    positional = spec.posonlyargs + spec.args
    pairs = [
        *zip(positional[len(positional) - len(spec.defaults) :], spec.defaults, strict=True),
        *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
    ]
    defaults = {arg.arg: t.builder.keep(t.value(value)) for arg, value in pairs if value}
    return Closure(node, t.builder.scope, defaults)


def _function_scope(t: Translator, function: FunctionType) -> Scope:
    t.builder.captures.read(function, "__code__")
    if function not in t.sources:
        t.sources[function] = source.find(function, t.kernel)
    return Scope.of(t.sources[function], function)


def _nested_scope(node: source.Definition, enclosing: Scope) -> Scope:
    name = node.name if isinstance(node, ast.FunctionDef) else "<lambda>"
    analysis = liveness.variables(node)
    return Scope(name, node, enclosing.source, enclosing.function, analysis, {}, enclosing)


def bind(
    b: Builder,
    scope: Scope,
    args: Sequence[Value],
    keywords: Mapping[str, Value],
    default: Callable[[str], Value | None],
) -> None:
    """Gives each parameter its value, by Python's rules."""
    spec = scope.node.args
    positional = [arg.arg for arg in spec.posonlyargs + spec.args]
    by_keyword = [arg.arg for arg in spec.args + spec.kwonlyargs]
    bound = dict(zip(positional, args, strict=False))
    if spec.vararg:
        bound[spec.vararg.arg] = Tuple(tuple(args[len(positional) :]))
    elif len(args) > len(positional):
        raise Refusal(f"{scope.name}() takes {len(positional)} arguments, but got {len(args)}")
    extra = {name: b.keep(value) for name, value in keywords.items() if name not in by_keyword}
    if spec.kwarg:
        bound[spec.kwarg.arg] = Record(dict, tuple(extra), tuple(extra.values()))
    elif extra:
        raise Refusal(f"{scope.name}() got an unexpected keyword argument '{next(iter(extra))}'")
    for name in [name for name in keywords if name not in extra]:
        if name in bound:
            raise Refusal(f"{scope.name}() got multiple values for argument '{name}'")
        bound[name] = keywords[name]
    enter(b, scope, bound, default)


def enter(
    b: Builder, scope: Scope, given: dict[str, Value], default: Callable[[str], Value | None]
) -> None:
    """Makes the parameters the scope's variables. Those not `given` take their defaults."""
    spec = scope.node.args
    for parameter in spec.posonlyargs + spec.args + spec.kwonlyargs:
        if parameter.arg not in given:
            if (found := default(parameter.arg)) is None:
                raise Refusal(f"{scope.name}() is missing its argument '{parameter.arg}'")
            given[parameter.arg] = found
    # The prelude consumes an iterator just once.
    scope.variables = {
        name: value if scope.in_prelude and isinstance(value, Iterator) else b.keep(value, name)
        for name, value in given.items()
    }


def _inline(t: Translator, scope: Scope) -> Value:
    b = t.builder
    caller, block = b.position, b.block
    _refuse_recursion(scope, caller)
    scope.returned = b.copy(fold.FALSE, "returned")
    b.position = Position(scope, scope.node, caller)
    try:
        t.body(scope.node)
        scope.returns.append(b.edge())
    except PathEnded:
        pass
    b.position, b.block = caller, block
    if not scope.returns:
        raise PathEnded
    scope.variables = scope.returns[0].variables
    b.heap = flow.join_heaps(b, scope.returns)
    scope.finished = len(scope.returns) > 1
    return flow.join_values(b, scope.returns, scope.name)


def _refuse_recursion(scope: Scope, caller: Position | None) -> None:
    """A function may call itself while that is bound to end, as over nested records."""
    depth = repeats = 0
    while caller is not None:
        repeats += caller.scope.node is scope.node and caller.scope.function is scope.function
        caller, depth = caller.caller, depth + 1
    if repeats >= _MAX_REPEATS:
        raise Refusal(
            f"{scope.name}() calls itself, and a kernel has no call stack",
            "write the recursion as a loop, with a hal.local array as its stack if need be",
        )
    if depth > MAX_CALL_DEPTH:
        raise Refusal(f"calls are nested more than {MAX_CALL_DEPTH} deep")
