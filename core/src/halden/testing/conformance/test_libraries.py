"""Each routine that a library has, against NumPy. A library may decline any case but not all."""

import itertools
import math

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE

REALS, COMPLEXES = ("float32", "float64"), ("complex64", "complex128")
#: One matrix, a few, more small ones than are worth a call each, and some that fill several blocks.
STACKS = (1, 1), (1, 5), (3, 4), (600, 3), (2, 70), (2, 131)


def numbers(shape, dtype):
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return (values * (100 if np.dtype(dtype).kind in "iu" else 1)).astype(dtype)


def adjoint(a):
    return a.mT.conj()


def by_columns(a):
    return hal.array(a.mT).mT


def blank(shape, dtype):
    """What a routine leaves unwritten shows."""
    return hal.array(np.full(shape, 77, dtype))


def blank_columns(shape, dtype):
    return by_columns(np.full(shape, 77, dtype))


def real(dtype):
    return np.finfo(dtype).dtype


def run(name, *arrays, **options):
    """The values of the operands afterwards, or None if the call was declined."""
    if hal.queue().routine(name, *arrays, **options):
        return [x.numpy(timeout=PATIENCE) for x in arrays]
    return None


def assert_close(actual, expected, slack=50):
    eps = 2.0**-7 if actual.dtype.name == "bfloat16" else np.finfo(actual.dtype).eps
    most = slack * float(eps) * max(np.abs(expected).max(), 1e-3)
    np.testing.assert_allclose(actual.astype(complex), expected, 0, most)


def views(shape, dtype):
    """The same values in several layouts, on the host and on the device."""
    a = numbers(shape, dtype)
    padded = np.zeros((*shape[:-1], 2 * shape[-1] + 3), dtype)
    yield a, hal.array(a)
    yield a, hal.array(a.T).T
    for key in slice(1, 1 + shape[-1]), slice(0, 2 * shape[-1], 2), slice(shape[-1], 0, -1):
        padded[..., key] = a
        yield a, hal.array(padded)[..., key]
    if len(shape) > 2:
        yield a, by_columns(a)
        x = hal.array(a[0])
        yield np.broadcast_to(a[0], shape), x.as_strided(shape, (0, *x.strides))


def matmul(dtype):
    sizes = [(1, 1, 1), (5, 7, 3), (5, 130, 3), (1, 140, 4), (6, 600, 1), (260, 270, 280)]
    sizes += [(2, 5, 7, 3), (3, 4, 1, 2)]
    for *batch, m, k, n in sizes:
        lefts, rights = (list(views((*batch, *s), dtype)) for s in ((m, k), (k, n)))
        # Each layout meets two others.
        for (a, x), (b, y) in zip(lefts * 2, [*rights, *rights[1:], rights[0]], strict=True):
            if results := run("matmul", blank((*batch, m, n), dtype), x, y):
                if a.dtype.kind in "iu":
                    np.testing.assert_array_equal(results[0], a @ b)
                else:
                    slack = 1 if a.itemsize == 2 else 50
                    assert_close(results[0], a.astype(complex) @ b.astype(complex), slack)
                yield results[1].tobytes() == a.tobytes() and results[2].tobytes() == b.tobytes()


def fft(dtype):
    cases = [((n,), (0,)) for n in (2, 60, 67, 4096)] + [((3, 10), (0,)), ((3, 10), (1,))]
    cases += [((4, 6, 5), axes) for axes in ((1,), (0, 1), (1, 2), (0, 2), (0, 1, 2))]
    for (shape, axes), inverse in itertools.product(cases, (False, True)):
        for a, x in views(shape, dtype):
            if results := run("fft", blank(shape, dtype), x, axes=axes, inverse=inverse):
                function, norm = (np.fft.ifftn, "forward") if inverse else (np.fft.fftn, None)
                assert_close(results[0], function(a.astype(complex), axes=axes, norm=norm))
                yield np.array_equal(results[1], a)


LINES = ((2,), 0), ((9,), 0), ((512,), 0), ((3, 7), 1), ((3, 10), 1), ((10, 3), 0), ((2, 6, 3), 1)


def rfft(dtype):
    for shape, axis in LINES:
        for a, x in views(shape, dtype):
            expected = np.fft.rfft(a.astype(float), axis=axis)
            out = blank(expected.shape, np.result_type(dtype, "complex64"))
            if results := run("rfft", out, x, axis=axis):
                assert_close(results[0], expected)
                yield np.array_equal(results[1], a)


def irfft(dtype):
    for shape, axis in LINES:
        a = numbers(shape, real(dtype))
        x = hal.array(np.fft.rfft(a, axis=axis), dtype)
        if results := run("irfft", blank(shape, a.dtype), x, axis=axis):
            assert_close(results[0], a * shape[axis])
            yield True


def sort(dtype):
    for shape, descending in itertools.product([(1, 1), (1, 3000), (40, 300)], (False, True)):
        a = numbers(shape, dtype)
        if a.dtype.kind == "f" and a.size > 1:
            special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf], dtype)
            a[:, ::3] = np.random.default_rng(0).choice(special, a[:, ::3].shape)
        if results := run("sort", blank(shape, dtype), hal.array(a), descending=descending):
            step = -1 if descending else 1
            expected = np.sort(a[:, ::step], stable=True)[:, ::step]
            assert results[0].tobytes() == expected.tobytes()
            yield results[1].tobytes() == a.tobytes()


def regular(count, n, dtype):
    """Well conditioned, and in need of pivoting."""
    a = numbers((count, n, n), dtype) / (4 * math.sqrt(n))
    return a + np.roll(np.eye(n, dtype=dtype), 1, 0)


def solve(dtype):
    for (count, n), columns in itertools.product(STACKS, (1, 6)):
        a, b = regular(count, n, dtype), numbers((count, n, columns), dtype)
        if results := run("solve", blank(count, "int32"), by_columns(a), by_columns(b)):
            assert_close(results[2], np.linalg.solve(a.astype(complex), b))
            a[-1, :, -1] = 0
            singular = run("solve", blank(count, "int32"), by_columns(a), by_columns(b))
            yield not results[0].any() and singular[0][-1] != 0


def lu(dtype):
    for count, n in STACKS:
        a = regular(count, n, dtype)
        if results := run("lu", blank((count, n), "int32"), by_columns(a)):
            pivots, both = results
            for number, row in itertools.product(range(count), range(n)):
                other = pivots[number, row] - 1
                a[number, [row, other]] = a[number, [other, row]]
            assert_close((np.tril(both, -1) + np.eye(n, dtype=dtype)) @ np.triu(both), a)
            yield True


def det(dtype):
    for count, n in STACKS:
        a = regular(count, n, dtype)
        sign, log = np.linalg.slogdet(a.astype(complex))
        if results := run("det", blank(count, dtype), by_columns(a)):
            assert_close(results[0], sign * np.exp(log), 500)
            yield True
        if results := run("det", blank(count, dtype), by_columns(a), blank(count, real(dtype))):
            assert_close(results[0] * np.exp(results[2]), sign * np.exp(log), 500)
            yield np.allclose(np.abs(results[0]), 1, 1e-4)


def hermitian(count, n, dtype):
    """Positive definite matrices, and the same with other numbers above the diagonal."""
    a = regular(count, n, dtype)
    a = a @ adjoint(a)
    a = (a + adjoint(a)) / 2
    return a, np.tril(a) + np.triu(numbers(a.shape, dtype), 1)


def cholesky(dtype):
    for count, n in STACKS:
        a, lower = hermitian(count, n, dtype)
        if results := run("cholesky", blank(count, "int32"), by_columns(lower)):
            assert_close(np.tril(results[1]), np.linalg.cholesky(a))
            lower[-1, -1, -1] = -1
            indefinite = run("cholesky", blank(count, "int32"), by_columns(lower))
            yield not results[0].any() and indefinite[0][-1] != 0


def assert_orthonormal(q):
    assert_close(
        adjoint(q) @ q, np.broadcast_to(np.eye(q.shape[2]), (len(q), *q.shape[2:] * 2)), 500
    )


def qr(dtype):
    for shape in (1, 1, 1), (1, 7, 4), (2, 3, 5), (40, 4, 3), (1, 140, 90):
        a, (count, m, n) = numbers(shape, dtype), shape
        for k in {min(m, n), m}:
            start = np.broadcast_to(np.eye(m, k, dtype=dtype), (count, m, k))
            if results := run("qr", by_columns(a), by_columns(start)):
                assert_orthonormal(results[1])
                assert_close(results[1] @ np.triu(results[0][:, :k]), a)
                yield True
        if results := run("qr", by_columns(a)):
            assert_close(adjoint(np.triu(results[0])) @ np.triu(results[0]), adjoint(a) @ a)
            yield True


def eigh(dtype):
    for (count, n), vectors in itertools.product(STACKS, (False, True)):
        a, lower = hermitian(count, n, dtype)
        operands = blank(count, "int32"), blank((count, n), real(dtype)), by_columns(lower)
        if results := run("eigh", *operands, vectors=vectors):
            status, w, v = results
            assert_close(w, np.linalg.eigvalsh(a), 500)
            if vectors:
                assert_orthonormal(v)
                assert_close(v * w[:, None], a @ v, 500)
            yield not status.any()


def eig(dtype):
    result = np.result_type(dtype, "complex64")
    for (count, n), vectors in itertools.product(STACKS[:4], (False, True)):
        a = numbers((count, n, n), dtype)
        operands = blank(count, "int32"), blank((count, n), result), by_columns(a)
        if results := run("eig", *operands, *[blank_columns(a.shape, result)] * vectors):
            status, w, _, *v = results
            for power in (1, 2):
                traces = np.linalg.trace(np.linalg.matrix_power(a, power))
                assert_close((w**power).sum(1), traces, 500)
            if vectors:
                assert_close(v[0] * w[:, None], a @ v[0], 500)
                assert_close(np.linalg.norm(v[0], axis=1), np.ones(w.shape))
            yield not status.any()


def svd(dtype):
    for shape in (1, 1, 1), (2, 7, 4), (1, 5, 5), (40, 4, 3), (1, 140, 90):
        a, (count, m, n) = numbers(shape, dtype), shape
        for shapes in [], [(m, n), (n, n)], [(m, m), (n, n)]:
            operands = blank(count, "int32"), blank((count, n), real(dtype)), by_columns(a)
            factors = [blank_columns((count, *each), dtype) for each in shapes]
            if results := run("svd", *operands, *factors):
                status, s, _, *factors = results
                assert_close(s, np.linalg.svdvals(a), 500)
                if factors:
                    assert_orthonormal(factors[0])
                    assert_orthonormal(factors[1])
                    assert_close((factors[0][..., :n] * s[:, None]) @ factors[1], a, 500)
                yield not status.any()


#: The cases of each routine, which give whether all else holds for each call that is taken.
ROUTINES = {
    matmul: (*REALS, *COMPLEXES, "float16", "bfloat16", "int32"),
    fft: COMPLEXES,
    rfft: REALS,
    irfft: COMPLEXES,
    sort: (*REALS, "float16", "int16", "int32", "int64", "uint32"),
    **dict.fromkeys((solve, lu, det, cholesky, qr, eigh, eig, svd), REALS + COMPLEXES),
}


def known(dtype):
    try:
        return hal.empty(0, dtype).dtype
    except (ImportError, TypeError):  # The optional `ml_dtypes` is not installed.
        return None


@pytest.mark.each_routine
def test_a_routine_gives_numpys_result(device, routine):
    cases, dtypes = next(each for each in ROUTINES.items() if each[0].__name__ == routine)
    taken = [holds for dtype in map(known, dtypes) if dtype is not None for holds in cases(dtype)]
    assert taken
    assert all(taken)


def test_routines_are_ordered_with_other_work_and_wait_for_nothing(device, gate, delay):
    a, b = regular(1, 40, "float32"), numbers((1, 40, 40), "float32")
    matrix, x, copy = by_columns(a), blank_columns(b.shape, "float32"), blank(b.shape, "float32")
    product, status, source = blank(b.shape, "float32"), blank(1, "int32"), hal.array(b.mT)
    writer, solver, reader = (device.queue() for _ in range(3))
    writer.wait(gate, 1)
    delay(writer, x)
    writer.copy(x.mT, source)
    writer.signal(written := hal.Semaphore(), 1)
    solver.wait(written, 1)
    assert solver.routine("solve", status, matrix, x)
    multiplied = solver.routine("matmul", product, hal.array(a), x)
    gate.signal(1)
    reader.copy(copy, x.mT)
    reader.synchronize(timeout=PATIENCE)
    assert_close(copy.numpy().mT, np.linalg.solve(a, b))
    if multiplied:
        assert_close(product.numpy(timeout=PATIENCE), b)
