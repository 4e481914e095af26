"""Plans keep to the device's grid, and keep its threads busy."""

import json
import math

import attrs
import numpy as np
import passes_kernels as k
import pytest
from passes_rig import GPU, NATIVE, GridEngine, kernel_of

import halden as hal
from halden.backend import UnsupportedError, codegen


def plan_of(rank, target=GPU, group_size=None):
    a = np.zeros((1,) * rank, "float32")
    return codegen.to_grid(kernel_of(k.copy_any, (a, a), a.shape, group_size), target, NATIVE).plan


@pytest.mark.parametrize(
    "shape",
    [
        (10**6, 1),
        (10**6, 3),
        (1, 10**6),
        (3, 10**6),
        (10**5, 130),
        (1000, 1000, 3),
        (10**6, 3, 3),
        (10**5, 2, 5, 2),
        (257, 257, 257),
    ],
)
def test_skinny_shapes_fill_their_groups(shape):
    plan = plan_of(len(shape))
    groups = sum(math.prod(launch.grid) for launch in plan.launches(shape))
    assert math.prod(shape) / (groups * plan.group_size[0] * plan.items) > 0.7


def test_a_plan_survives_json():
    plan = plan_of(4)
    assert codegen.Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
    assert len(plan.launches((2, 3, 4, 5))[0].words) == plan.extra_words


def test_a_limit_on_threads_along_an_axis_splits_the_launch():
    plan = plan_of(1, attrs.evolve(GPU, max_axis_items=2**32 - 1), group_size=(256,))
    assert plan.launches((2**24,)) == (((2**24 - 1, 1, 1), (0,)), ((1, 1, 1), (2**24 - 1,)))


def test_an_empty_launch_takes_no_grid():
    assert plan_of(2).launches((5, 0)) == ()


@pytest.mark.parametrize("shape", [(2**62,), (2**50, 1)])
def test_a_launch_that_could_never_end_is_refused(shape):
    with pytest.raises(UnsupportedError, match="too large"):
        plan_of(len(shape)).launches(shape)


def test_a_group_that_the_device_cannot_hold_is_refused():
    with pytest.raises(UnsupportedError, match="has 2048 items, and the device takes 1024"):
        plan_of(2, group_size=(64, 32))


@pytest.mark.parametrize("shape", [(2**33 + 5,), (2**32 + 3, 7), (3, 2**32 + 9), (70001, 3, 5, 9)])
def test_the_last_group_of_a_huge_launch_has_the_last_item(shape):
    def furthest(out):
        place = hal.global_id()
        for axis in range(len(shape)):
            out[axis] = max(out[axis], place[axis])

    args = (np.zeros(len(shape), "int64"),)
    engine = GridEngine(kernel_of(furthest, args, shape), attrs.evolve(GPU, max_grid=(65535,) * 3))
    found = engine.last_group(args, shape)
    assert found.arrays[0].tolist() == [extent - 1 for extent in shape]
