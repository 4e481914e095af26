"""The form of a value: all of it that is fixed at compile time.

Where paths join, a value becomes its form and a flat list of *leaves*, the expressions that may
differ between the paths. A number that has different types on different paths keeps them all,
with a tag, so its meaning stays Python's. There is one exception, which keeps `s = 0.0` from
dragging float64 into a float32 sum: a Python constant adopts a NumPy float type that it meets, if
that holds it exactly.

An array that the kernel has computed has memory of its own. Where it meets another array, both are
copied to a third, and `tiles.aliases` later makes sure that nobody can tell.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from types import FunctionType
from typing import TypeAlias

import attrs

from halden.compiler import bfloat16, dtypes, fold, ir
from halden.compiler.frontend import extents, iteration, values
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe
from halden.compiler.frontend.values import (
    Array,
    Complex,
    Conflict,
    Either,
    Kind,
    Partial,
    Range,
    Record,
    Scalar,
    SomeTuple,
    Static,
    Tuple,
    Value,
    tag_of,
)
from halden.compiler.signature import Type

#: A leaf of a number: its type, and whether it is for the real part or the imaginary.
_Slot: TypeAlias = tuple[Type, int]


@attrs.frozen
class Number:
    #: Each possible type, in tag order, with what `Scalar.fits` says of it on every path.
    kinds: tuple[tuple[Kind, frozenset[Type]], ...]
    #: Python floats and complex numbers that are one constant wherever they occur, and so need no
    #: leaves. That keeps `best = 1e30` before a float32 loop from bringing float64 into it.
    constants: frozenset[values.Number] = frozenset()

    def constant(self, kind: Kind) -> values.Number | None:
        return next((each for each in self.constants if each.kind == kind), None)

    def slots(self, kind: Kind) -> list[_Slot]:
        """A Python int shares the leaf of a NumPy integer type that holds it."""
        if kind.is_complex:
            return [(kind.type, 0), (kind.type, 1)]
        fits = dict(self.kinds)[kind]
        hosts = (k.type for k, _ in self.kinds if not k.weak and k.type.is_integer)
        return [(next((host for host in hosts if host in fits), kind.type), 0)]

    def all_slots(self) -> list[_Slot]:
        varying = [kind for kind, _ in self.kinds if not self.constant(kind)]
        return list(dict.fromkeys(slot for kind in varying for slot in self.slots(kind)))

    def adopter(self, fits: frozenset[Type]) -> Kind | None:
        """The widest NumPy float here that a Python number may turn into."""
        hosts = [k for k, _ in self.kinds if not k.weak and k.dtype.kind == "f" and k.type in fits]
        return hosts[-1] if hosts else None


@attrs.frozen
class Items:
    """A tuple, or with `names` a record."""

    forms: tuple[Form, ...]
    cls: type
    names: tuple[str, ...] | None = None
    #: For a record that may have other attributes: how to find one on each path.
    finders: tuple[Callable[[str], Value | None], ...] = attrs.field(default=(), eq=False)


@attrs.frozen
class View:
    #: All that is fixed of it. Its offset, shape and strides are zeros.
    array: Array
    #: Those three in turn. None stands for a leaf.
    known: tuple[ir.Expr | None, ...]

    @property
    def shape(self) -> tuple[ir.Expr | None, ...]:
        return self.known[1 : 1 + len(self.array.shape)]


@attrs.frozen
class Copied:
    """An array whose elements each path copies. `with_memory` gives it the place for them."""

    shape: tuple[ir.Expr, ...]
    dtype: dtypes.DType
    place: Array | None = attrs.field(default=None, eq=False)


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
        return first is second or (type(first) is type(second) and type(first) is Conflict)


@attrs.frozen
class Maybe:
    """A variable that is unbound on some paths, or on all if `form` is None."""

    form: Form | None


Form: TypeAlias = Number | Items | View | Copied | Counting | Fixed | Maybe
#: A leaf is None on a path where it is never read.
Leaves: TypeAlias = list[ir.Expr | None]


def form_of(b: Builder, value: Value | None) -> Form:
    match value:
        case None:
            return Maybe(None)
        case Scalar() | Complex() | Either():
            options = values.options_of(value)
            constants = (values.number(x.kind, *x.exprs) for x in options if _is_constant_float(x))
            return Number(tuple((each.kind, _fits(each)) for each in options), frozenset(constants))
        case Tuple():
            return Items(tuple(form_of(b, item) for item in value.items), value.cls)
        case Record():
            finders = (value.get,) if value.discover else ()
            inner = tuple(form_of(b, item) for item in value.items)
            return Items(inner, value.cls, value.names, finders)
        case Array():
            axes = (fold.index(0),) * len(value.shape)
            exprs = value.offset, *value.shape, *value.strides
            known = (x if isinstance(x, ir.Const) or x in b.extent_words else None for x in exprs)
            plain = attrs.evolve(value, offset=fold.index(0), shape=axes, strides=axes)
            return View(plain, tuple(known))
        case Range():
            return Counting()
        case Partial():
            return Maybe(form_of(b, value.value))
        case _:
            return Fixed(value)


def _fits(number: values.Number) -> frozenset[Type]:
    return number.fits if isinstance(number, Scalar) else frozenset()


def _is_constant_float(number: values.Number) -> bool:
    is_float = number.weak and number.kind.type is Type.F64
    return is_float and all(isinstance(expr, ir.Const) for expr in number.exprs)


def common(b: Builder, forms: Sequence[Form]) -> Form:
    """The form that can stand for each of `forms`."""
    return _transform(functools.reduce(functools.partial(_join, b), forms), _adopt)


def _join(b: Builder, first: Form, second: Form) -> Form:
    if isinstance(first, Items) and isinstance(second, Items):
        if joined := _join_items(b, first, second):
            return joined
    elif first == second:
        return first
    if isinstance(first, Maybe) or isinstance(second, Maybe):
        x, y = (form.form if isinstance(form, Maybe) else form for form in (first, second))
        return Maybe(_join(b, x, y) if x and y else x or y)
    if array := _join_arrays(b, first, second):
        return array
    if isinstance(first, Number) or isinstance(second, Number):
        first, second = _as_number(first), _as_number(second)
    if isinstance(first, Number) and isinstance(second, Number):
        kinds = dict(first.kinds)
        for kind, fits in second.kinds:
            kinds[kind] = kinds.get(kind, fits) & fits
        both = dict(first.kinds).keys() & dict(second.kinds).keys()
        unopposed = {each for each in first.constants | second.constants if each.kind not in both}
        ordered = tuple(sorted(kinds.items(), key=lambda item: tag_of(item[0]).value))
        return Number(ordered, first.constants & second.constants | unopposed)
    for form in (first, second):
        if isinstance(form, Fixed) and isinstance(form.value, Conflict):
            return form
    return Fixed(Conflict(_describe(first), _describe(second)))


def _join_arrays(b: Builder, first: Form, second: Form) -> Form | None:
    if not isinstance(first, View | Copied) or not isinstance(second, View | Copied):
        return None
    if isinstance(first, View) and isinstance(second, View) and first.array == second.array:
        pairs = zip(first.known, second.known, strict=True)
        return View(first.array, tuple(x if x == y else None for x, y in pairs))
    if not any(isinstance(x, Copied) or x.array.memory in b.notes.values for x in (first, second)):
        return None
    copied = _as_copied(b, first)
    return copied if copied == _as_copied(b, second) else None


def _as_copied(b: Builder, form: View | Copied) -> Copied | None:
    if isinstance(form, Copied):
        return form
    shape = tuple(filter(None, form.shape))
    extents.specialise(b, *shape)
    is_fixed = len(shape) == len(form.shape) and extents.numbers(shape) is not None
    return Copied(shape, form.array.dtype) if is_fixed and not form.array.is_void else None


def _transform(form: Form, change: Callable[[Form], Form]) -> Form:
    """Applies `change` to each form that has none inside it."""
    match form:
        case Items():
            return attrs.evolve(form, forms=tuple(_transform(x, change) for x in form.forms))
        case Maybe(inner):
            return Maybe(inner and _transform(inner, change))
        case _:
            return change(form)


def outliving(b: Builder, form: Form, older: Container[ir.Memory]) -> Form:
    """For the next round of a loop, which overwrites all values but the `older` ones."""

    def change(each: Form) -> Form:
        if not isinstance(each, View) or each.array.memory not in b.notes.values:
            return each
        if each.array.memory in older:
            return each
        varying = Fixed(Conflict(describe(each.array), "a part of another round's"))
        return _as_copied(b, each) or varying

    return _transform(form, change)


def with_memory(b: Builder, form: Form) -> Form:
    def change(each: Form) -> Form:
        if not isinstance(each, Copied):
            return each
        place = iteration.new_array(b, extents.numbers(each.shape) or (), each.dtype)
        b.unordered.add(place.memory)
        return attrs.evolve(each, place=place)

    return _transform(form, change)


def copies(form: Form, value: Value | None) -> Iterator[tuple[Array, Array | None]]:
    """Each place that `with_memory` gave, and what `value` has for it if that is bound."""
    if isinstance(value, Partial):
        value = value.value
    match form:
        case Maybe(inner) if inner is not None:
            yield from copies(inner, value)
        case Items():
            items: Sequence[Value | None] = [None] * len(form.forms)
            if isinstance(value, Record | Tuple):
                names = form.names or ()
                items = list(map(value.get, names)) if isinstance(value, Record) else value.items
            for each, item in zip(form.forms, items, strict=True):
                yield from copies(each, item)
        case Copied(place=Array() as place):
            yield place, value if isinstance(value, Array) else None


def _as_number(form: Form) -> Form:
    """A view without axes that meets a number becomes its element."""
    if isinstance(form, View) and not form.array.shape and dtypes.is_number(form.array.dtype):
        return Number(((values.kind_of(form.array.dtype, False), frozenset()),))
    return form


def _join_items(b: Builder, first: Items, second: Items) -> Items | None:
    if first.names is None or second.names is None:
        alike = first.cls is second.cls
        if first.names != second.names or len(first.forms) != len(second.forms):
            return None
        if not alike and (_changes_tuple(first.cls) or _changes_tuple(second.cls)):
            return None
        forms = tuple(map(functools.partial(_join, b), first.forms, second.forms))
        return Items(forms, first.cls if alike else SomeTuple)
    finders = first.finders + second.finders
    if first.cls is not second.cls or (not finders and not _same_names(first, second)):
        return None
    if finders and not (first.finders and second.finders):
        # One is an argument, and the other has just its fields.
        fields = second.names if first.finders else first.names
        finders += (lambda name: _lacking(first.cls, name) if name in fields else None,)
    others = dict(zip(second.names, second.forms, strict=True))
    pairs = zip(first.names, first.forms, strict=True)
    shared = {name: _join(b, form, others[name]) for name, form in pairs if name in others}
    return Items(tuple(shared.values()), first.cls, tuple(shared), finders)


def _same_names(first: Items, second: Items) -> bool:
    """Their order shows only in `**keywords`."""
    is_ordered = first.cls is dict
    return first.names == second.names or (
        not is_ordered and set(first.names or ()) == set(second.names or ())
    )


def _changes_tuple(cls: type) -> bool:
    """Whether it has special methods beyond those of any named tuple."""
    harmless = ("__new__", "__repr__", "__getnewargs__", "__replace__", "__annotate_func__")
    return any(
        name.startswith("__") and name not in harmless and isinstance(method, FunctionType)
        for base in cls.__mro__
        for name, method in vars(base).items()
    )


def _discover(form: Items, name: str) -> Value | None:
    """If every path has the attribute, it was only just found, and translation will start again."""
    found = [find(name) for find in form.finders]
    if None in found and any(found):
        return _lacking(form.cls, name)
    return next((each for each in found if isinstance(each, Conflict)), found[0])


def _lacking(cls: type, name: str) -> Conflict:
    return Conflict(f"a {cls.__name__} with '{name}'", "one without")


def _adopt(form: Form) -> Form:
    if not isinstance(form, Number):
        return form
    kinds = {kind: fits for kind, fits in form.kinds if not form.adopter(fits)}
    constants = frozenset(each for each in form.constants if each.kind in kinds)
    return Number(tuple(kinds.items()), constants)


def _describe(form: Form) -> str:
    if isinstance(form, Copied):
        shape = extents.shown(extents.numbers(form.shape) or ())
        return f"a {len(form.shape)}-d array of {form.dtype} with the shape {shape}"
    form = _transform(form, lambda each: Counting() if isinstance(each, Copied) else each)
    value = build(form, (fold.const(0, scalar_type) for scalar_type in leaf_types(form)))
    is_fixed = isinstance(form, View) and None not in form.shape
    if is_fixed and isinstance(value, Array) and (known := extents.numbers(value.shape)):
        return f"{describe(value)} of {value.dtype} with the shape {extents.shown(known)}"
    return "unbound" if value is None else describe(value)


def leaf_types(form: Form) -> list[Type]:
    match form:
        case Number():
            return [Type.I32] * (len(form.kinds) > 1) + [slot[0] for slot in form.all_slots()]
        case Items():
            return [scalar_type for item in form.forms for scalar_type in leaf_types(item)]
        case View():
            return [Type.I64] * form.known.count(None)
        case Counting():
            return [Type.I64] * 4
        case Maybe(inner) if inner is not None:
            return [Type.BOOL, *leaf_types(inner)]
        case _:
            return []


def leaves(form: Form, value: Value | None, load: Callable[[Array], values.Number]) -> Leaves:
    """The leaves of `value`, for a `form` that `common` made from its own."""
    match form, value:
        case Maybe(inner), _ if inner is not None:
            if value is None:
                return [fold.FALSE, *[None] * len(leaf_types(inner))]
            if isinstance(value, Partial):
                return [value.bound, *leaves(inner, value.value, load)]
            return [fold.TRUE, *leaves(inner, value, load)]
        case Number(), Scalar() | Complex() | Either():
            return _number_leaves(form, value)
        case Number(), Array():
            return _number_leaves(form, load(value))
        case Items(), Record():
            pairs = zip(form.forms, map(value.get, form.names or ()), strict=True)
            return [leaf for inner, item in pairs for leaf in leaves(inner, item, load)]
        case Items(), Tuple():
            pairs = zip(form.forms, value.items, strict=True)
            return [leaf for inner, item in pairs for leaf in leaves(inner, item, load)]
        case View(), Array():
            exprs = value.offset, *value.shape, *value.strides
            return [x for x, known in zip(exprs, form.known, strict=True) if known is None]
        case Counting(), Range():
            return [value.start, value.step, value.count, value.length]
        case _:
            return []


def _number_leaves(form: Number, value: values.Number | Either) -> Leaves:
    kinds = dict(form.kinds)
    host = values.host_of(list(kinds)) if len(kinds) > 1 else None
    stored: dict[_Slot, ir.Expr] = {}
    tag = new_tag = value.tag if isinstance(value, Either) else tag_of(value.kind)
    for option in values.options_of(value):
        taken = fold.compare("eq", tag, tag_of(option.kind))
        kind = option.kind
        if kind not in kinds:
            adopter = form.adopter(_fits(option))
            assert adopter is not None
            kind = adopter
            new_tag = fold.select(taken, tag_of(kind), new_tag)
        pairs = zip(form.slots(kind), option.exprs, strict=True)
        exprs = {slot: fold.cast(expr, slot[0]) for slot, expr in pairs if not form.constant(kind)}
        if host and host != kind:
            exprs |= zip(form.slots(host), _converted(option, host), strict=True)
        for slot, expr in exprs.items():
            stored[slot] = fold.select(taken, expr, stored.get(slot, expr))
    if isinstance(value, Either) and (rounded := value.rounded) and rounded.kind == host:
        stored |= zip(form.slots(rounded.kind), rounded.exprs, strict=True)
    result: Leaves = [new_tag] if len(kinds) > 1 else []
    return result + [stored.get(slot) for slot in form.all_slots()]


def _converted(number: values.Number, host: Kind) -> list[ir.Expr]:
    """A Python number in the leaves of a NumPy type, which is what `Either.rounded` relies on."""
    if host.is_bfloat16:
        return [bfloat16.nearest(number.exprs[0])]
    exprs = [fold.cast(expr, host.type) for expr in number.exprs]
    return exprs + [fold.const(0, host.type)] * (1 + host.is_complex - len(exprs))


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
            stored = {slot: next(exprs) for slot in form.all_slots()}
            options = []
            for kind, fits in form.kinds:
                if known := form.constant(kind):
                    options.append(
                        attrs.evolve(known, fits=fits) if isinstance(known, Scalar) else known
                    )
                    continue
                parts = [fold.cast(stored[slot], kind.type) for slot in form.slots(kind)]
                is_real = kind.weak and not kind.is_complex
                options.append(
                    Scalar(parts[0], True, fits) if is_real else values.number(kind, *parts)
                )
            return options[0] if tag is None else Either(tag, tuple(options))
        case Items():
            items = tuple(build_bound(item, exprs) for item in form.forms)
            if form.names is None:
                return Tuple(items, form.cls)
            discover = functools.partial(_discover, form) if form.finders else None
            return Record(form.cls, form.names, items, discover)
        case View(array, known):
            offset, *rest = (each or next(exprs) for each in known)
            shape, strides = tuple(rest[: len(array.shape)]), tuple(rest[len(array.shape) :])
            return attrs.evolve(array, offset=offset, shape=shape, strides=strides)
        case Copied(place=Array() as place):
            return place
        case Counting():
            return Range(next(exprs), next(exprs), next(exprs), next(exprs))
        case _:
            assert isinstance(form, Fixed)
            return form.value
