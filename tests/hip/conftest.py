"""The tests in this folder need no ROCm. Those in on_rig/ run only under rig/run.py."""

import os
import random

import pytest

collect_ignore = ["rig"] if "HIP_RIG" in os.environ else ["rig", "on_rig"]

MULTIPLY = """
func.func @mul(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %0 = arith.mulf %a, %b : tensor<?xf32>
  return %0 : tensor<?xf32>
}
"""


@pytest.fixture(scope="session")
def iree_hsaco(tmp_path_factory, require_program, run_command):
    """`iree_hsaco(target)` is IREE's code object for multiplying two arrays of any length."""
    built = {}

    def build(target):
        if target not in built:
            folder = tmp_path_factory.mktemp(target)
            (folder / "mul.mlir").write_text(MULTIPLY)
            run_command(
                require_program("iree-compile"),
                *("mul.mlir", "-o", "mul.vmfb", "--iree-hal-dump-executable-binaries-to=."),
                *("--iree-hal-target-device=hip", f"--iree-rocm-target={target}"),
                cwd=folder,
            )
            (file,) = folder.glob("*.hsaco")
            built[target] = file.read_bytes()
        return built[target]

    return build


@pytest.fixture(scope="session")
def mutants():
    """`mutants(data, count, seed)` yields copies with a few bytes or words changed."""

    def generate(data, count, seed):
        rng = random.Random(seed)
        for _ in range(count):
            copy = bytearray(data)
            for _ in range(rng.choice((1, 1, 2, 4))):
                at = rng.randrange(len(copy) - 8)
                if rng.random() < 0.2:
                    word = rng.choice((0, 1, len(data), 2**31, 2**32 - 1, 2**63, 2**64 - 1))
                    at -= at % 4
                    copy[at : at + 8] = word.to_bytes(8, "little")
                else:
                    flipped = copy[at] ^ 1 << rng.randrange(8)
                    copy[at] = rng.choice((0, 255, rng.randrange(256), flipped))
            yield bytes(copy)

    return generate
