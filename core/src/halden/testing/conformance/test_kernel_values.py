"""Records, objects, complex numbers and bfloat16, which reach a backend as plain numbers."""

import cmath
import dataclasses
import sys
from typing import NamedTuple

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, complex_error, in_python, run

COUNT = 37
FIELDS = [("flag", "?"), ("mass", "f4"), ("id", "i2"), ("pos", "u1", 2), ("key", "u8"), ("z", "c8")]


class Vec(NamedTuple):
    x: float
    y: float

    def __add__(self, other):
        return Vec(self.x + other.x, self.y + other.y)

    @property
    def swapped(self):
        return Vec(self.y, self.x)


@dataclasses.dataclass(frozen=True, order=True)
class Hit:
    distance: float
    index: int = -1


class Tally:
    def __init__(self):
        self.total, self.count = Vec(0.0, 0.0), 0

    def add(self, point):
        if point.x > 0:
            self.total += point.swapped
            self.count += 1


G, W = Vec(1, 2), Vec(10, 20)


def complex_values(dtype, seed=0):
    return (np.random.default_rng(seed).uniform(-3, 3, (COUNT, 2)) @ [1, 1j]).astype(dtype)


def test_records_and_objects_have_their_methods_and_operators(device):
    def kernel(out, points):
        i = hal.global_id(0)
        tally, nearest = Tally(), Hit(np.inf)
        for k, (x, y) in enumerate(points[:i]):
            tally.add(Vec(x, y))
            nearest = min(nearest, Hit(abs(x - y), k))
        out[i] = *tally.total, tally.count, nearest.distance, nearest.index, (G + W)[0]

    points = complex_values("complex64").view("float32").reshape(COUNT, 2)
    out, _ = agrees(kernel, np.zeros((COUNT, 6), "float32"), points, over=COUNT)
    assert out[0].tolist() == [0, 0, 0, np.inf, -1, 11]


@pytest.mark.parametrize("align", [False, True], ids=["packed", "aligned"])
def test_items_update_neighbouring_fields_of_structured_arrays(device, align):
    def kernel(cells):
        i, part = hal.global_id()
        cell = cells[i]
        if part == 0:
            cell["mass"] += cell["z"].imag
            cell["flag"] = i % 3
        elif part == 1:
            cells["id"][i] = cell["key"] % 251
        else:
            cell["pos"] = cell["pos"][::-1]

    cells = np.zeros(COUNT, np.dtype(FIELDS, align=align))
    cells["z"], cells["key"] = complex_values("complex64"), 0x0102030405060708 * np.arange(COUNT)
    cells["mass"], cells["pos"] = cells["z"].real, (1, 2)
    (found,) = agrees(kernel, cells, over=(COUNT, 3))
    assert found["pos"].tolist() == [[2, 1]] * COUNT


@pytest.mark.needs(hal.Feature.FLOAT16)
def test_a_float16_is_stored_byte_by_byte_as_its_bits(device):
    def kernel(cells):
        cells[hal.global_id(0)]["f1"] += np.float16(2.646)

    agrees(kernel, np.array([(1, 3), (2, 16)], "u1, f2"), over=2)


def test_an_unaligned_field_is_an_array_of_its_own(device):
    def kernel(mass):
        mass[hal.global_id(0)] += 1.5

    wanted = np.frombuffer(bytes(range(1, 15)) * 2, "u1, f4, u2").copy()
    cells = hal.array(wanted)
    hal.kernel(kernel)(cells["f1"][::-2], over=2)
    wanted["f1"][::-2] += 1.5
    assert cells.numpy().tobytes() == wanted.tobytes()


@pytest.mark.needs(hal.Feature.GROUPS)
def test_a_group_shares_records_and_complex_numbers(device):
    def kernel(cells):
        me = hal.local_id(0)
        records, numbers = hal.shared(8, cells.dtype), hal.shared(8, np.complex64)
        records[me], numbers[me] = cells[me], cells[me]["z"]
        hal.barrier()
        kept = records[7 - me].copy()
        kept["z"] += numbers[me - 1]
        cells[me] = kept

    cells = np.zeros(8, [("id", "i2"), ("z", "c8")])
    cells["id"], cells["z"] = range(8), complex_values("complex64")[:8]
    agrees(kernel, cells, groups=1, group_size=8)


@pytest.mark.parametrize(
    "dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.needs(hal.Feature.FLOAT64))]
)
def test_complex_numbers_have_numpys_arithmetic_and_functions(device, dtype):
    def kernel(out, z, w, shift):
        i = hal.global_id(0)
        a, b = z[i], w[i] + shift
        out[i, :5] = a * b, a / b, a**3 - a.real, abs(b), sum(z[:i]) if a == a else 0
        out[i, 5:] = np.sqrt(a), np.exp(b), np.log(b)

    z = complex_values(dtype)
    z[-4:] = complex(-4, 0.0), complex(-4, -0.0), 0, 1j
    args = np.zeros((COUNT, 8), dtype), z, complex_values(dtype, 1), 0.5 - 0.25j
    found, wanted = (launch(kernel, *args, over=COUNT)[0] for launch in (run, in_python))
    assert complex_error(found, wanted).max() <= 8
    assert found[-4:-2, 5].tolist() == [2j, -2j]


def test_python_complex_numbers_have_64_bit_parts_on_every_device(device, capsys):
    def kernel(out, c):
        z = 1 / (c + hal.global_id(0))
        out[0] = (z - complex(np.complex64(z))).conjugate()
        print(z * 1j, cmath.isfinite(z), repr(np.complex64(c)), f"{c:.1f}")

    (out,) = agrees(kernel, np.zeros(1, "complex64"), 3 + 0j, over=1)
    assert out[0] != 0
    assert capsys.readouterr().out == "0.3333333333333333j True np.complex64(3+0j) 3.0+0.0j\n" * 2


def test_bfloat16_is_rounded_after_each_operation(device):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

    def kernel(out, x, wide, a):
        i = hal.global_id(0)
        total = bfloat16(0)
        for v in x[:i]:
            total += v * v
        out[i] = total, x[i] * x[i - 1] + x[0], x[i] / bfloat16(a), np.sqrt(abs(x[i])), wide[i]

    wide = complex_values("complex64").real * 100
    wide[:4] = 257, 259, np.inf, 3.4e38
    args = np.zeros((COUNT, 5), bfloat16), complex_values("complex64", 1).real.astype(bfloat16)
    out, _, _ = agrees(kernel, *args, wide, 0.1, over=COUNT)
    assert out[:4, 4].tolist() == [256, 260, np.inf, np.inf]


def test_ranges_views_and_joins_keep_pythons_meaning(device):
    def kernel(rounds, out, x, ends, default):
        i = hal.global_id(0)
        for _ in range(ends[i, 0], ends[i, 1], ends[i, 2]):
            count = rounds[i, ...]
            count += 1
            if count == 100:
                break
        t = default
        if x[i] > 0:
            t = x[i]
        out[i] = int(t * 2)

    top, far = sys.maxsize, 2**62
    ends = np.array([(-1, top, 1), (top, -5, 1), (-far, far + 1, far // 2), (top, -top, -top - 1)])
    x = np.array([-1, 2.5, 0, 1], "float32")
    args = np.zeros(4, "int32"), np.zeros(4, "int64"), x, ends, 1700000060.5
    rounds, out, _, _ = agrees(kernel, *args, over=4)
    assert (rounds.tolist(), out.tolist()) == ([100, 0, 5, 2], [3400000121, 5, 3400000121, 2])
