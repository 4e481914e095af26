"""Factorisations and what is made of them. The conformance suite has each library's routines."""

import pickle

import numpy as np
import pytest
from numpy_cases import PATIENCE, assert_same, normal, strided

import halden as hal
import halden.numpy as xp
from halden.numpy import linalg

each_dtype = pytest.mark.parametrize("dtype", ["float64", "complex64"])


def definite(rng, shape, dtype="float64"):
    a = normal(rng, shape, dtype)
    return a @ a.mT.conj() + np.eye(shape[-1], dtype=dtype) * shape[-1]


def assert_near(actual, expected):
    """It is also in C order."""
    tolerance = 2000 * np.finfo(np.asarray(expected).dtype).eps
    assert_same(actual, expected, tolerance, tolerance)
    assert actual.reshape(-1).size == np.size(expected)


@pytest.fixture
def real_device(device):
    """Lavapipe would only repeat the CPU's run, with the same LAPACK and slower compiles."""
    if device.info.kind == "software":
        pytest.skip("it has no solver of its own")


@each_dtype
def test_solve_and_inv(real_device, rng, dtype):
    a = definite(rng, (2, 3, 5, 5), dtype) + normal(rng, (5, 5), dtype)
    x = hal.array(a)
    for shape in (5,), (5, 2), (3, 5, 1), (2, 1, 5, 4):
        b = normal(rng, shape, dtype)
        assert_near(linalg.solve(x, hal.array(b)), np.linalg.solve(a, b))
        assert_near(linalg.solve(x[0, 0], hal.array(b)), np.linalg.solve(a[0, 0], b))
    assert_near(linalg.inv(x), np.linalg.inv(a))
    assert_near(linalg.inv(x[1, 2].T), np.linalg.inv(a[1, 2].T))
    assert_same(x, a)


@each_dtype
def test_determinants(real_device, rng, dtype):
    stack = normal(rng, (7, 4, 4), dtype)
    stack[2, :, 1] = 0
    for a in stack, stack[0], stack[2]:
        assert_near(linalg.det(hal.array(a)), np.linalg.det(a))
        for actual, expected in zip(
            linalg.slogdet(hal.array(a)), np.linalg.slogdet(a), strict=True
        ):
            assert_near(actual, expected)
    huge = np.diag(np.array([1e30, 1e30, 1e-30, 1e-30], dtype))
    assert abs(complex(linalg.det(hal.array(huge))) - 1) < 1e-3


@pytest.mark.parametrize("n", [5, 200])
def test_a_nan_spoils_the_results_of_its_own_matrix(real_device, rng, n):
    a = np.eye(n) + normal(rng, (2, n, n)) / n
    a[1, 1, 1] = np.nan
    x = hal.array(a)
    for function in linalg.inv, linalg.det, lambda x: linalg.slogdet(x)[1]:
        assert np.isfinite(function(x).numpy()[0]).all()
        assert np.isnan(function(x).numpy()[1]).any()
        assert np.isnan(function(x[1]).numpy()).any()


@each_dtype
@pytest.mark.parametrize("upper", [False, True])
def test_only_one_triangle_is_read(real_device, rng, dtype, upper):
    a = definite(rng, (3, 4, 4), dtype)
    spoilt = np.where(np.tri(4, k=-1, dtype=bool) if upper else ~np.tri(4, dtype=bool), np.nan, a)
    x, triangle = hal.array(spoilt), "U" if upper else "L"
    assert_near(linalg.cholesky(x, upper=upper), np.linalg.cholesky(a, upper=upper))
    assert_near(linalg.eigvalsh(x, triangle), np.linalg.eigvalsh(a))
    w, v = (each.numpy(timeout=PATIENCE) for each in linalg.eigh(x, triangle))
    np.testing.assert_allclose((v * w[:, None]) @ v.mT.conj(), a, atol=1e-4)


@each_dtype
def test_qr_and_svd_of_tall_and_wide_matrices(real_device, rng, dtype):
    for shape in (2, 5, 3), (2, 3, 5):
        a = normal(rng, shape, dtype)
        x = hal.array(a)
        for mode in "reduced", "complete":
            for actual, expected in zip(
                linalg.qr(x, mode=mode), np.linalg.qr(a, mode), strict=True
            ):
                assert_near(actual, expected)
        assert_near(linalg.qr(x, "r"), np.linalg.qr(a, "r"))
        assert_near(linalg.svdvals(x), np.linalg.svdvals(a))
        for full in False, True:
            u, s, vh = (each.numpy() for each in linalg.svd(x, full_matrices=full))
            assert [y.shape for y in (u, s, vh)] == [y.shape for y in np.linalg.svd(a, full)]
            np.testing.assert_allclose((u[..., :3] * s[:, None]) @ vh[:, :3], a, atol=1e-5)
        assert_near(linalg.pinv(x), np.linalg.pinv(a))


def test_eigenvalues_are_always_complex(cpu, rng):
    for a in normal(rng, (3, 4, 4)), definite(rng, (3, 4, 4)):
        w, v = linalg.eig(strided(rng, a))
        assert_near(linalg.eigvals(hal.array(a)), np.linalg.eigvals(a).astype(complex))
        np.testing.assert_allclose(a @ v.numpy(), v.numpy() * w.numpy()[:, None], atol=1e-12)


def test_what_is_made_of_them(cpu, rng):
    a = normal(rng, (3, 4, 4))
    a[1, 3] = a[1, 0] + a[1, 1]
    x = hal.array(a)
    assert_same(linalg.matrix_rank(x), [4, 3, 4])
    assert_same(linalg.matrix_rank(x, rtol=hal.array([0.0, 2, 0])), [4, 0, 4])
    assert_same(linalg.matrix_rank(x, 1.0), np.linalg.matrix_rank(a, 1.0))
    assert_near(linalg.pinv(x), np.linalg.pinv(a, rtol=None))
    assert_near(linalg.trace(x, offset=1), np.linalg.trace(a, offset=1))
    for n in 0, 1, 2, 11, -3:
        assert_near(linalg.matrix_power(x[0], n), np.linalg.matrix_power(a[0], n))
    assert not linalg.matrix_power(x, 1).overlaps(x)
    for order in "fro", "nuc", 2, -2, 1:
        assert_near(linalg.matrix_norm(x, ord=order), np.linalg.matrix_norm(a, ord=order))
    assert_near(linalg.norm(x, 2, (2, 0), True), np.linalg.norm(a, 2, (2, 0), True))
    for shape, b in ((9, 4), normal(rng, 9)), ((3, 4), normal(rng, (3, 2))):
        m = normal(rng, shape)
        ours, theirs = linalg.lstsq(hal.array(m), hal.array(b)), np.linalg.lstsq(m, b)
        assert_same(ours[2], theirs[2])
        for number in 0, 1, 3:
            assert_near(ours[number], theirs[number])
    assert_same(linalg.matrix_rank(hal.array([np.nan, 1.0])), 1)


@pytest.mark.parametrize("rcond", [None, 0, -1, 2, 0.1])
def test_least_squares_cuts_the_rank_where_numpy_does(cpu, rcond):
    t = np.linspace(0, 1, 100_000, dtype="float32")
    line, tiny = np.stack([t * 0 + 1, t + 10], 1), np.diag(np.float32([1, 1e-20]))
    for a, b in (line, 2 * t + 1), (tiny, np.ones(2, "float32")):
        ours, theirs = linalg.lstsq(hal.array(a), hal.array(b), rcond), np.linalg.lstsq(a, b, rcond)
        assert_near(ours[0], theirs[0])
        assert_same(ours[2], theirs[2])


def test_integers_become_float64_and_mixed_dtypes_promote(cpu):
    a, b = np.array([[2, 1], [1, 3]], "int32"), np.array([1, 2], "float32")
    assert_near(linalg.solve(hal.array(a), hal.array(b)), np.linalg.solve(a, b))


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3), (3, 0), (0, 3)])
def test_empty_matrices_and_stacks(cpu, shape):
    names = ["qr", "svd", "svdvals", "pinv"]
    if shape[-1] == shape[-2]:
        names += ["inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh"]
    for name in names:
        ours, theirs = (
            getattr(linalg, name)(xp.zeros(shape)),
            getattr(np.linalg, name)(np.zeros(shape)),
        )
        pairs = zip(ours, theirs, strict=True) if isinstance(theirs, tuple) else [(ours, theirs)]
        for actual, expected in pairs:
            assert_same(actual, expected)


FAILURES = [
    (linalg.inv, 0, "Singular matrix"),
    (lambda x: linalg.solve(x, x), 0, "Singular matrix"),
    (linalg.cholesky, -1, "not positive definite"),
    (linalg.svd, np.inf, "infs or NaNs"),
    (linalg.eigh, np.nan, "infs or NaNs"),
    (linalg.eigvals, np.nan, "infs or NaNs"),
]


@pytest.mark.parametrize("count", [1, 40])
def test_a_matrix_that_fails_raises_numpys_error_at_the_next_wait(device, gate, count):
    good = np.tile(np.eye(3, dtype="float32"), (count, 1, 1))
    for number, (function, corner, words) in enumerate(FAILURES, 1):
        bad = good.copy()
        bad[count * 2 // 3, 2, 2] = corner
        x = hal.array(bad)
        hal.queue().wait(gate, number)
        function(x)
        gate.signal(number)
        with pytest.raises(np.linalg.LinAlgError, match=words) as caught:
            hal.synchronize(timeout=PATIENCE)
        assert caught.value.work_item[0] == count * 2 // 3 or not np.isfinite(corner)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), linalg.LinAlgError)
        assert_same(linalg.inv(hal.array(good)), good)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (linalg.inv, np.linalg.LinAlgError, "must be square"),
        (lambda x: linalg.svd(x[0]), np.linalg.LinAlgError, "at least two-dimensional"),
        (lambda x: linalg.solve(x[:, :2], x[0]), ValueError, r"do not fit the shape \(3,\)"),
        (lambda x: linalg.qr(x, "economic"), ValueError, "mode 'economic'"),
        (lambda x: linalg.qr(x.view("float16")), TypeError, "float16 is unsupported"),
        (lambda x: linalg.eigh(x[:, :2], "X"), ValueError, "UPLO"),
        (lambda x: linalg.matrix_power(x[:, :2], 0.5), TypeError, "must be an integer"),
        (lambda x: linalg.lstsq(x, x[0]), np.linalg.LinAlgError, "Incompatible dimensions"),
    ],
)
def test_bad_arguments_raise_at_the_call(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(hal.zeros((2, 3), "float32"))
