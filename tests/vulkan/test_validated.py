"""Everything on lavapipe, under the validation layer and spirv-val.

There are two drivers, Debian's and current Mesa, and two devices, one with all its features and a
plain one. The whole suite on all four would take too long, so each case runs where it tells most.
"""

import re
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
#: Four items a subgroup halve the code that lavapipe compiles.
NARROW = {"LP_NATIVE_VECTOR_WIDTH": 128}
#: Without LLVM's optimiser too. The plugin's own tests and the examples run as users have it.
QUICK = {**NARROW, "GALLIVM_PERF": "nopt"}
#: Between them these hold every test of the suite. They are apart so that workers can share them.
SUITE_PARTS = {
    "kernels": "test_kernel_",
    "math": "test_math.py and not test_kernel_",
    "runtime": "not (test_math.py or test_kernel_)",
}
CHECK = sys.executable, "-m", "halden", "check", "vulkan", "-q", "-k"
ON_DEVICE = "-p", "halden.testing.plugin", "--device=vulkan"
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"

pytestmark = pytest.mark.timeout(900)


def passed(done):
    return int(re.search(r"(\d+) passed", done.stdout)[1])


@pytest.mark.parametrize("part", SUITE_PARTS)
def test_the_conformance_suite_on_a_plain_device(validated, current_lavapipe, part):
    env = {**current_lavapipe, **QUICK, "HALDEN_VULKAN_TARGET": "portable-all"}
    done, modules = validated(*CHECK, SUITE_PARTS[part], env=env, timeout=800)
    assert passed(done) > 5
    assert modules > 3


def test_the_suites_kernels_and_optional_features_on_debians_mesa(validated):
    """The plugin's own tests cover integer operations and the limits on grids there."""
    elsewhere = "test_math.py or test_integer_operations or runs_once"
    cases = f"(test_kernel_ or needs) and not ({elsewhere})"
    done, modules = validated(*CHECK, cases, env=QUICK, timeout=800)
    assert passed(done) > 90
    assert modules > 40


def test_the_suites_float64_math_on_current_mesa(validated, current_lavapipe):
    """With the optimiser, which makes some comparisons see the numbers that arithmetic flushes."""
    env = {**current_lavapipe, **NARROW}
    done, _ = validated(*CHECK, "test_math.py and float64", env=env, timeout=800)
    assert passed(done) >= 5


def test_the_suite_fails_a_device_that_flushes_without_saying_so(
    validated_child, lavapipe, current_lavapipe
):
    if current_lavapipe == lavapipe:
        pytest.skip("only current Mesa flushes subnormal numbers")
    source = """
        from halden.cli import main
        from halden_vulkan.adapter import Adapter

        Adapter._flushed_types = lambda self: ()
        print(main(["check", "vulkan", "-q", "-k", "subnormal and float32"]))
    """
    assert "1 failed" in validated_child(source, env=current_lavapipe).stdout


def test_subgroups_and_untaken_reads_on_current_mesa_as_vulkan_1_2(validated, current_lavapipe):
    files = [HERE / "on_device" / name for name in ("test_subgroups.py", "test_untaken_reads.py")]
    env = {**current_lavapipe, "HALDEN_VULKAN_TARGET": "-vulkan13-matrices"}
    done, _ = validated(*PYTEST, *ON_DEVICE, *files, env=env)
    assert passed(done) >= 7


def test_the_plugins_own_device_tests(validated):
    done, modules = validated(*PYTEST, *ON_DEVICE, HERE / "on_device", timeout=800)
    assert passed(done) > 80
    assert modules > 40


def test_every_example_for_one_device(validated):
    examples = HERE.parent / "test_examples.py"
    done, modules = validated(*PYTEST, examples, "-k", "agrees_with_numpy and vulkan", timeout=400)
    assert modules >= passed(done) >= 7


def test_the_example_for_several_devices(validated):
    done, _ = validated(*PYTEST, HERE.parent / "channels" / "test_heat.py", "-k", "vulkan")
    assert passed(done) > 0


def test_a_missing_barrier_fails_a_validated_run(validated):
    source = """if True:
        import halden as hal
        from halden.backend import Fill
        from halden_vulkan import barriers

        barriers.conflict = lambda *arguments: False
        device = hal.device("vulkan").backend
        stream, block = device.create_stream("normal"), device.allocator.allocate(4, "device")
        for _ in range(2):
            stream.timeline.encoder().encode(Fill(block.address, 4, b"1"))
    """
    with pytest.raises(AssertionError, match="SYNC-HAZARD-WRITE-AFTER-WRITE"):
        validated(sys.executable, "-c", source)
