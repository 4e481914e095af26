"""Launches and arrays past the sizes at which drivers and 32-bit integers give out."""

import numpy as np
import pytest

import halden as hal

needs_groups = pytest.mark.needs(hal.Feature.GROUPS)
#: Marks a launch that is too long for a device that interprets its kernels.
long_launch = pytest.mark.large(1 << 27)
PAST_16_BITS = 65_536 + 3
HUGE = 2**31 + 5


@hal.kernel
def visit(counts):
    counts[hal.global_id()] += 1


@long_launch
@pytest.mark.parametrize("axis", range(3))
def test_each_item_runs_once_on_a_long_axis(device, axis):
    shape = tuple(16 * PAST_16_BITS if n == axis else 2 for n in range(3))
    counts = hal.zeros(shape, "uint8")
    visit(counts, over=shape)
    assert (counts.numpy() == 1).all()


@needs_groups
@long_launch
@pytest.mark.parametrize("count", [65_535, 65_536, PAST_16_BITS])
@pytest.mark.parametrize("axis", range(3))
def test_each_group_runs_once_at_and_past_the_usual_grid_limit(device, axis, count):
    groups = tuple(count if n == axis else 2 for n in range(3))
    counts = hal.zeros((groups[0], groups[1], 2 * groups[2]), "uint8")
    visit(counts, groups=groups, group_size=(1, 1, 2))
    assert (counts.numpy() == 1).all()


@needs_groups
def test_the_largest_group_runs_and_a_larger_one_is_refused(device):
    most = min(device.limits.max_group_items, device.limits.max_group_size[0])
    counts = hal.zeros(most, "uint8")
    visit(counts, groups=1, group_size=most)
    assert (counts.numpy() == 1).all()
    with pytest.raises(ValueError, match=f"{device.limits.max_group_items:,}".replace(",", ",?")):
        visit(counts, groups=1, group_size=device.limits.max_group_items + 1)


@needs_groups
@pytest.mark.each_command_buffer
def test_all_of_the_shared_memory_can_be_used(device):
    words = device.limits.shared_memory // 8 * 2 - 4

    @hal.kernel
    def kernel(out):
        flags, space, ends = hal.shared(3, "uint8"), hal.shared(words, "int32"), hal.shared(1, "u8")
        item, group = hal.local_id(0), hal.group_id(0)
        flags[item], ends[0] = item + 1, 7
        for k in range(item, words, 3):
            space[k] = k + group
        hal.barrier()
        right = 0
        for k in range(2 - item, words, 3):
            right += space[k] == k + group
        out[group, item] = right * 100 + int(flags[2 - item]) * 10 + int(ends[0])

    expected = [[len(range(k, words, 3)) * 100 + k * 10 + 17 for k in (2, 1, 0)]] * 2
    direct, recorded = hal.zeros((2, 3), "int64"), hal.zeros((2, 3), "int64")
    kernel(direct, groups=2, group_size=3)
    commands = device.command_buffer()
    commands.launch(kernel, recorded, groups=2, group_size=3)
    commands.finish()
    hal.queue().submit(commands)
    assert direct.numpy().tolist() == recorded.numpy().tolist() == expected


@needs_groups
def test_shared_memory_past_the_limit_is_refused(device):
    size = device.limits.shared_memory + 1

    @hal.kernel
    def kernel(out):
        space = hal.shared(size, "uint8")
        space[0] = 1
        out[0] = space[0]

    with pytest.raises((ValueError, hal.HalError), match=f"shared.*{size - 1}"):
        kernel(hal.zeros(1, "uint8"), groups=1, group_size=1)


@pytest.mark.large(HUGE)
def test_ids_and_offsets_do_not_wrap_at_32_bits(device):
    @hal.kernel
    def label(data):
        i = hal.global_id(0)
        data[i] = np.uint8(i % 251)

    data = hal.empty(HUGE, "uint8")
    label(data, over=HUGE)
    for start in (0, 2**30 - 4, 2**31 - 4, HUGE - 8):
        wanted = [i % 251 for i in range(start, start + 8)]
        assert data[start : start + 8].numpy().tolist() == wanted

    # Strides, and their products with indices, are 64 bits wide too.
    visit(data[:: 2**31], over=2)
    assert data[2**31 :][:1].numpy().tolist() == [2**31 % 251 + 1]


@pytest.mark.large(2**32)
@pytest.mark.parametrize(
    "launch",
    [
        pytest.param({"over": 2**32 + 64}, id="over"),
        pytest.param({"groups": 2**26 + 1, "group_size": 64}, id="groups", marks=needs_groups),
    ],
)
def test_a_launch_may_have_more_items_than_32_bits_count(device, launch):
    @hal.kernel
    def sample(counts):
        i = hal.global_id(0)
        if i % 2**30 == 63:
            hal.atomic_add(counts, i >> 30, 1)

    counts = hal.zeros(5, "int32")
    sample(counts, **launch)
    assert counts.numpy().tolist() == [1] * 5
