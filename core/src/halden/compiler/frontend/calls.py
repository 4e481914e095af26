"""Translates calls. A Python function is inlined at each call, with that call's types."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType

import numpy as np

from halden.compiler.frontend import (
    atomics,
    collectives,
    device_calls,
    flow,
    fold,
    generators,
    library,
    liveness,
    source,
)
from halden.compiler.frontend.builder import Builder, PathEnded, Position
from halden.compiler.frontend.captured import constant
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.translator import Translator
from halden.compiler.frontend.values import (
    Closure,
    Method,
    Scope,
    Static,
    Tuple,
    Value,
    describe,
)

MAX_CALL_DEPTH = 32
#: By identity, since a user's callable may define `==` as it likes, or have no hash.
_HANDLERS = {
    id(function): handler
    for module in (library, device_calls, atomics, collectives)
    for function, handler in module.FUNCTIONS.items()
}
_CURES = {
    id(function): cure
    for functions, cure in [
        (
            (np.empty, np.zeros, np.ones, np.full, np.array, list),
            "use a tuple, or `v = hal.local(shape, dtype)` and then `v[:] = value`",
        ),
        (
            (np.sum, np.min, np.max, np.any, np.all, np.dot, np.mean),
            "the built-in sum, min, max, any and all take a 1-d array or a generator expression",
        ),
        ((complex,), "keep the real and imaginary parts in two variables"),
    ]
    for function in functions
}
_FOREIGN = ("numpy", "random", "statistics", "halden.runtime")
_signature = functools.cache(inspect.signature)


def call(t: Translator, node: ast.Call) -> Value:
    callee = t.value(node.func)
    if reduction := generators.reduction(callee, node):
        definition, iterable = reduction
        scope = _nested_scope(definition, t.builder.scope)
        scope.variables[generators.ITERABLE] = t.sequence(iterable)
        return _inline(t, scope)
    args: tuple[Value, ...]
    if len(node.args) == 1 and isinstance(node.args[0], ast.List) and generators.reduces(callee):
        args = (t.sequence(node.args[0]),)
    else:
        args = t.items(node.args)
    keywords = {}
    for keyword in node.keywords:
        if keyword.arg is None:
            raise Refusal("a kernel cannot pass **keywords", "name each argument")
        keywords[keyword.arg] = t.value(keyword.value)
    return apply(t, callee, args, keywords, ast.unparse(node.func))


def apply(
    t: Translator, callee: Value, args: Sequence[Value], keywords: dict[str, Value], name: str
) -> Value:
    b = t.builder
    if isinstance(callee, Closure):
        scope = _nested_scope(callee.node, callee.scope)
        bind(b, scope, args, keywords, callee.defaults.get)
        return _inline(t, scope)
    if isinstance(callee, Method):
        method = library.METHODS[callee.name]
        _check_arguments(method, name, (b, callee.receiver, *args), keywords)
        return flow.dispatch(b, lambda x: method(b, x, *args, **keywords), callee.receiver)
    function = callee.value if isinstance(callee, Static) else None
    if handler := _HANDLERS.get(id(function)):
        _check_arguments(handler, name, (b, *args), keywords)
        return handler(b, *args, **keywords)
    if isinstance(function, MethodType):
        receiver = constant(function.__self__, name.rpartition(".")[0])
        return apply(t, Static(function.__func__), (receiver, *args), keywords, name)
    if isinstance(function, FunctionType) and (_is_foreign(t.kernel) or not _is_foreign(function)):
        scope = _function_scope(t, function)
        bind(b, scope, args, keywords, functools.partial(t.captures.default, function))
        return _inline(t, scope)
    if not callable(function):
        raise Refusal(f"{name} is {describe(callee)}, which cannot be called")
    if isinstance(getattr(function, "__wrapped__", None), FunctionType):
        hint = "a helper needs no decorator: call the plain Python function"
    elif id(function) in _CURES:
        hint = _CURES[id(function)]
    elif "random" in name.split("."):
        hint = "pass random numbers in an array, or hash the work item's index with a seed"
    else:
        hint = (
            "a kernel calls plain Python functions, and the scalar functions of math and NumPy; "
            "hal.hostcall() runs any other on the host"
        )
    raise Refusal(f"a kernel cannot call {name}()", hint)


def _is_foreign(function: FunctionType) -> bool:
    """Library code that is no kernel code, where a refusal deep inside would only confuse."""
    module = f"{function.__module__}."
    return module.startswith(tuple(f"{name}." for name in _FOREIGN))


def _check_arguments(
    handler: library.Handler, name: str, args: Sequence[object], keywords: dict[str, Value]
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
    t.captures.read(function, "__code__")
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
    if spec.kwarg:
        raise Refusal(f"{scope.name}() takes **{spec.kwarg.arg}, which a kernel cannot")
    positional = [arg.arg for arg in spec.posonlyargs + spec.args]
    by_keyword = [arg.arg for arg in spec.args + spec.kwonlyargs]
    bound = dict(zip(positional, args, strict=False))
    if spec.vararg:
        bound[spec.vararg.arg] = Tuple(tuple(args[len(positional) :]))
    elif len(args) > len(positional):
        raise Refusal(f"{scope.name}() takes {len(positional)} arguments, but got {len(args)}")
    for name, value in keywords.items():
        if name not in by_keyword:
            raise Refusal(f"{scope.name}() got an unexpected keyword argument '{name}'")
        if name in bound:
            raise Refusal(f"{scope.name}() got multiple values for argument '{name}'")
        bound[name] = value
    for name in positional + by_keyword:
        if name not in bound:
            if (found := default(name)) is None:
                raise Refusal(f"{scope.name}() is missing its argument '{name}'")
            bound[name] = found
    scope.variables = {name: b.keep(value, name) for name, value in bound.items()}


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
    scope.finished = len(scope.returns) > 1
    return flow.join_values(b, scope.returns, scope.name)


def _refuse_recursion(scope: Scope, caller: Position | None) -> None:
    depth = 0
    while caller is not None:
        if caller.scope.node is scope.node and caller.scope.function is scope.function:
            raise Refusal(
                f"{scope.name}() calls itself, and a kernel has no call stack",
                "write the recursion as a loop, with a hal.local array as its stack if need be",
            )
        caller, depth = caller.caller, depth + 1
    if depth > MAX_CALL_DEPTH:
        raise Refusal(f"calls are nested more than {MAX_CALL_DEPTH} deep")
