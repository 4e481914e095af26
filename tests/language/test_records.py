"""Structured arrays and views without axes, against NumPy."""

import numpy as np
import pytest

import halden as hal

FIELDS = [
    ("flag", "?"), ("mass", "f4"), ("id", "i2"), ("pos", "f8", (3,)), ("z", "c8"),
    ("inner", [("a", "u1"), ("b", "f2", (2, 2))]),
]  # fmt: skip
DTYPES = {"packed": np.dtype(FIELDS), "aligned": np.dtype(FIELDS, align=True)}
PROGRAMS = """
c = a[n]
c["mass"] += 1
c["id"] = -7
c["flag"] ^= True
print(c["mass"], a[n]["id"], c[1], c[-4])

a["mass"][1] = a["pos"][2, 1]
a["z"].imag[0] = 4
a[0]["z"] *= 1j
print(a["pos"].shape, a["z"].real[1])

a[0]["pos"] = 1, 2, 3
a[1]["pos"] = a[2]["pos"][::-1]
a[2]["pos"] = n
a[3]["pos"] = a[3]["pos"][::-1]

a[n]["inner"]["b"][1, 0] = 0.1
a[0]["inner"] = 200, ((1, 2), (3, 4))
print(a["inner"]["b"][0, 1, 1])

a[0] = a[n]
a[1] = True, 1.5, 2, (1, 2, 3), 1j, (1, 0.5)
a[2] = 1

a[0], a[1] = a[1], a[0]

kept = a[0].copy()
a[0] = a[1]
kept["id"] += 1
a[1] = kept

a[1:3] = 0
a["id"] = 9
a[::2]["mass"][:] = 2, 3
a[3:] = a[0]

flag, mass, _, pos, _, inner = a[n]
pos[0] = mass
inner["a"] = len(a[0])
print(flag, sum(pos))

best = a[0]
for c in a:
  if c["mass"] > best["mass"]: best = c
best["id"] = 0

t = hal.local(2, a.dtype)
t[0] = a[n]
t[1] = t[0]
t[1]["pos"][1] += t[0]["mass"]
a[:2] = t

v = a[n, ...]["mass"]
v += 1
w = a[n]["mass"]
w += 1
print(v, w, a.itemsize)
""".strip().split("\n\n")


def records(dtype):
    rng, array = np.random.default_rng(0), np.zeros(4, dtype)
    for view in [
        *(array[name] for name in dtype.names[:-1]),
        array["inner"]["a"],
        array["inner"]["b"],
    ]:
        view[...] = rng.uniform(0, 100, view.shape).astype(view.dtype)
    return array


def program(define, text, head):
    return define(f"def f({head}):" + "".join(f"\n  {line}" for line in text.splitlines()))


@pytest.mark.parametrize("text", PROGRAMS, ids=range(len(PROGRAMS)))
@pytest.mark.parametrize("layout", DTYPES)
def test_records_are_numpys(define, agree, text, layout):
    agree(program(define, text, "a, n"), records(DTYPES[layout]), -1)


@pytest.mark.parametrize(
    "text",
    [
        (
            "v = a[0, 1, ...]; v += 1; w = v; w *= v\n"
            "print(v, a[0, 1], v + 1, v > 2, bool(v), f'{v:.1f}')"
        ),
        (
            "v = a[0, ..., 0]; a[0, 0] = 5; a[1, 1] = v; v[()] -= 1\n"
            "print(np.sqrt(v), float(v), v.item())"
        ),
        "t = a[0, ..., 0]\nprint(t.view('i4'))\nfor k in range(2): t = t + a[1, ..., k]\nprint(t)",
        "for k in range(3): print(+(a[k, 0, ...] if k < 2 else 0.1), +(0.1, a[0, 1, ...])[k % 2])",
        "a[1, 0, ...] += 1; a[0, ...][1] = a[1, 0, ...]; v = a[0, 0]; v += 1",
        "v = hal.local((), np.int32); v[...] = 1; v -= 2; print(a[v, v], a[0, v:][0], max(v, 0))",
    ],
)
def test_an_ellipsis_gives_a_view_even_of_one_element(define, agree, text):
    agree(program(define, text, "a"), np.arange(1, 5, dtype="float32").reshape(2, 2))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a[0]['speed']", "no field 'speed'; its fields are 'flag'"),
        ("a[0][n]", "known when the kernel is compiled"),
        ("a[0] + 1", "one of its fields"),
        ("a[0] = 1, 2", "6 fields, but got 2"),
        ("a[0]['id'] = 1, 2", "expected a number"),
        ("a[0]['pos'] = (1, 2), 3", "differ in depth"),
        ("v = a['id'][0, ...]; v += 0.5", "in place"),
    ],
)
def test_a_misused_record_is_refused(define, text, reason):
    with hal.use("mock"), pytest.raises(hal.CompileError, match=reason):
        hal.kernel(program(define, text, "a, n")).ir(records(DTYPES["packed"]), 1, over=1)
