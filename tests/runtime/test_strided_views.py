"""`as_strided` and `overlaps`."""

import numpy as np
import pytest

import halden as hal

A = np.arange(24, dtype="int32")


@hal.kernel
def clear(x):
    x[hal.global_id(0)] = 0


def test_a_view_has_numpys_elements_or_reaches_outside_and_is_refused(device):
    rng, x, accepted = np.random.default_rng(0), hal.array(A)[20:3:-1], 0
    for _ in range(300):
        shape, steps = rng.integers(1, 5, 2).tolist(), rng.integers(-4, 5, 2)
        offset = int(rng.integers(-18, 3))
        places = 20 + offset + np.tensordot(steps, np.indices(shape), 1)
        if places.min() >= 4 and places.max() <= 20:
            accepted += 1
            assert x.as_strided(shape, 4 * steps, 4 * offset).tolist() == A[places].tolist()
        else:
            with pytest.raises(ValueError, match="reaches outside"):
                x.as_strided(shape, 4 * steps, 4 * offset)
    assert 50 < accepted < 250


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (((2, 2), (4,)), ValueError),
        (((-1,), (4,)), ValueError),
        (((2.0,), (4,)), TypeError),
        (((2,), (4.0,)), TypeError),
        (((2,), (4,), 0.0), TypeError),
        (((5,), (2**62,)), (ValueError, OverflowError)),
        (((2,), (4,), 2**64), (ValueError, OverflowError)),
        (((2**40, 2**40), (0, 0)), (ValueError, OverflowError)),
    ],
)
def test_a_malformed_view_is_refused(mock, arguments, error):
    assert hal.array(A).as_strided((2,), (4,)).shape == (2,)  # Equal arguments that are right.
    with pytest.raises(error):
        hal.array(A).as_strided(*arguments)


def test_an_empty_array_has_only_empty_views(mock):
    x = hal.array(A)[:0]
    assert x.as_strided((0, 3), (400, 400), 400).numpy().shape == (0, 3)
    with pytest.raises(ValueError, match="reaches outside"):
        x.as_strided((1,), (4,))


def test_a_view_writes_through_unless_it_is_broadcast(device):
    x = hal.array(A)
    diagonal, repeated = x.as_strided((4,), (28,)), x.as_strided((4,), (0,), 4)
    assert (diagonal.readonly, repeated.readonly) == (False, True)
    clear(diagonal, over=4)
    for write in (lambda y: clear(y, over=4), lambda y: y.fill(0), lambda y: y.copy_from(A[:4])):
        with pytest.raises(ValueError, match="read-only"):
            write(repeated)
    assert x.tolist() == np.where(A % 7, A, 0).tolist()


def test_a_broadcast_view_is_exported_read_only():
    x = hal.array(A, device="cpu").as_strided((2, 24), (0, 4))
    assert not np.from_dlpack(x).flags.writeable


def test_overlap_is_of_elements_and_not_of_ranges(mock):
    rng, x, answers = np.random.default_rng(1), hal.array(A), set()
    for _ in range(200):
        first, second = (
            slice(*rng.integers(0, 24, 2), rng.choice([-3, -1, 1, 2, 4])) for _ in range(2)
        )
        expected = np.shares_memory(A[first], A[second])
        assert x[first].overlaps(x[second]) == expected
        answers.add(expected)
    assert answers == {False, True}
    assert not x.overlaps(hal.array(A))
    assert (x[1].overlaps(x.buffer[7:8]), x[1].overlaps(x.buffer[8:])) == (True, False)
    with pytest.raises(TypeError):
        x.overlaps(A)
