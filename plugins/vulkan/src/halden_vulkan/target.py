"""Target names. A target is a set of optional abilities that generated code may rely on.

What a kernel cannot do without, such as a float64 array, is no part of its target. Its module
declares that as a capability, which is checked when the module is loaded.
"""

import attrs

from halden.backend import UnsupportedError

#: Runs on every device that the plugin accepts.
PORTABLE = "portable"


@attrs.frozen(kw_only=True)
class Target:
    """Named "portable", followed by "+ability" for each field that is set."""

    #: Converts float16 exactly in hardware. Otherwise integer arithmetic does.
    float16: bool = False
    #: Has float64. Otherwise the core carries Python floats in integers.
    float64: bool = False
    #: Loads and stores 8-bit and 16-bit elements. Otherwise they are parts of 32-bit words.
    int8: bool = False
    int16: bool = False
    #: Adds floats atomically. Otherwise a compare-and-swap loop does.
    fadd32: bool = False
    fadd64: bool = False
    #: `Fma` rounds once. Vulkan does not promise that, nor that division and square root are
    #: correctly rounded, so these two are set only for drivers on which they have been tested.
    fma: bool = False
    ieee: bool = False
    #: Fuses a float32 product with a sum when allowed only that, keeps subnormal numbers as it
    #: does, and rounds float32 to nearest without being told. This too is set only where tested.
    contract: bool = False
    #: Beyond Vulkan's least limits: 256 bytes of push constants, 256 items a group, and
    #: 2**31 - 1 groups along x.
    push256: bool = False
    group256: bool = False
    grid31: bool = False
    #: Tuned for a driver that runs on the CPU. Such code is still right everywhere.
    software: bool = False

    @classmethod
    def parse(cls, name: str) -> "Target":
        base, *abilities = name.split("+")
        known = attrs.fields_dict(cls)
        if base != PORTABLE or not known.keys() >= set(abilities):
            raise UnsupportedError(
                f"{name!r} is not a Vulkan target; use {PORTABLE!r}, followed by any of "
                + ", ".join(f"+{ability}" for ability in known)
            )
        return cls(**dict.fromkeys(abilities, True))

    @property
    def abilities(self) -> tuple[str, ...]:
        return tuple(name for name, present in attrs.asdict(self).items() if present)

    @property
    def name(self) -> str:
        return "+".join((PORTABLE, *self.abilities))

    @property
    def push_words(self) -> int:
        return 32 if self.push256 else 16

    def rank(self, name: str) -> int:
        """How well code for the target `name` suits a device of this one. Zero is not at all."""
        try:
            wanted = set(Target.parse(name).abilities)
        except UnsupportedError:
            return 0
        if not wanted <= {*self.abilities, "software"}:
            return 0
        return 1 + len(wanted) if wanted <= set(self.abilities) else 1
