"""Random arrays."""

import pickle
from statistics import NormalDist

import numpy as np
import pytest
from numpy_cases import assert_same, assert_same_bits

import halden as hal
import halden.numpy as xp


def draws(seed):
    rng = xp.random.default_rng(seed)
    uniform = [rng.random(shape, xp.float32) for shape in (7, (3, 101))]
    return [*uniform, rng.integers(-5, 2**40, 101), rng.standard_normal(101, xp.float32)]


def test_a_seed_gives_the_same_numbers_on_each_device(device, new_mock):
    with hal.use(new_mock()):
        *exact, normal = (each.numpy() for each in draws(3))
    *ours, our_normal = draws(3)
    assert our_normal.device is device
    for actual, expected in zip(ours, exact, strict=True):
        assert_same_bits(actual, expected)
    assert_same(our_normal, normal, atol=1e-5)


def test_a_pickled_generator_goes_on_where_it_was(cpu):
    rng = xp.random.default_rng(0)
    first, copy = rng.random(7, xp.float32).tolist(), pickle.loads(pickle.dumps(rng))
    assert first != rng.random(7, xp.float32).tolist() == copy.random(7, xp.float32).tolist()


def test_no_two_draws_share_numbers(cpu):
    first, second = xp.random.default_rng(0), xp.random.default_rng(1)
    drawn = [rng.integers(2**62, size=n) for n in (1, 1000, 5, 1000) for rng in (first, second)]
    drawn += [xp.random.default_rng().integers(2**62, size=5) for _ in range(2)]
    values = np.concatenate(drawn)
    assert len(set(values)) == len(values)


@pytest.mark.parametrize(
    ("method", "share_below"),
    [("uniform", lambda x: (x + 2) / 5), ("normal", NormalDist(-2, 3).cdf)],
)
def test_floats_have_their_distribution_and_are_independent(cpu, method, share_below):
    values = getattr(xp.random.default_rng(5), method)(-2, 3, 40_000, xp.float32).numpy()
    shares = [share_below(value) for value in sorted(values.tolist())]
    # Kolmogorov's test, which one sample in a thousand fails.
    np.testing.assert_allclose(shares, np.linspace(0, 1, len(shares)), rtol=0, atol=0.01)
    for lag in (1, 10_000, 20_000):
        assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.03


def test_integers_cover_their_range_evenly(cpu):
    rng = xp.random.default_rng(6)
    for endpoint in (False, True):
        drawn = rng.integers(-3, 4, 20_000, endpoint=endpoint).numpy()
        values, counts = np.unique(drawn, return_counts=True)
        assert values.tolist() == list(range(-3, 4 + endpoint))
        np.testing.assert_allclose(counts, counts.mean(), rtol=0.08)
    with pytest.raises(ValueError, match="low >= high"):
        rng.integers(3, 3)


def test_a_permutation_has_each_element_once(cpu):
    order = xp.random.default_rng(7).permutation(500).numpy()
    assert sorted(order) == list(range(500))
    assert abs(np.corrcoef(order, np.arange(500))[0, 1]) < 0.2
