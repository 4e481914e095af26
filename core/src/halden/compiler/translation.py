"""What the front end hands to the runtime: IR, and the Python state that it was made from."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

from halden.compiler import ir
from halden.records import DeviceInfo, Feature, Frame, Limits, TileSupport


@attrs.frozen
class Options:
    """How a kernel is to be translated."""

    #: Whether indices are tested.
    checked: bool = True
    fast_math: bool = False
    #: What the device is known to have. They only choose among algorithms with one meaning.
    features: frozenset[Feature] = frozenset()
    #: The width of the subgroups that group operations are to build on, or zero for none.
    subgroup_size: int = 0
    #: The device's limits and what it offers for large values. They are unknown for a bundle.
    limits: Limits | None = None
    tile_support: Callable[[], TileSupport] = attrs.field(default=TileSupport, eq=False)

    def on(
        self, device: DeviceInfo, tile_support: Callable[[], TileSupport] = TileSupport
    ) -> "Options":
        """The same options, for a device."""
        # A CPU imitates subgroups, and sums a group ten times as fast without them.
        native = Feature.SUBGROUPS in device.features and device.kind != "cpu"
        width = device.limits.subgroup_size if native else 0
        return Options(
            self.checked, self.fast_math, device.features, width, device.limits, tile_support
        )


@attrs.frozen(eq=False)
class Assumption:
    """A Python object that was read while translating. The IR is stale once it is replaced.

    "item" is `holder[name] is value`, "attribute" is `getattr(holder, name) is value`, and
    "absent" is `name not in holder`. Every launch checks these, so each must be cheap.
    """

    kind: Literal["item", "attribute", "absent"]
    holder: Any
    name: str
    value: Any = None


@attrs.frozen
class Float64Use:
    """A place where a kernel needs float64 itself, beyond the Python floats of every device."""

    fault: str
    cure: str
    frames: tuple[Frame, ...]


@attrs.frozen(eq=False)
class Translation:
    kernel: ir.Kernel
    assumptions: tuple[Assumption, ...]
    float64_use: Float64Use | None = None
    #: The extents that it is right for: each is a parameter's number, an axis and a length.
    extents: tuple[tuple[int, int, int], ...] = ()
