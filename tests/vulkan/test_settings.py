"""HALDEN_VULKAN_TARGET and HALDEN_VULKAN_DUMP, as people type them."""

import pytest

import halden as hal
from halden_vulkan import VulkanDriver

KERNEL = """
    import halden as hal

    @hal.kernel
    def halve(x):
        x[0] = x[0] / 2

    def run(dtype):
        x = hal.full(1, 3, dtype)
        halve(x, over=1)
        return x.numpy()[0]
"""


@pytest.fixture
def describe(lavapipe, monkeypatch):
    """`describe(setting)` gives lavapipe's `DeviceInfo` under that HALDEN_VULKAN_TARGET."""

    def describe(setting):
        monkeypatch.setenv("HALDEN_VULKAN_TARGET", setting)
        return next(info for info in VulkanDriver().devices() if info.kind == "software")

    return describe


def abilities(info):
    return {*info.target.split("+"), *info.features}


@pytest.mark.parametrize("typed", ["portable+int8", " Portable+INT8\n", "portable + int8"])
def test_a_target_changes_the_code_and_hides_nothing(describe, typed):
    own, chosen = describe(" "), describe(typed)
    assert chosen.target == "portable+int8"
    assert (chosen.features, chosen.limits) == (own.features, own.limits)


@pytest.mark.parametrize(
    "name", ["float64", "int8", "int16", "fadd32", "atomics64", "subgroups", "timers"]
)
def test_hiding_one_feature_leaves_the_others(describe, name):
    assert abilities(describe("")) ^ abilities(describe(f" -{name.upper()} ")) == {name}


def test_hiding_everything_leaves_the_least_that_vulkan_allows(describe):
    plain = describe("portable-all")
    assert plain.target == "portable"
    assert plain.features == {"groups", "float16", "executables", "indirect_dispatch"}
    assert (plain.limits.max_group_items, plain.limits.binding_alignment) == (128, 256)
    assert plain.flushes_subnormals == ("float32",)


@pytest.mark.parametrize(
    ("typed", "cure"),
    [
        ("sm_90", "use 'portable'"),
        ("all", "add -all"),
        ("-float46", "-float64"),
        ("portable-", "-float64"),
        ("portable+fma", "keep to the abilities"),
        ("portable+float64-float64", "keep to the abilities"),
    ],
)
def test_a_bad_target_is_named_with_its_cure(describe, typed, cure):
    with pytest.raises(hal.DriverUnavailableError, match=f"^HALDEN_VULKAN_TARGET .*{cure}"):
        describe(typed)


def test_a_hidden_feature_is_refused_and_not_enabled(validated_child):
    """The second half goes behind halden's own checks, and the validation layer stops it."""
    bypass = """
    from halden_vulkan.adapter import Adapter

    query = Adapter._query_features
    Adapter._query_features = lambda self: (query(self), self.features.add("shaderFloat64"))
    run("float64")
    """
    refused = """
    print(run("float32"))
    try:
        run("float64")
    except hal.UnsupportedError as error:
        print(error)
    """
    hide = {"HALDEN_VULKAN_TARGET": "-float64"}
    result, error = validated_child(KERNEL + refused, env=hide).stdout.split("\n", 1)
    assert result == "1.5"
    assert "float64" in error
    with pytest.raises(AssertionError, match=r"Validation Error.*Float64"):
        validated_child(KERNEL + bypass, env=hide)


def test_the_dump_folder_may_have_spaces_and_a_tilde_and_a_bad_one_is_named(
    lavapipe, run_child, tmp_path
):
    source = """
    import os

    run("float32")
    os.environ["HALDEN_VULKAN_DUMP"] = __file__
    try:
        run("float16")
    except hal.HalError as error:
        print(error)
    """
    env = {**lavapipe, "HALDEN_DEVICE": "vulkan", "HOME": tmp_path}
    done = run_child(KERNEL + source, env={**env, "HALDEN_VULKAN_DUMP": " ~/My Modules "})
    assert len(list((tmp_path / "My Modules").glob("*.spv"))) == 1
    assert done.stdout.startswith("HALDEN_VULKAN_DUMP is ")


@pytest.mark.parametrize(("setting", "warns"), [("-float_controls", True), ("-subnormals", False)])
def test_a_device_that_may_lose_nans_says_so(lavapipe, run_child, setting, warns):
    env = {**lavapipe, "HALDEN_VULKAN_TARGET": setting}
    done = run_child("import halden; halden.device('vulkan')", env=env)
    assert ("does not promise to keep nans" in done.stderr) == warns
