"""Arguments for which true integers and wrapping ones disagree about a test."""

import numpy as np
import pytest
from passes_rig import agree

import halden as hal

MAX = 2**63 - 1
#: With 33 items the last id is 32, and 32 * 2**59 wraps to zero.
ITEMS = 33


def boundary(out, a, p):
    i = hal.global_id(0)
    out[i] = 1 if i + p >= 0 else a[i]


def clamp(out, a, p):
    i = hal.global_id(0)
    out[i] = a[max(i + p, 0) % 7] + a[min(i - p, len(a) - 1) % 7]


def periodic(out, a, p):
    i = hal.global_id(0)
    out[i] = (i + p + 1) % p if p else 0


def product(out, a, p):
    i = hal.global_id(0)
    out[i] = a[i * p]


def product_in_loop(out, a, p):
    for k in range(len(out)):
        out[hal.global_id(0)] += a[k * p]


def scaled(out, a, p):
    i = hal.global_id(0)
    out[i] = a[(i << 59) + p % 2]


def fact(out, a, p):
    i = hal.global_id(0)
    if p >= 0 and i + p < len(a):
        out[i] = a[i + p]


def doubling(out, a, p):
    k = 1
    for _ in range(65):
        if k < len(a):
            out[hal.global_id(0)] += a[k]
        k *= 2


def stepping(out, a, p):
    k, rounds = hal.global_id(0), 0
    while k < len(a) and rounds < 3:
        out[hal.global_id(0)] += a[k]
        k += max(p, 1)
        rounds += 1


def counting(out, a, p):
    cells = hal.local(4, np.int64)
    k = 0
    for _ in range(p % 8):
        cells[k] = 1
        k += 1  # noqa: SIM113


@pytest.mark.parametrize(
    "function",
    [boundary, clamp, periodic, product, product_in_loop, scaled, fact, doubling, stepping],
)
def test_wrapping_arithmetic_decides(function):
    for p in (MAX, MAX - 3, -MAX - 1, -MAX + 3, 2**59, 2**62, -(2**59), 1):
        agree(function, (np.zeros(ITEMS, "int64"), np.arange(5, 45), p), (ITEMS,))


@pytest.mark.parametrize(("rounds", "fails"), [(4, False), (5, True)])
def test_a_carried_index_is_not_taken_for_its_first_value(rounds, fails):
    runs = agree(counting, (np.zeros(1), np.zeros(1), rounds), (1,), (2,))
    assert (runs["lower"].report is not None) == fails
