"""What the plugin makes of GPUs that are not here. lavapipe poses as each, by what it reports.

The values are those of the GPUs' public reports. No kernel runs.
"""

import ctypes

import pytest

import halden as hal
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import VULKAN_1_3, Adapter
from halden_vulkan.device import VulkanDevice
from halden_vulkan.instance import Instance
from halden_vulkan.settings import TargetSetting
from halden_vulkan.subgroup_size import SubgroupRequest

STRUCTURES = {kind.tag: kind for kind in vk.Tagged.__subclasses__()}
#: VkShaderFloatControlsIndependence.
NOT_INDEPENDENT = 2
MOLTENVK = {
    "shaderFloat64": 0, "subgroupSize": 32, "maxSubgroupSize": 32, "requiredSubgroupSizeStages": 0,
    "denormBehaviorIndependence": NOT_INDEPENDENT, "roundingModeIndependence": NOT_INDEPENDENT,
    "shaderRoundingModeRTEFloat64": 0, "shaderSignedZeroInfNanPreserveFloat64": 0,
}  # fmt: skip
APPLE = {**MOLTENVK, "vendorID": 0x106B, "minSubgroupSize": 4}
INTEL_MAC = {**MOLTENVK, "vendorID": 0x8086, "minSubgroupSize": 8}
IRIS_XE = {
    "shaderFloat64": 0, "subgroupSize": 32, "minSubgroupSize": 8, "maxSubgroupSize": 32,
    "maxComputeWorkgroupSubgroups": 64, "shaderDenormPreserveFloat32": 1,
}  # fmt: skip
NVIDIA = {"driverID": vk.DRIVER_ID_NVIDIA_PROPRIETARY, "shaderDenormPreserveFloat16": 1}


class Posing:
    """An instance's commands, with some reported values replaced and some extensions added."""

    def __init__(self, api, values, extensions):
        self.api, self.values, self.extensions = api, values, extensions

    def __getattr__(self, name):
        command = getattr(self.api, name)
        if not name.endswith(("DeviceProperties", "DeviceProperties2", "Features2")):
            return command

        def query(handle, report):
            command(handle, report)
            self.replace(report)

        return query

    def replace(self, report):
        for name, *_ in report._fields_:
            value = getattr(report, name)
            if name in self.values:
                setattr(report, name, self.values[name])
            elif name == "features":
                self.replace(value)
            elif name == "pNext" and value:
                tag = ctypes.c_int32.from_address(value).value
                self.replace(STRUCTURES[tag].from_address(value))

    def vkEnumerateDeviceExtensionProperties(self, handle, layer, count, found):  # noqa: N802
        count.value = len(self.extensions)
        for each, name in zip(found or (), self.extensions, strict=False):
            each.extensionName = name


@pytest.fixture
def pose(lavapipe, monkeypatch):
    monkeypatch.delenv("HALDEN_VULKAN_TARGET", raising=False)
    real = next(adapter for adapter in Instance().adapters if adapter.is_lavapipe)

    def pose(values, extensions=()):
        api = Posing(real.api, values, extensions)
        return Adapter(api, real.handle, VULKAN_1_3, TargetSetting.read())

    return pose


@pytest.mark.parametrize(
    ("values", "has_subgroups"), [(APPLE, True), (IRIS_XE, True), (INTEL_MAC, False)]
)
def test_subgroups_are_declared_only_where_their_width_is_sure(pose, values, has_subgroups):
    assert (hal.Feature.SUBGROUPS in pose(values).describe(0).features) == has_subgroups


def test_a_width_is_required_only_of_a_driver_that_allows_it(pose):
    assert pose(IRIS_XE).subgroups.request(70) == SubgroupRequest(size=32, full=False)
    assert pose(APPLE).subgroups.request(64) == SubgroupRequest(size=0, full=True)


def test_subgroups_too_wide_for_a_ballot_are_narrowed_where_that_is_possible(pose):
    wide = {"subgroupSize": 128, "maxSubgroupSize": 128}
    narrowed = pose({**wide, "minSubgroupSize": 64}).describe(0)
    assert (hal.Feature.SUBGROUPS in narrowed.features, narrowed.limits.subgroup_size) == (True, 64)
    assert hal.Feature.SUBGROUPS not in pose({**wide, "minSubgroupSize": 128}).describe(0).features


def test_a_group_too_large_for_a_required_width_is_allowed_only_if_the_width_is_fixed(pose):
    few = {"maxComputeWorkgroupSubgroups": 16}
    assert pose({**IRIS_XE, **few}).subgroups.max_items(1024) == 512
    assert pose(few).subgroups.max_items(1024) == 1024


@pytest.mark.parametrize(
    ("values", "flushed"),
    [({}, ("float32", "float64")), (APPLE, ("float32",)), (IRIS_XE, ()), (NVIDIA, ())],
)
def test_a_device_says_which_subnormal_numbers_it_may_flush(pose, values, flushed):
    assert pose(values).describe(0).flushes_subnormals == flushed


def test_nvidia_is_asked_to_keep_subnormal_numbers_unless_they_are_hidden(pose, monkeypatch):
    assert {("DenormPreserve", width) for width in (16, 32, 64)} <= {*pose(NVIDIA).float_controls()}
    monkeypatch.setenv("HALDEN_VULKAN_TARGET", "-subnormals")
    assert "DenormPreserve" not in dict(pose(NVIDIA).float_controls())
    assert pose(NVIDIA).describe(0).flushes_subnormals == ("float32", "float64")


def test_a_float_type_that_is_missing_does_not_cost_the_others_their_rounding_mode(pose):
    assert ("RoundingModeRTE", 32) in pose(APPLE).float_controls()
    assert "RoundingModeRTE" not in dict(pose({**APPLE, "shaderFloat64": 1}).float_controls())


def test_the_portability_subset_is_enabled_where_it_is_offered(pose):
    """lavapipe does not really have it, so the attempt shows as a refusal."""
    adapter = pose({}, [b"VK_KHR_portability_subset"])
    with pytest.raises(hal.DriverUnavailableError, match="EXTENSION_NOT_PRESENT"):
        VulkanDevice(adapter, adapter.describe(0))
