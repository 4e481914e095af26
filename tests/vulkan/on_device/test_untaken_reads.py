"""A read that no item reaches must not happen. lavapipe 26 would make it, and crash."""

import numpy as np
import pytest

import halden as hal


@hal.kernel
def read_in_a_branch(data, index):
    value = np.int32(1)
    if index < len(data):
        value = data[index]
    data[hal.global_id(0)] = value


@hal.kernel
def read_in_a_loop(data, index):
    data[hal.global_id(0)] = 1
    for each in range(index, len(data)):
        data[hal.global_id(0)] += data[each]


@pytest.mark.parametrize("kernel", [read_in_a_branch, read_in_a_loop], ids=["branch", "loop"])
@pytest.mark.parametrize(
    "launch", [{"over": 4}, {"groups": 4, "group_size": 1}], ids=["over", "groups of one"]
)
def test_an_index_far_outside_the_array_is_harmless_behind_its_guard(device, kernel, launch):
    data = hal.zeros(4, "int32")
    kernel(data, 2**50, **launch)
    assert data.numpy().tolist() == [1] * 4


def test_a_fill_does_not_take_its_pattern_for_an_address(device):
    assert hal.full(3, 2**60 + 1, "int64").numpy().tolist() == [2**60 + 1] * 3
