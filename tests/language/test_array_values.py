"""Arithmetic on whole arrays gives NumPy's values, shapes and dtypes, or is refused at its line."""

import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest

import halden as hal

INPUTS = {
    "v": np.array([3, -1, 2], "float32"),
    "m": np.array([[1, -4, 2], [5, 0, -4]], "float32"),
    "k": np.array([[2, 0], [1, -3], [2, 2]], "int8"),
    "t": np.arange(12, dtype="uint16").reshape(2, 2, 3) % 5,
    "h": np.array([0.5, 2048, 1], "float16"),
    "g": np.array([1.5, -2, 4], ml_dtypes.bfloat16),
    "z": np.array([1 + 2j, -1j, 3], "complex64"),
    "q": np.array([1, np.nan, -2, np.nan]),
    "n": 2,
}
EXPRESSIONS = {
    "operators": """
        v + m; k * 2; k * 0.5; k.T - v; k / k[0, 0]; k // 2; t % 3; v ** 2; 2 ** t; -k; ~k; abs(z)
        t << 3; k & 5; v > m; k != 2; (v > 0) ^ (m > 0); h * 3; g * 2; g + v; z * v; v + (1, 2, 3)
        k + np.int32(1); n * v; v[:, None] * v; t[:, None, 0] + t; v[:0] + 1; divmod(k, 2)[1]
    """,
    "ufuncs": """
        np.sqrt(t); np.exp(v); np.maximum(v, m); np.isnan(q); np.logical_and(k, 1); np.hypot(v, 1)
        np.add(v, 1, out=np.empty((2, 3))); np.where(v > 0, m, 0); np.where(k, 1, 2.5); z.conj()
        np.where(n > 1, v, h); np.clip(m, -1, v); k.clip(0, 1); np.round(v / 2); (v / 2).round()
        np.float16(m); np.int32((1, 2)); np.sign([1, -2]); z.conjugate(); v.clip(max=1)
        np.clip(v, a_min=0, a_max=None); v.clip(0); np.clip(k, min=1); np.angle(z)
        (v > 0).conj(); np.complex64(v); np.complex128((1, n)); g.dtype.type(v)
    """,
    "making": """
        np.zeros(3); np.zeros((2, 1), np.int8); np.ones(2, bool); np.ones((), "uint8")
        np.empty((2, 0), np.float32); np.full(3, n); np.full((2, 3), v); np.full(2, 1.5, np.float16)
        np.full((2, 2), (1, 2)); np.zeros_like(k); np.ones_like(m, dtype=int); np.full_like(k, 2.9)
        np.empty_like(t[:0]); np.eye(2); np.eye(2, 3, k=n - 1, dtype=np.int16); np.identity(2, bool)
        np.zeros(v.shape, g.dtype); np.ones(len(m) + 1, z.dtype); np.zeros(shape=2, dtype=float)
    """,
    "ranges": """
        np.arange(4); np.arange(n, n + 3); np.arange(5, 0, -2); np.arange(0, 1, 0.25); np.arange(0)
        np.arange(3, dtype=np.float16); np.arange(len(v)); np.arange(np.int8(3)); np.arange(3, 1)
        np.arange(1, 7, step=3, dtype="uint8"); np.arange(2.5)
    """,
    "converting": """
        np.array([1, n]); np.array([1, 2.5]); np.array([v[0], 2]); np.array([v, m[1]]); np.array(n)
        np.array([[1, 2], (3, n)], np.uint8); np.array(k, float); np.array([x * 2 for x in (1, n)])
        np.array([True, n > 5]); np.array([]); np.array([1j, v[1]]); np.asarray(m); np.copy(m.T)
        np.asarray((1, 2), "int16"); m.copy(); m.astype(np.int32); k.astype("uint8"); z.astype(bool)
        np.astype(v, g.dtype); g.astype(h.dtype); v.astype(z.dtype, copy=False); z.real; z.imag
        np.real(z); np.imag(z); np.real(v); np.imag(k); v.imag; np.real(z[0]); np.imag(1j * n)
        v[:1].item(); (m + 1)[1:, 2:].item()
    """,
    "shapes": """
        m.T; t.mT; t.transpose(); t.transpose(1, 2, 0); t.transpose((0, -1, 1)); np.transpose(k)
        np.transpose(t, axes=(2, 0, 1)); t.swapaxes(0, 2); np.swapaxes(t, 1, -1); t.reshape(3, -1)
        m.T.reshape(6); np.reshape(k, (1, 6)); (m + 1).reshape((3, 1, 2)); m.ravel(); np.ravel(m.T)
        v[::2].ravel(); t.flatten(); np.expand_dims(m, 1); np.expand_dims(v, (0, -1)); m.diagonal()
        np.diagonal(k); np.concatenate((v, h)); np.concatenate([m, k.T], axis=1); np.stack([v, v])
        np.stack((m, m * 2), axis=-1); np.stack((n, 1)); m[:1].squeeze(); np.squeeze(t[:1, :1], 1)
        np.flip(m); np.flip(t, (0, 2)); np.flip(v, axis=0); np.shape(m + 1); np.ndim(t); np.size(k)
        np.tril(m); np.triu(t, n - 1); np.tril(k, k=-1)
    """,
    "indices": """
        (m + 1)[1]; (m + 1)[:, n]; (t * 2)[..., ::-2]; (v + 1)[-n]; v[[2, 0, -1, 0]]; v[k]
        m[:, [2, 1]]; m[[0, 1], [n, 0]]; t[[1, 0], :, [0, 2]]; t[0, :, k[:, 0]]
        t[..., np.arange(2)]; v[n - 1 : n + 1] * 2; m[None, ..., None]; hal.load(v, n, 3)
        hal.load(m, (-1, n), (2, 2), 7)
        hal.load(z, -n, 4, fill=1j); hal.load(g + 1, (2,), (2,), -np.inf); hal.load(v, 2**63 - 1, 2)
    """,
    "reductions": """
        m.sum(); k.sum(0); t.sum(axis=(0, 2)); np.sum(m, -1, keepdims=True); (m > 0).sum(); z.sum()
        k.sum(dtype=np.int8); np.sum((1, n)); v[:0].sum(); v[:n].sum(); h[::2].sum(); g.sum()
        m.sum(axis=()); k.prod(); np.prod(t + 1, 1); z.prod(); m.min(); np.min(k, 1); np.amin(t, 0)
        t.max(keepdims=True); np.max(q); np.amax(m, axis=0); (m > 9).max(); g.min(); m.any(0)
        np.any(k < -5); m.all(); np.all(t, axis=-1, keepdims=True); z.all(); v[0].sum()
        np.count_nonzero(m); np.count_nonzero(t, axis=1)
    """,
    "positions": """
        m.argmin(); m.T.argmin(); k.argmax(0); np.argmax(t, axis=-1, keepdims=True); q.argmax()
        np.argmin(q); (m > 1).argmax(); np.argmin(v[:n]); g.argmax(); np.full(3, -np.inf).argmax()
    """,
    "running": """
        v.cumsum(); k.cumsum(); t.cumsum(1); np.cumsum(m, axis=0, dtype=np.float64); z.cumprod()
        np.cumprod(k, -1); np.cumsum(v > 0); np.arange(40).cumsum(); v[:0].cumsum(); g.cumsum()
    """,
    "statistics": """
        m.mean(); k.mean(0); np.mean(t, (0, 1), keepdims=True); h.mean(); z.mean(); (v > 0).mean()
        v.mean(dtype=np.float64); m.var(); np.var(k, 1, ddof=1); z.var(); m.std(axis=0); np.std(t)
        np.linalg.norm(v); np.linalg.norm(k); np.linalg.norm(z); np.linalg.norm(m, axis=1)
        np.linalg.norm(v, 1); np.linalg.norm(v, 2); np.linalg.norm(m, np.inf, 0, True)
        np.linalg.norm(v, -np.inf); np.linalg.norm(g)
    """,
    "products": """
        v @ v; m @ v; v @ k; m @ k; k.T @ k; t @ k; t.mT @ t; h[::2] @ h[::2]; g @ g; z @ m.T
        (m > 0) @ (k > 0); m[:, :0] @ k[:0]; v[:n] @ v[:n]; np.matmul(k, m, dtype=np.float64)
        np.matmul(h, h, dtype=np.float32); m @ (1, 2, 3); np.dot(m, k); v.dot([1, n, 3])
        np.dot(g, g); np.dot(t, v); np.vdot(z, z); np.vdot(m, k); np.outer(v, k); np.cross(v, h)
        np.cross(m, [1, 0, n]); m.trace(); np.trace(k); np.inner(v, m); np.inner(t, m)
        np.inner(2, v); np.dot(2, v)
    """,
    "built-ins": """
        sum(v * 2); max(v + 1); len(m + 1); any(v > 2); sum(m * 2); (m * 2).shape; (t + 1).size
        tuple(v * 2); bool(v[:1] > 0); isinstance(v + 1, np.ndarray)
    """,
}
STATEMENTS = [
    "m[0, : n + 1] += v; m[1, n - 2 :] *= v * 2",
    "a, b = np.zeros(n), np.ones(n + 1); a[:] = b[1:]; b[:n] += a; v[0] = b.sum()",
    "v += 1; v[:] += 1; v[n:] *= 2; m[:n, 0] -= v[0]",
    "m += v; m[0] *= 2; m.T[1:] -= 1; k //= 2; t[..., 0] <<= 1",
    "v[1:] = v[:-1]; m[::-1] += m; k[:2] = k[:2].T; m[:, :2] @= m[:, 1:]",
    "m -= m[0]; m += m[0, 1]; np.multiply(v, v[::-1], out=v)",
    "a = v * 2; b = a[::-1]; b[0] = 9; c = a.copy(); a += 1; m[0] = b; m[1] = c",
    "a = m + 0; a.reshape(3, 2)[1] = 7; a.ravel()[0] = 8; a.flatten()[1] = 9; m[:] = a",
    "a = np.asarray(v); a[0] = 5; np.array(v)[1] = 6; v.astype(v.dtype, copy=False)[2] = 7",
    "a = z * 2; a.real[:] = v; a.imag[1:] = 4; z[:] = a",
    "m.fill(n); k[:] = m.T * 1.5; h[:] = np.array([[1, 2, 3]]); g[...] = v / 3",
    "v[[0, 0, n]] = 7, 8, 9; m[:, [n, 0]] += 1; k[k[:, 0]] = 5",
    "m[m < 0] = n; t[t[..., 0] > 0] = 9; a = v * 2; a[a > 0] = 0; v[:] = a",
    "hal.store(m, (1, -1), k); hal.store(v, n, (7, 8)); hal.store(h, 1, h); hal.store(z, -9, z)",
    "b = np.arange(9); hal.store(b[::2], 0, b[:5]); m[0] = b[4::2]",
    "a, b = v + 1, v * 2\nfor _ in range(n + 1): a, b = b, a + b\nm[0], m[1] = a, b",
    "a = v\nfor row in m: a = a + row\nv[:] = a if n > 1 else a * 2",
    "a = v * 1\nwhile a.sum() < 40:\n a += a\n if a[0] > 9: break\nv[:] = a",
    "for j in range(n):\n if j: v += last\n last = m[j] * 2",
    "x, y, w = v * 2; v[:] = w, x, y; m[0] = np.flip(m[0]); np.flip(m, 0)[0, 0] = 8",
    "a = hal.local(3, np.float32); a[:] = v; a *= a; v[:] = a + np.squeeze(m[:1])",
]


def _split(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


@pytest.fixture
def kernel_of(define):
    """`kernel_of(body, *parameters)` also takes those of `INPUTS` that the body names."""

    def make(body, *parameters, **names):
        used = [name for name in INPUTS if name in compile(body, "", "exec").co_names]
        source = f"def f({', '.join([*parameters, *used])}):\n{textwrap.indent(body, ' ')}"
        return hal.kernel(define(source, **names)), [_fresh(INPUTS[name]) for name in used]

    return make


def _fresh(value):
    return value.copy() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("text", [x for text in EXPRESSIONS.values() for x in _split(text)])
def test_an_expression_has_numpys_value_shape_and_dtype(mock, kernel_of, text):
    results = []
    kernel, args = kernel_of(f"keep({text})", keep=results.append)
    kernel.interpret(*args, over=1)
    (result,) = results
    wanted = np.asarray(result)
    body = f"""
r = {text}
assert isinstance(r, CLASS)
assert np.asarray(r).dtype == out.dtype and np.asarray(r).shape == out.shape
out[...] = r"""
    kernel, args = kernel_of(body, "out", CLASS=type(result))
    found = hal.zeros(wanted.shape, wanted.dtype)
    kernel(found, *args, over=1)
    np.testing.assert_allclose(found.numpy().astype(complex), wanted.astype(complex), 1e-6, 1e-6)


@pytest.mark.parametrize("body", STATEMENTS)
def test_views_alias_and_results_are_copies(kernel_of, agree, body):
    kernel, args = kernel_of(body)
    assert agree(kernel.__wrapped__, *args) == ""


def test_a_small_array_prints_as_in_numpy(kernel_of, agree):
    kernel, args = kernel_of(
        "print(v / 3, k, repr(m > 0), f'{z} {t[0]!r}', (g, n), np.arange(3), v[:0], q * 2)"
    )
    assert agree(kernel.__wrapped__, *args).startswith("[ 1.         -0.33333334  0.6666667 ]")


@pytest.mark.parametrize(
    ("marked", "reason"),
    [
        ("m + k", r"operands could not be broadcast together with shapes \(2,3\) \(3,2\)"),
        ("np.where(v > 0, q, 0)", r"broadcast together with shapes \(3,\) \(4,\)"),
        ("np.add(m, 1, out=v)", r"from shape \(2,3\) into shape \(3,\)"),
        ("np.add(v, 1, out=k[:, 0])", "cannot cast the output from an np.float32 to int8"),
        ("m @ m", r"mismatch in its core dimension 0 \(size 2 is different from 3\)"),
        ("np.dot(v, q)", r"size 4 is different from 3"),
        ("v @ 2", "operand 1 does not have enough dimensions"),
        ("np.matmul(v, v, dtype=int)", "cannot cast matmul's input"),
        ("np.cross(v, q)", "incompatible dimensions for cross product"),
        ("np.linalg.norm(m, 1)", "only for vectors"),
        ("m.reshape(4, -1)", r"cannot reshape array of size 6 into shape \(4,newaxis\)"),
        ("m.sum(axis=2)", "axis 2 is out of bounds for array of dimension 2"),
        ("m.sum(axis=n)", "an axis must be known"),
        ("m.max(keepdims=n > 0)", "keepdims must be known"),
        ("m.transpose(0, 0)", "repeated axis"),
        ("m.squeeze(0)", "cannot select an axis to squeeze out which has size not equal to one"),
        ("m.item()", "can only convert an array of size 1 to a Python scalar"),
        ("v[:0].max()", "zero-size array to reduction operation maximum"),
        ("np.clip(v, 1)", "both a_min and a_max"),
        ("np.arange(None, 3)", "this is None"),
        ("z.max()", "does not order complex numbers"),
        ("np.array([v, q])", r"inhomogeneous shape: its items have \(3,\) and \(4,\)"),
        ("np.concatenate((m, k))", r"must match exactly, but the shapes are \(2,3\) \(3,2\)"),
        ("np.stack((v, q))", "must have the same shape"),
        ("np.zeros((2, -1))", "negative dimensions"),
        ("np.arange(n)", r"length of np.arange must be known(?s:.*)hal.constant"),
        ("v[:n] + 1", r"length of axis 0 of .*'v\[...\]' must be known(?s:.*)hal.load"),
        ("hal.load(v, 0, n)", "a block's shape must be known"),
        ("hal.load(m, 0, (2, 2))", "the block has 2 axes and its start 1"),
        ("v[v > 0]", r"mask(?s:.*)np.where"),
        ("v[v]", "must be of integer type"),
        ("not v + 1", r"truth value .* is ambiguous(?s:.*)any\(\)"),
        ("v * (1 if n else 1j)", "dtype would depend on the path"),
        ("v.sort", "an array has no 'sort'(?s:.*)argmax"),
        ("np.sort(v)", "cannot call np.sort"),
        ("print(np.zeros(100) + n)", "100 run-time values, but the limit is 64"),
        ("np.zeros((1 << 30, 1 << 30))", r"2\*\*48 elements"),
    ],
)
def test_a_refusal_marks_the_expression(mock, kernel_of, marked, reason):
    kernel, args = kernel_of(f"pass\nr = {marked}")
    with pytest.raises(hal.CompileError, match=reason) as caught:
        kernel(*args, over=1)
    frame = caught.value.frames[-1]
    assert frame.line == 3
    assert frame.text[frame.column : frame.end_column] in marked


@pytest.mark.parametrize(
    ("body", "line", "reason"),
    [
        ("v += m", 1, r"from shape \(2,3\) into shape \(3,\)"),
        ("k *= 0.5", 1, "casting rule 'same_kind'"),
        ("v[:] = q * v.sum()", 1, r"from shape \(4,\) into shape \(3,\)"),
        ("a = v * 2 if n else q * 2\nv[0] = a[0]", 2, r"\(3,\) on one path .* \(4,\) on another"),
        ("a = v * 2\nfor _ in range(n): a = a + k[:, 0] / 2\nv[:] = a", 2, "float32 .* float64"),
        ("a = np.ones(n)\nb = a if n > 1 else np.ones(n)\na[::-1] += b", 3, "must be known"),
        ("a = v if n else v * 2\na[0] = 1", 1, r"path taken.* copy is written(?s:.*)\.copy\(\)"),
        ("a = v * 2\nb = a if n else a * 2\na[0] = 1\nv[:] = b", 2, "other is read later"),
        ("a = v if n else v * 2\nv[0] = 1\nm[0] = a", 1, "other is read later"),
        ("a = m.T.reshape(6)\na[0] = 1", 1, "a view or a copy for this reshape"),
        ("a = m * 2\nd = a.diagonal()\na += 1\nv[:2] = d", 2, "diagonal is a view"),
        ("a = np.zeros((4096, 4096), v.dtype)\na[n] = 1\nv[0] = a.T[n, 0]", 1, "device has 16,384"),
    ],
)
def test_a_refusal_names_the_line(mock, kernel_of, body, line, reason):
    kernel, args = kernel_of(body)
    with pytest.raises(hal.CompileError, match=reason) as caught:
        kernel(*args, over=1)
    assert caught.value.frames[-1].line == 1 + line


@pytest.mark.parametrize(
    ("body", "exception", "reason"),
    [
        ("v[0] = (v * 2)[n + 1]", IndexError, "index 3 is out of bounds"),
        ("m[0] = v[k[:, 0] + 1]", IndexError, "index 3 is out of bounds for axis 0 of 'v'"),
        ("v[[0, n + 1]] = 0", IndexError, "index 3 is out of bounds"),
        ("v[:2] = v[n : n + 2] * 2", IndexError, r"has 1 elements where the arithmetic needs 2"),
        ("v[:n] = v * 2", ValueError, "could not broadcast 3 values into an axis of 2"),
        ("v[0] = v[:n] @ v", ValueError, "size 3 is different from 2"),
        ("v[0] = v[: n - 2].max()", ValueError, "zero-size array"),
        ("k += 100 * n", OverflowError, "200 out of bounds for int8"),
        ("k[:] = k ** (k - 1)", ValueError, "negative"),
    ],
)
def test_what_depends_on_the_data_raises_in_the_item_before_any_store(
    mock, kernel_of, body, exception, reason
):
    kernel, args = kernel_of(body)
    placed = [hal.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    kernel(*placed, over=1)
    with pytest.raises(exception, match=reason) as caught:
        hal.synchronize()
    assert caught.value.frames[-1].line == 2
    for array, before in zip(placed, args, strict=True):
        np.testing.assert_array_equal(array, before)


def test_a_mismatch_of_local_arrays_raises_only_where_it_is_reached(mock, kernel_of):
    body = "a, b = hal.local(3, int), hal.local(4, int)\nif n > 2: a[:] = b"
    kernel, _ = kernel_of(body)
    kernel(2, over=1)
    kernel(3, over=1)
    with pytest.raises(ValueError, match="could not broadcast 4 values into an axis of 3"):
        hal.synchronize()


def test_a_shift_within_a_local_array_takes_no_further_memory(kernel_of, agree):
    body = "a = hal.local(8192, np.float32); a[:3] = v; a[1:70] = a[:69]; v[:] = a[1:4][::-1]"
    kernel, args = kernel_of(body)
    assert agree(kernel.__wrapped__, *args) == ""


def test_a_bundle_takes_values_but_no_extent_of_an_argument(run_command, tmp_path):
    (tmp_path / "rows.py").write_text(
        textwrap.dedent("""
            import halden as hal
            @hal.kernel
            def blocks(x):
                hal.store(x, 1, hal.load(x, 0, 3) * 2)
            @hal.kernel
            def whole(x):
                x[0] = (x * 2).sum()
        """)
    )
    command = sys.executable, "-m", "halden", "compile", "rows.py", "-t", "mock", "-k"
    run_command(*command, "blocks(int32[:])", cwd=tmp_path)
    refused = run_command(*command, "whole(int32[:])", cwd=tmp_path, check=False)
    assert "must be known when the kernel is compiled" in refused.stderr
    assert "x[0] = (x * 2).sum()" in refused.stderr
