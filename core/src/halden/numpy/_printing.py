"""Arrays as text, with NumPy's print options. Only the elements that are shown are downloaded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

#: Debuggers and test reports call `repr` unasked, also on work that only their user can release.
_REPR_SECONDS = 2.0


def _shown(x: hal.Array, timeout: float | None) -> tuple[NDArray[Any], dict[str, Any]]:
    """A host array that prints as `x` would, under the options that come with it."""
    options = np.get_printoptions()
    if x.size <= options["threshold"]:
        return x.numpy(timeout=timeout), {}
    edge = max(options["edgeitems"], 1)
    shape, strides, cut = [], [], []
    for axis, (extent, step) in enumerate(zip(x.shape, x.strides, strict=True)):
        long = extent > 2 * edge
        shape += [2, edge] if long else [extent]
        strides += [(extent - edge) * step, step] if long else [step]
        cut += [axis] * long
    values = x.as_strided(shape, strides).numpy(timeout=timeout)
    values = values.reshape([min(extent, 2 * edge) for extent in x.shape])
    for axis in cut:  # One more element makes NumPy put its dots there.
        values = values.take([*range(edge), *range(edge - 1, 2 * edge)], axis)
    return values, {"threshold": 0}


def to_text(x: hal.Array) -> str:
    values, options = _shown(x, None)
    with np.printoptions(**options):
        return str(values)


def represent(x: hal.Array) -> str | None:
    """None if the values are not there in time."""
    try:
        values, options = _shown(x, _REPR_SECONDS)
    except TimeoutError:
        return None
    text = np.array2string(values, separator=", ", prefix="Array(", **options)
    shape = f"shape={x.shape}, " if options or (not x.size and x.ndim > 1) else ""
    return f"Array({text}, {shape}dtype={x.dtype}, device={x.device.uri!r})"
