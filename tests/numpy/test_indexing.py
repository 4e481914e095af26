"""Indexing with masks and integer arrays, assignment, and rearranging."""

import itertools

import numpy as np
import pytest
from numpy_cases import assert_same, lengths, strided, whole

import halden as hal
import halden.numpy as xp


def uploaded(key):
    return tuple(hal.array(part) if isinstance(part, np.ndarray) else part for part in key)


def test_a_mask_selects(device, rng):
    for length in (7, 63, 1025, 4113, 100_003):
        for share in (0.3, 1):
            a, mask = whole(rng, length), rng.random(length) < share
            mask[-2:] = True
            assert_same(hal.array(a)[hal.array(mask)], a[mask])


def test_a_mask_assigns(cpu, rng):
    for length in lengths(rng):
        a, mask = whole(rng, length), rng.random(length) < rng.choice([0, 0.02, 0.5, 1])
        x, chosen, values = hal.array(a), hal.array(mask), whole(rng, mask.sum())
        assert_same(xp.nonzero(chosen)[0], np.nonzero(mask)[0])
        x[chosen], a[mask] = hal.array(values), values
        assert_same(x, a)
        x[chosen], a[mask] = 0.5, 0.5
        assert_same(x, a)


def test_an_empty_mask_must_fit_along_its_other_axes(cpu):
    shapes = list(itertools.product(range(3), repeat=2))
    for shape, other in itertools.product(shapes, [each for each in shapes if 0 in each]):
        a, mask = np.zeros((*shape, 2), "float32"), np.zeros(other, bool)
        try:
            expected = a[mask]
        except IndexError as error:
            with pytest.raises(IndexError, match=str(error)):
                hal.array(a)[hal.array(mask)]
        else:
            assert_same(hal.array(a)[hal.array(mask)], expected)


def test_integers_select_and_the_last_of_equal_ones_assigns(device, rng):
    for count in lengths(rng):
        length = int(rng.integers(2, 2 * count + 3))
        a, values = whole(rng, length), np.arange(count, dtype="float32")
        index = rng.integers(-length, length, count)
        x = hal.array(a)
        assert_same(x[hal.array(index)], a[index])
        x[hal.array(index)], a[index] = hal.array(values), values
        assert_same(x, a)


def pick(rng, *shape):
    return rng.integers(-4, 4, shape)


KEYS = {
    "adjacent": lambda rng: (slice(None, None, -2), pick(rng, 3, 1), pick(rng, 5)),
    "apart": lambda rng: (pick(rng, 6), slice(1, None), pick(rng, 6)),
    "with an int": lambda rng: (2, ..., None, pick(rng, 6)),
    "mask of two axes": lambda rng: (rng.random((4, 5)) < 0.5,),
}


@pytest.mark.parametrize("name", KEYS)
def test_mixed_indices(cpu, rng, name):
    for place in (uploaded, tuple, uploaded):
        a, key = whole(rng, (4, 5, 6)), KEYS[name](rng)
        x, values = hal.array(a), whole(rng, a[key].shape)
        assert_same(x[place(key)], a[key])
        x[place(key)], a[key] = values, values
        assert_same(x, a)


def test_a_selection_is_a_copy_and_an_element_is_a_view(cpu):
    x = hal.array(np.arange(4, dtype="float32"))
    selection, element = x[[0, 1]], x[0]
    x[0], x[1] = x[1], x[0]
    assert (x.tolist(), selection.tolist(), element.item()) == ([1, 1, 2, 3], [0, 1], 1)


def test_an_array_is_assigned_to_itself_in_another_order(device, rng):
    a, order = whole(rng, 50_000), rng.permutation(50_000)
    x = hal.array(a)
    for each in (a, x):
        each[order] = each
        each[1:] = each[:-1]
        each[::-1] = each
    assert_same(x, a)


def test_an_assignment_broadcasts_and_converts_within_a_kind(cpu, rng):
    a, row = whole(rng, (4, 5)), whole(rng, 5, "int32")
    x = hal.array(a)
    x[1:3], a[1:3] = hal.array(row), row
    x[:, 0], a[:, 0] = x[3, 3], a[3, 3]
    with pytest.raises(ValueError, match="could not broadcast"):
        x[:, 0] = hal.array(row)
    with pytest.raises(TypeError, match="astype"):
        hal.array(row)[:] = x[0]
    with pytest.raises(ValueError, match="read-only"):
        xp.broadcast_to(x[0], (2, 5))[...] = 1
    assert_same(x, a)


def test_a_number_is_assigned_to_a_lower_kind_if_nothing_is_lost(cpu):
    mask, counts = xp.zeros(2, bool), xp.zeros(2, "int32")
    mask[1], counts[0] = 1, 2.0
    for target, number in (mask, 2), (counts, 1.5), (counts, xp.nan):
        with pytest.raises(TypeError, match="astype"):
            target[0] = number
    assert (mask.tolist(), counts.tolist()) == ([False, True], [2, 0])


def test_a_masked_index_inside_a_list_is_refused(cpu):
    with pytest.raises(TypeError, match="mask"):
        xp.ones(2)[[np.ma.array([0, 1], mask=[False, True])]]


def test_every_update_counts_although_indices_repeat(device, rng):
    a, index, values = whole(rng, 50), rng.integers(-50, 50, 20_000), whole(rng, 20_000)
    x = hal.array(a)
    xp.add.at(x, hal.array(index), hal.array(values))
    np.add.at(a, index, values)
    assert_same(x, a)


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_raises_and_writes_nothing_outside(device, bad):
    around = hal.zeros(15, "float32")
    x, index, ones = around[5:10], hal.array([0, bad, 1]), hal.full(3, 1.0, "float32")
    for use in (x.__getitem__, lambda i: x.__setitem__(i, ones), lambda i: xp.add.at(x, i, ones)):
        with pytest.raises(IndexError, match=str(bad)):
            use(index)
            hal.synchronize()
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0"):
            use(index.numpy())
    assert not np.delete(around.numpy(), range(5, 10)).any()


@pytest.mark.parametrize(
    "key", [1.0, [0.5], "name", np.ones(4, bool), ([0], [0], [0]), ([0, 1], [0, 1, 2]), ([0], 3)]
)
def test_a_malformed_index_raises_at_the_call(cpu, key):
    with pytest.raises(IndexError):
        hal.zeros((3, 3))[key]


REARRANGEMENTS = {
    "concat": lambda m, a: m.concat([a, a[:, :2]], axis=1),
    "stack": lambda m, a: m.stack([a, a[::-1]], axis=-1),
    "roll": lambda m, a: m.roll(a, (1, -7), axis=(0, 1)),
    "flip": lambda m, a: m.flip(a, axis=1),
    "tile": lambda m, a: m.tile(a, (2, 1, 3)),
    "repeat": lambda m, a: m.repeat(a, 3, axis=0),
    "reshape": lambda m, a: m.reshape(a, (-1,)),
    "moveaxis": lambda m, a: m.moveaxis(a[None], 0, -1),
    "triu": lambda m, a: m.triu(a, k=1),
}


@pytest.mark.parametrize("rearrange", REARRANGEMENTS.values(), ids=REARRANGEMENTS)
def test_rearranging_a_strided_view(cpu, rng, rearrange):
    for _ in range(3):
        a = whole(rng, rng.integers(3, 20, 2))
        assert_same(rearrange(xp, strided(rng, a)), rearrange(np, a))
