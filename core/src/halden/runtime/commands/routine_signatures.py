"""The operands that each routine of a library takes, and the check of a call against that."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halden.backend.libraries import ROUTINES, Library
from halden.runtime.base.layout import Layout, Shape
from halden.runtime.ordering.storage import OVERWRITE, READ, UPDATE, Mode


class Formal(NamedTuple):
    name: str
    mode: Mode
    #: A letter for each axis. Equal letters have equal lengths. "*" stands for any number of axes.
    axes: str
    #: "same", "real" or "complex" beside the dtype of the operand `a` or `x`, or "int32".
    dtype: str = "same"


_STATUS = Formal("status", OVERWRITE, "b", "int32")
_SQUARE, _ANY = Formal("a", UPDATE, "bnn"), Formal("a", UPDATE, "bmn")
#: The operands of each routine. `Library` says which are optional, and what the options are.
SIGNATURES: dict[str, tuple[Formal, ...]] = {
    "matmul": (Formal("out", OVERWRITE, "*mn"), Formal("a", READ, "*mk"), Formal("b", READ, "*kn")),
    "fft": (Formal("out", OVERWRITE, "*"), Formal("x", READ, "*")),
    "rfft": (Formal("out", OVERWRITE, "", "complex"), Formal("x", READ, "")),
    "irfft": (Formal("out", OVERWRITE, "", "real"), Formal("x", UPDATE, "")),
    "sort": (Formal("out", OVERWRITE, "bn"), Formal("x", READ, "bn")),
    "solve": (_STATUS, _SQUARE, Formal("b", UPDATE, "bnk")),
    "lu": (Formal("pivots", OVERWRITE, "bn", "int32"), _SQUARE),
    "det": (Formal("value", OVERWRITE, "b"), _SQUARE, Formal("log", OVERWRITE, "b", "real")),
    "cholesky": (_STATUS, _SQUARE),
    "qr": (_ANY, Formal("q", UPDATE, "bmk")),
    "eigh": (_STATUS, Formal("w", OVERWRITE, "bn", "real"), _SQUARE),
    "eig": (
        _STATUS,
        Formal("w", OVERWRITE, "bn", "complex"),
        _SQUARE,
        Formal("v", OVERWRITE, "bnn", "complex"),
    ),
    "svd": (
        _STATUS,
        Formal("s", OVERWRITE, "bn", "real"),
        _ANY,
        Formal("u", OVERWRITE, "bmk"),
        Formal("vh", OVERWRITE, "bnn"),
    ),
}
#: NumPy's letters for the dtypes of `a` or `x`, where those are not all four of LAPACK's.
_DTYPES = {"matmul": "?bBhHiIlLqQeEfdFD", "sort": "?bBhHiIlLqQeEfd", "fft": "FD", "rfft": "fd"}
_DTYPES["irfft"] = "FD"
_OPTIONS = {"axes": tuple, "axis": int} | dict.fromkeys(("inverse", "descending", "vectors"), bool)
_PARAMETERS = {name: inspect.signature(getattr(Library, name)) for name in ROUTINES}


def formals_of(routine: str) -> tuple[Formal, ...]:
    if not isinstance(routine, str) or routine not in SIGNATURES:
        raise ValueError(f"there is no routine {routine!r}; there are {', '.join(SIGNATURES)}")
    return SIGNATURES[routine]


def check(routine: str, layouts: Sequence[Layout], options: Mapping[str, Any]) -> None:
    """Raises unless a library can rely on all that `Library` says of a call."""
    formals = formals_of(routine)
    try:
        _PARAMETERS[routine].bind(None, *layouts, **options)
    except TypeError as error:
        raise TypeError(f"{routine}: {error}") from None
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(f"{routine}: pass the array {name} by position")
        if type(value) is not _OPTIONS[name]:
            raise TypeError(f"{routine}: {name} must be of {_OPTIONS[name]}, not {value!r}")
    given = {formal.name: layout for formal, layout in zip(formals, layouts, strict=False)}
    main = given["a" if "a" in given else "x"]
    if main.dtype.char not in _DTYPES.get(routine, "fdFD"):
        raise TypeError(f"{routine} takes no {main.dtype}")
    lengths: dict[str, Any] = {}
    for formal, layout in zip(formals, layouts, strict=False):
        wanted = _dtype(formal.dtype, main.dtype)
        if layout.dtype != wanted:
            raise TypeError(f"{routine}: {formal.name} must be {wanted}, not {layout.dtype}")
        if formal.axes and not _match(formal.axes, layout.shape, lengths):
            raise _misfit(routine, given, options)
        by_columns = len(formal.axes) == 3 and formal.axes[0] == "b"
        if formal.mode and not _is_dense(layout, by_columns):
            order = "with each matrix column by column" if by_columns else "in C order"
            raise ValueError(f"{routine}: {formal.name} must be dense, {order}")
    if not _fits(routine, [layout.shape for layout in layouts], lengths, options):
        raise _misfit(routine, given, options)


def _dtype(rule: str, main: np.dtype[Any]) -> np.dtype[Any]:
    if rule in ("real", "complex"):
        return np.dtype(main.char.lower() if rule == "real" else main.char.upper())
    return main if rule == "same" else np.dtype(rule)


def _match(axes: str, shape: Shape, lengths: dict[str, Any]) -> bool:
    found: tuple[Any, ...] = shape
    spare = len(shape) - len(axes) + 1
    if axes[0] == "*" and spare >= 0:
        found = shape[:spare], *shape[spare:]
    pairs = zip(axes, found, strict=False)
    whole = len(found) == len(axes) and (axes[0] != "*" or spare >= 0)
    return whole and all(lengths.setdefault(letter, n) == n for letter, n in pairs)


def _is_dense(layout: Layout, by_columns: bool) -> bool:
    if not by_columns:
        return layout.contiguous
    order = 0, 2, 1
    shape, strides = ([each[axis] for axis in order] for each in (layout.shape, layout.strides))
    return layout.arranged(tuple(shape), tuple(strides)).contiguous


def _fits(
    routine: str, shapes: list[Shape], lengths: dict[str, Any], options: Mapping[str, Any]
) -> bool:
    """What letters cannot say."""
    if routine == "fft":
        axes = options["axes"]
        chosen = [axis for axis in range(len(shapes[0])) if axis in axes]
        return bool(chosen) and list(map(repr, axes)) == list(map(repr, chosen))
    if routine in ("rfft", "irfft"):
        half, whole = shapes if routine == "rfft" else shapes[::-1]
        axis = options["axis"]
        halved = tuple(n // 2 + 1 if at == axis else n for at, n in enumerate(whole))
        return 0 <= axis < len(whole) and half == halved
    if routine in ("qr", "svd"):
        m, n = lengths["m"], lengths["n"]
        columns = lengths.get("k", m) in (m, min(m, n))
        return columns and (routine == "qr" or (m >= n and len(shapes) != 4))
    return True


def _misfit(routine: str, given: Mapping[str, Layout], options: Mapping[str, Any]) -> ValueError:
    parts = [f"{name} of shape {layout.shape}" for name, layout in given.items()]
    parts += [f"{name}={value!r}" for name, value in options.items()]
    return ValueError(
        f"{routine} does not take {', '.join(parts)}; halden.backend.libraries.Library.{routine} "
        "says what it does"
    )
