"""An array among Python's and NumPy's values: conversions, operators, text and pickles."""

import copy
import io
import math
import operator
import pickle
import weakref

import numpy as np
import pytest
from numpy_cases import assert_same, whole

import halden as hal
import halden.numpy as xp

pytestmark = pytest.mark.usefixtures("cpu")
HOST = np.arange(1, 7, dtype="float32")


def test_the_namespace():
    x = hal.array(HOST)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2025.12") is xp
    with pytest.raises(ValueError, match=r"2019\.12"):
        x.__array_namespace__(api_version="2019.12")


def test_division_in_place_by_a_numpy_scalar_stays_on_the_device():
    x = before = hal.full(4, 1.0)
    x /= np.sqrt(4.0)
    assert x is before
    assert_same(x, np.full(4, 0.5))


@pytest.mark.parametrize("other", [np.float32(3), np.array(3, "float32"), HOST[::-1], 3])
def test_an_operator_gives_a_device_array_whichever_side_the_host_value_is_on(other):
    x = hal.array(HOST)
    # The interpreter rewrites instructions that have run several times.
    for _ in range(20):
        assert_same(other - x, other - HOST)
        assert_same(x - other, HOST - other)
        assert_same(other < x, other < HOST)


def test_a_numpy_scalar_on_the_left_keeps_its_dtype():
    x, total = hal.array(HOST), np.sqrt(2)
    assert_same(total * x, total * HOST)
    total *= x
    assert_same(total, np.sqrt(2) * HOST)


def test_an_update_in_place_stays_where_its_target_is():
    host, x = targets = HOST.copy(), hal.array(HOST)
    for _ in range(20):
        host += x
    x += host
    assert (host is targets[0], x is targets[1]) == (True, True)
    np.testing.assert_array_equal(host, 21 * HOST)
    assert_same(x, 22 * HOST)


def test_another_class_gets_its_turn_at_an_operator():
    class Unit:
        def __rmul__(self, other):
            return "mine"

    x = hal.array(HOST)
    assert x * Unit() == "mine"
    assert (operator.eq(x, None), x != "text") == (False, True)
    with pytest.raises(TypeError, match="unsupported operand"):
        x + None


NUMPY_CALLS = {
    "sum": lambda a: np.sum(a, axis=0),
    "mean": np.mean,
    "std": np.std,
    "argmax": np.argmax,
    "all": np.all,
    "sqrt": np.sqrt,
    "add": lambda a: np.add(a, a),
    "add.reduce": np.add.reduce,
    "reshape": lambda a: np.reshape(a, -1),
    "transpose": np.transpose,
    "flip": np.flip,
    "real": np.real,
    "imag": np.imag,
    "clip": lambda a: np.clip(a, 2, 4),
    "concatenate": lambda a: np.concatenate([a, a]),
    "array of elements": lambda a: np.array([a[0, 1], a[1, 2]]),
    "where": lambda a: np.where(a, a, 0),
    "keyword": lambda a: np.cumsum(a=a),
    "allclose": lambda a: np.allclose(a, a),
    "shape": np.shape,
    "norm": np.linalg.norm,
    "testing": lambda a: np.testing.assert_allclose(a, HOST.reshape(2, 3)),
}


@pytest.mark.parametrize("call", NUMPY_CALLS.values(), ids=NUMPY_CALLS)
def test_numpys_own_functions_give_numpy_values(call):
    actual, expected = call(hal.array(HOST).reshape(2, 3)), call(HOST.reshape(2, 3))
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("values", [HOST, [np.nan], np.nan, [], np.zeros(2, "i4,f4")])
def test_arrays_are_keys_by_identity_and_a_lookup_waits_for_nothing(values, gate):
    x, twin = hal.array(values), hal.array(values)
    hal.queue().wait(gate, 1)
    hal.queue().copy(x, twin)
    for table in ({x: 1}, weakref.WeakKeyDictionary({x: 1})):
        assert (table[x], table.get(twin), table.pop(x)) == (1, None, 1)
    members = weakref.WeakSet([x])
    x.free()
    assert (x in members, twin in members) == (True, False)


def test_weak_references_to_one_array_are_equal():
    x = hal.array(HOST)
    assert {weakref.ref(x, print): 1}[weakref.ref(x)] == 1


def test_an_array_compared_with_itself_shows_its_nans():
    x = hal.array([1, np.nan], "float32")
    element = x[1]
    assert_same(x == x, [True, False])
    assert not element == element  # noqa: SIM201


def test_one_element_acts_as_a_number():
    x, z, k = hal.array(HOST), hal.array([1 + 2j]), hal.array([2, 0])[0]
    assert (float(x[1]), int(x[1]), complex(z[0]), math.sqrt(x[3])) == (2.0, 2, 1 + 2j, 2.0)
    assert (f"{x[0]:.3f}", f"{x[0]}") == ("1.000", "1.0")
    assert (bool(x[0] < 1.5), bool(x[1] < 1.5), bool(x[:1])) == (True, False, True)
    assert ("abc"[k], hal.zeros(k).shape, x[:k].shape) == ("c", (2,), (2,))
    assert (x.item(-1), x.reshape(2, 3).item(1, 0), x[2:3].item()) == (6.0, 4.0, 3.0)


@pytest.mark.parametrize(
    ("convert", "error"),
    [
        (float, TypeError),
        (operator.index, TypeError),
        (lambda x: operator.index(x[0]), TypeError),
        (lambda x: list(x[0]), TypeError),
        (lambda x: f"{x:.3f}", TypeError),
        (lambda x: x.item(), ValueError),
        (lambda x: bool(x[:0]), ValueError),
        (lambda x: x.reshape(2, 3).T.reshape(6), ValueError),
    ],
)
def test_what_has_no_meaning_is_refused(convert, error):
    with pytest.raises(error):
        convert(hal.array(HOST))


def test_iteration_gives_views():
    x = hal.array(HOST).reshape(3, 2)
    for number, row in enumerate(x):
        row.fill(number)
    assert x.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert (2 in x, 3 in x, "text" in x) == (True, False, False)


def test_the_parts_of_complex_numbers_are_views():
    z = hal.array([1 + 2j, 3 + 4j])
    z.real[0] = 5
    z.imag = 7
    assert_same(z, [5 + 7j, 3 + 7j])


@pytest.mark.parametrize(
    "hidden", [lambda m: m, lambda m: [m], lambda m: ([[1.0, 2.0]], [m]), lambda m: [1.0, m[1]]]
)
def test_a_masked_array_is_refused_however_it_is_nested(hidden):
    masked = hidden(np.ma.array([1.0, 2.0], mask=[False, True]))
    for use in (hal.array, xp.asarray, hal.zeros(2).__add__):
        with pytest.raises(TypeError, match="mask"):
            use(masked)


def test_matplotlib_plots_it():
    from matplotlib.figure import Figure

    figure, x = Figure(), hal.array(HOST)
    (line,) = figure.subplots().plot(x)
    figure.savefig(io.BytesIO(), format="raw", dpi=10)
    np.testing.assert_array_equal(line.get_xydata(), np.c_[range(6), HOST])


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (1001,), (40, 2, 50), (6, 7, 30)])
def test_it_prints_as_numpy_does(rng, shape):
    a = whole(rng, shape) / 8
    x = hal.array(a)
    for options in ({}, {"precision": 1, "edgeitems": 1, "threshold": 4}):
        with np.printoptions(**options):
            assert (str(x), str(x.T)) == (str(a), str(a.T))


def test_repr_has_the_values_the_dtype_and_the_device():
    x = hal.array([[1, 2], [3, 4]], "int8")
    assert repr(x) == "Array([[1, 2],\n       [3, 4]], dtype=int8, device='cpu:0')"
    assert repr(xp.broadcast_to(x[0, 0], (2**40,))) == (
        f"Array([1, 1, 1, ..., 1, 1, 1], shape=({2**40},), dtype=int8, device='cpu:0')"
    )


def test_repr_says_what_it_can_of_an_array_without_values(cpu, gate):
    x, freed = hal.zeros(3, "int8"), hal.zeros(3, "int8")
    freed.free()
    assert repr(freed) == str(freed) == "<Array int8 of shape (3,), freed>"
    assert repr(cpu.command_buffer().slot(x)).startswith("<Array int8 of shape (3,), on ")
    hal.queue().wait(gate, 1)
    x.fill(1)
    assert repr(x) == "<Array int8 of shape (3,), on cpu:0>"


@pytest.mark.parametrize("failing", ["kernel", "host call"])
def test_repr_neither_raises_an_error_of_queued_work_nor_uses_it_up(failing):
    x = hal.array(HOST)
    if failing == "kernel":
        x = x[hal.array([0, 6])]
    else:
        hal.queue().call([].pop, writes=[x])
    assert "unreadable" in repr(x)
    with pytest.raises(IndexError):
        hal.synchronize()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, hal.Array.copy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_view_has_its_own_elements(clone):
    x = hal.array(HOST)
    copied = clone(x[::-2])
    x.fill(0)
    assert_same(copied, HOST[::-2])


def test_a_copy_stays_on_its_device_and_a_pickle_loads_on_the_current_one(cpu, new_mock):
    x = hal.array(HOST, device=new_mock())
    assert copy.deepcopy(x).device is x.device
    assert pickle.loads(pickle.dumps(x)).device is cpu


#: Users keep these in files, so it must load for ever.
PICKLED = (
    b"\x80\x02chalden\narray\nq\x00cnumpy._core.multiarray\n_reconstruct\nq\x01cnumpy\nndarr"
    b"ay\nq\x02K\x00\x85q\x03c_codecs\nencode\nq\x04X\x01\x00\x00\x00bq\x05X\x06\x00\x00\x00"
    b"latin1q\x06\x86q\x07Rq\x08\x87q\tRq\n(K\x01K\x02K\x02\x86q\x0bcnumpy\ndtype\nq\x0cX\x02"
    b"\x00\x00\x00i2q\r\x89\x88\x87q\x0eRq\x0f(K\x03X\x01\x00\x00\x00<q\x10NNNJ\xff\xff\xff\xff"
    b"J\xff\xff\xff\xffK\x00tq\x11b\x89h\x04X\n\x00\x00\x00\x01\x00\xc3\xbe\xc3\xbf\x03\x00\x04"
    b"\x00q\x12h\x06\x86q\x13Rq\x14tq\x15b\x85q\x16Rq\x17."
)


def test_an_old_pickle_loads():
    assert_same(pickle.loads(PICKLED), np.array([[1, -2], [3, 4]], "int16"))


def test_a_pickle_names_nothing_private():
    assert b"chalden\narray\n" in pickle.dumps(hal.array(HOST), protocol=0)
