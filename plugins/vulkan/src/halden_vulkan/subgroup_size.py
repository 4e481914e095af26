"""Holds a kernel's subgroups to the width that its device declares.

Some GPUs, such as Intel's, run each shader at a width of their own choice, while the shader's
`SubgroupSize` goes on giving the widest. The other lanes are then missing from every subgroup.
"""

import attrs

#: A ballot is a uint64.
_MAX_LANES = 64


@attrs.frozen
class SubgroupRequest:
    """What a pipeline asks of the driver."""

    #: The required width, or zero to leave it to the driver.
    size: int = 0
    #: Whether every subgroup must have all its lanes.
    full: bool = False


@attrs.frozen(kw_only=True)
class SubgroupSizes:
    """What a device reports about the width of its subgroups."""

    default: int
    least: int
    #: Whether the driver might choose a width other than `default`.
    varies: bool
    #: The most subgroups in a group whose width is required. Zero if it cannot be required.
    max_required: int
    can_require_full: bool

    @property
    def size(self) -> int:
        """The width that kernels see."""
        if self.max_required and self.least <= _MAX_LANES:
            return min(self.default, _MAX_LANES)
        return self.default

    @property
    def usable(self) -> bool:
        return self.size <= _MAX_LANES and bool(self.max_required or not self.varies)

    def max_items(self, device_limit: int) -> int:
        """The largest group whose subgroups are sure to be runs of `size` items."""
        if not self.varies:
            return device_limit
        # One item is alone in its subgroup at any width.
        return min(self.size * self.max_required or 1, device_limit)

    def request(self, group_items: int) -> SubgroupRequest:
        """Vulkan forbids asking for full subgroups in a group whose last one is partial."""
        return SubgroupRequest(
            size=self.size if group_items <= self.size * self.max_required else 0,
            full=self.can_require_full and group_items % self.size == 0,
        )
