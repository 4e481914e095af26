"""What a kernel with subgroup operations asks of the driver, and what it then sees."""

import numpy as np
import pytest

import halden as hal
from halden_vulkan import declarations as vk


@hal.kernel
def look_around(seen):
    me = hal.local_id(0)
    seen[me, 0] = hal.subgroup_size()
    seen[me, 1] = hal.subgroup_lane()
    seen[me, 2] = hal.subgroup_min(me)
    seen[me, 3] = hal.subgroup_add(1)


@pytest.mark.needs(hal.Feature.SUBGROUPS)
@pytest.mark.parametrize("extra", [0, 3], ids=["full", "partial"])
def test_subgroups_are_runs_of_the_declared_width(device, monkeypatch, extra):
    api, requests = device.backend.context.api, []
    create = api.vkCreateComputePipelines

    def noting(handle, cache, count, info, *rest):
        required = vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo
        stage = info.stage
        size = stage.pNext and required.from_address(stage.pNext).requiredSubgroupSize
        requests.append((size, stage.flags))
        return create(handle, cache, count, info, *rest)

    monkeypatch.setattr(api, "vkCreateComputePipelines", noting)
    width = device.limits.subgroup_size
    items = 2 * width + extra
    seen = hal.zeros((items, 4), "int64")
    look_around(seen, groups=1, group_size=items)

    me = np.arange(items)
    first = me - me % width
    expected = [np.full(items, width), me % width, first, np.minimum(items - first, width)]
    np.testing.assert_array_equal(seen.numpy().T, expected)
    if device.backend.adapter.is_lavapipe:
        full = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        assert requests == [(width, 0 if extra else full)]
