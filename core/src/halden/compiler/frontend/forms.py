"""The form of a value: all of it that is fixed at compile time.

Where paths join, a value becomes its form and a flat list of *leaves*, the expressions that may
differ between the paths. A number that has different types on different paths keeps them all,
with a tag, so its meaning stays Python's. There is one exception, which keeps `s = 0.0` from
dragging float64 into a float32 sum: a Python constant or argument adopts a NumPy float type that
it meets.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from halden.compiler import ir
from halden.compiler.frontend import fold, values
from halden.compiler.frontend.values import (
    Array,
    Conflict,
    Either,
    Partial,
    Range,
    Scalar,
    Static,
    Tuple,
    Value,
    tag_of,
)
from halden.compiler.signature import ScalarType, Type


@attrs.frozen
class Number:
    #: Each possible type, in tag order, with what `Scalar.fits` says of it on every path.
    kinds: tuple[tuple[ScalarType, frozenset[Type]], ...]

    def storage(self, kind: ScalarType) -> Type:
        """A Python int shares the leaf of a NumPy integer type that holds it."""
        fits = dict(self.kinds)[kind]
        hosts = (k.type for k, _ in self.kinds if not k.weak and k.type.is_integer)
        return next((host for host in hosts if host in fits), kind.type)

    def leaf_types(self) -> list[Type]:
        return list(dict.fromkeys(self.storage(kind) for kind, _ in self.kinds))

    def adopter(self, fits: frozenset[Type]) -> ScalarType | None:
        """The widest NumPy float here that a Python number may turn into."""
        hosts = [k for k, _ in self.kinds if not k.weak and k.type.is_float and k.type in fits]
        return hosts[-1] if hosts else None


@attrs.frozen
class Items:
    forms: tuple[Form, ...]
    fields: tuple[str, ...]


@attrs.frozen
class View:
    name: str
    memory: ir.Memory
    ndim: int


@attrs.frozen
class Counting:
    """A range."""


@attrs.frozen(eq=False)
class Fixed:  # noqa: PLW1641
    """A value without leaves, which must be the same on every path."""

    value: Value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fixed):
            return False
        first, second = self.value, other.value
        if isinstance(first, Static) and isinstance(second, Static):
            a, b = first.value, second.value
            return a is b or (type(a) is type(b) and type(a) in (str, int) and a == b)
        return first is second or (isinstance(first, Conflict) and isinstance(second, Conflict))


@attrs.frozen
class Maybe:
    """A variable that is unbound on some paths, or on all if `form` is None."""

    form: Form | None


Form: TypeAlias = Number | Items | View | Counting | Fixed | Maybe
#: A leaf is None on a path where it is never read.
Leaves: TypeAlias = list[ir.Expr | None]


def form_of(value: Value | None) -> Form:
    match value:
        case None:
            return Maybe(None)
        case Scalar():
            return Number(((value.kind, value.fits),))
        case Either():
            return Number(tuple((option.kind, option.fits) for option in value.options))
        case Tuple():
            return Items(tuple(map(form_of, value.items)), value.fields)
        case Array():
            return View(value.name, value.memory, len(value.shape))
        case Range():
            return Counting()
        case Partial():
            return Maybe(form_of(value.value))
        case _:
            return Fixed(value)


def common(forms: Sequence[Form]) -> Form:
    """The form that can stand for each of `forms`."""
    return _adopt(functools.reduce(_join, forms))


def _join(first: Form, second: Form) -> Form:
    if first == second:
        return first
    if isinstance(first, Maybe) or isinstance(second, Maybe):
        a, b = (form.form if isinstance(form, Maybe) else form for form in (first, second))
        return Maybe(_join(a, b) if a and b else a or b)
    if isinstance(first, Number) and isinstance(second, Number):
        kinds = dict(first.kinds)
        for kind, fits in second.kinds:
            kinds[kind] = kinds.get(kind, fits) & fits
        return Number(tuple(sorted(kinds.items(), key=lambda item: tag_of(item[0]).value)))
    if (
        isinstance(first, Items)
        and isinstance(second, Items)
        and len(first.forms) == len(second.forms)
    ):
        fields = first.fields if first.fields == second.fields else ()
        return Items(tuple(map(_join, first.forms, second.forms)), fields)
    for form in (first, second):
        if isinstance(form, Fixed) and isinstance(form.value, Conflict):
            return form
    return Fixed(Conflict(_describe(first), _describe(second)))


def _adopt(form: Form) -> Form:
    match form:
        case Number():
            return Number(tuple(item for item in form.kinds if not form.adopter(item[1])))
        case Items():
            return Items(tuple(map(_adopt, form.forms)), form.fields)
        case Maybe(inner) if inner is not None:
            return Maybe(_adopt(inner))
        case _:
            return form


def _describe(form: Form) -> str:
    value = build(form, (fold.const(0, scalar_type) for scalar_type in leaf_types(form)))
    return "unbound" if value is None else values.describe(value)


def leaf_types(form: Form) -> list[Type]:
    match form:
        case Number():
            return [Type.I32] * (len(form.kinds) > 1) + form.leaf_types()
        case Items():
            return [scalar_type for item in form.forms for scalar_type in leaf_types(item)]
        case View():
            return [Type.I64] * (1 + 2 * form.ndim)
        case Counting():
            return [Type.I64] * 3
        case Maybe(inner) if inner is not None:
            return [Type.BOOL, *leaf_types(inner)]
        case _:
            return []


def leaves(form: Form, value: Value | None) -> Leaves:
    """The leaves of `value`, for a `form` that `common` made from its own."""
    match form, value:
        case Maybe(inner), _ if inner is not None:
            if value is None:
                return [fold.FALSE, *[None] * len(leaf_types(inner))]
            if isinstance(value, Partial):
                return [value.bound, *leaves(inner, value.value)]
            return [fold.TRUE, *leaves(inner, value)]
        case Number(), Scalar():
            return _number_leaves(form, tag_of(value.kind), (value,))
        case Number(), Either():
            return _number_leaves(form, value.tag, value.options)
        case Items(), Tuple():
            pairs = zip(form.forms, value.items, strict=True)
            return [leaf for inner, item in pairs for leaf in leaves(inner, item)]
        case View(), Array():
            return [value.offset, *value.shape, *value.strides]
        case Counting(), Range():
            return [value.start, value.step, value.count]
        case _:
            return []


def _number_leaves(form: Number, tag: ir.Expr, options: tuple[Scalar, ...]) -> Leaves:
    kinds = dict(form.kinds)
    stored: dict[Type, ir.Expr] = {}
    new_tag = tag
    for option in options:
        taken = fold.compare("eq", tag, tag_of(option.kind))
        kind = option.kind
        if kind not in kinds:
            adopter = form.adopter(option.fits)
            assert adopter is not None
            kind = adopter
            new_tag = fold.select(taken, tag_of(kind), new_tag)
        scalar_type = form.storage(kind)
        expr = fold.cast(option.expr, scalar_type)
        stored[scalar_type] = fold.select(taken, expr, stored.get(scalar_type, expr))
    result: Leaves = [new_tag] if len(kinds) > 1 else []
    return result + [stored.get(scalar_type) for scalar_type in form.leaf_types()]


def build(form: Form, exprs: Iterator[ir.Expr]) -> Value | None:
    """The value of a form, taking its leaves from `exprs`. None is an unbound variable."""
    if isinstance(form, Maybe):
        if form.form is None:
            return None
        bound = next(exprs)
        return Partial(build_bound(form.form, exprs), bound)
    return build_bound(form, exprs)


def build_bound(form: Form, exprs: Iterator[ir.Expr]) -> Value:
    match form:
        case Number():
            tag = next(exprs) if len(form.kinds) > 1 else None
            stored = {scalar_type: next(exprs) for scalar_type in form.leaf_types()}
            options = tuple(
                Scalar(fold.cast(stored[form.storage(kind)], kind.type), kind.weak, fits)
                for kind, fits in form.kinds
            )
            return options[0] if tag is None else Either(tag, options)
        case Items():
            return Tuple(tuple(build_bound(item, exprs) for item in form.forms), form.fields)
        case View():
            offset, *axes = (next(exprs) for _ in range(1 + 2 * form.ndim))
            shape, strides = tuple(axes[: form.ndim]), tuple(axes[form.ndim :])
            return Array(form.name, form.memory, offset, shape, strides)
        case Counting():
            return Range(next(exprs), next(exprs), next(exprs))
        case _:
            assert isinstance(form, Fixed)
            return form.value
