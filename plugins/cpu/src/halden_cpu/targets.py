"""The instruction sets that kernels are compiled for.

They are portable levels, not processor models: the backend chooses its own vector code, so a model
would add little, and a level can be told without loading LLVM.
"""

import attrs

from halden.backend import UnsupportedError

#: The same on every target, so that a kernel gives the same results on each.
SUBGROUP_SIZE = 16


@attrs.frozen(kw_only=True)
class Target:
    name: str
    #: As ELF and LLVM's triples know it.
    architecture: str
    cpu: str
    features: str = ""
    #: The flags of /proc/cpuinfo that it needs, beyond those of the targets before it.
    flags: frozenset[str] = frozenset()
    #: Work items in a vector. Where that is two registers of float32, their latencies overlap.
    lanes: int
    #: The smallest element, in bytes, that it can load and store under a mask.
    masked_bytes: int | None = None
    #: Whether a mask costs nothing, and gathers and scatters take one.
    mask_registers: bool = False
    converts_float16: bool = True


#: Within an architecture, each needs more of the processor than the one before.
TARGETS = (
    Target(name="x86-64", architecture="x86_64", cpu="x86-64", lanes=8, converts_float16=False),
    Target(
        name="x86-64-v2",
        architecture="x86_64",
        cpu="x86-64-v2",
        flags=frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"}),
        lanes=8,
        converts_float16=False,
    ),
    Target(
        name="x86-64-v3",
        architecture="x86_64",
        cpu="x86-64-v3",
        flags=frozenset({"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}),
        lanes=8,
        masked_bytes=4,
    ),
    Target(
        name="x86-64-v4",
        architecture="x86_64",
        cpu="x86-64-v4",
        flags=frozenset({"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}),
        lanes=16,
        masked_bytes=1,
        mask_registers=True,
    ),
    # Some systems keep x18 for themselves.
    Target(
        name="aarch64",
        architecture="aarch64",
        cpu="generic",
        features="+neon,+reserve-x18,-outline-atomics",
        lanes=8,
    ),
)


def find_target(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    known = ", ".join(target.name for target in TARGETS)
    raise UnsupportedError(f"the cpu driver has no target {name!r}; use one of {known}")
