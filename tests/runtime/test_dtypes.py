"""What the host does with records, bfloat16 and times, and what it refuses."""

import datetime as dt

import ml_dtypes
import numpy as np
import pytest

import halden as hal

CELL = np.dtype([("id", "u1"), ("mass", "f4"), ("v", "i2", (2,))])
DAY = "datetime64[D]"

pytestmark = pytest.mark.usefixtures("mock")


def cells(count=4, dtype=CELL):
    return np.array([(n, n / 2, (n, -n)) for n in range(count)], dtype)


def test_records_of_any_byte_order_and_class_become_plain_native_ones():
    for host in (cells(dtype=CELL.newbyteorder()), np.rec.array(cells())):
        array = hal.array(host)
        assert (array.dtype, array.dtype.type) == (CELL, np.void)
        np.testing.assert_array_equal(array.numpy(), cells())


def test_a_record_may_have_fields_that_cannot_be_arrays_of_their_own():
    dtype = np.dtype([("name", "S3"), ("day", DAY), ("n", "i2")])
    array = hal.full(2, (b"abc", "2020-02-29", 7), dtype)
    array["n"] = 1, 2
    assert array.numpy().tolist() == [(b"abc", dt.date(2020, 2, 29), n) for n in (1, 2)]
    with pytest.raises(TypeError, match="S3 are not supported"):
        array["name"]


def test_other_records_and_numbers_are_converted_field_by_field():
    array, wide = hal.zeros(4, CELL), cells(dtype=[("a", "i8"), ("b", "f8"), ("c", "i8", (2,))])
    array.copy_from(wide)
    array[3] = np.int8(9)
    assert array["v"].numpy().tolist() == [[0, 0], [1, -1], [2, -2], [9, 9]]
    wide["c"] = 1 << 15
    with pytest.raises(OverflowError, match="out of range for int16"):
        array.copy_from(wide)


@pytest.mark.parametrize("count", [4, 1 << 20])
def test_a_download_into_some_fields_spares_the_others(count):
    host, out = np.ones(count, CELL), np.zeros(count, CELL)
    source = hal.array(host).view(host[["id", "v"]].dtype)
    source.numpy(out=out[["id", "v"]])
    assert (out["id"].all(), out["v"].all(), out["mass"].any()) == (True, True, False)


def test_fields_of_a_shared_array_are_written_on_different_devices(new_mock):
    context, host = hal.Context([new_mock(), new_mock()]), cells()
    array = context.full(4, (1, 2.0, 3), CELL)
    context.devices[0].queue().update(array[["id", "v"]], host[["id", "v"]])
    context.devices[1].queue().fill(array[1:]["id"], 8)
    host["mass"], host["id"][1:] = 2, 8
    np.testing.assert_array_equal(array.numpy(), host)
    assert context.zeros(1, DAY).numpy() == np.zeros(1, DAY)


def test_fields_are_copied_between_devices(new_mock):
    array, host = hal.zeros(4, CELL), np.zeros(4, CELL)
    array[["id", "v"]] = hal.array(cells(), device=new_mock())[["id", "v"]]
    host[["id", "v"]] = cells()[["id", "v"]]
    np.testing.assert_array_equal(array.numpy(), host)


def test_a_view_as_another_dtype_follows_numpy():
    host = np.arange(48, dtype="u1").reshape(2, 24)
    for key, dtype in [(np.s_[:], "u8"), (np.s_[::-1, 1:9], "i4"), (np.s_[:, 3:21], CELL)]:
        view, wanted = hal.array(host)[key].view(dtype), host[key].view(dtype)
        assert (view.shape, view.strides) == (wanted.shape, wanted.strides)
        np.testing.assert_array_equal(hal.array(view).numpy(), wanted, strict=True)


def test_a_slot_refuses_a_binding_that_is_less_aligned_than_what_was_recorded(mock):
    commands, raw = mock.command_buffer(), hal.zeros(20, "u1")
    commands.fill(commands.slot(raw[:16]).view("i4")[::2], 1)
    hal.queue().submit(commands.finish(), [raw[4:]])
    assert raw.view("i4").numpy().tolist() == [0, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        hal.queue().submit(commands, [raw[1:17]])


@hal.kernel
def weigh(cells, mass, v):
    i = hal.global_id(0)
    cells[i]["id"] += 1
    mass[i] += v[i, 0]
    v[i, 1] = cells[i]["mass"] * 2


@pytest.mark.parametrize("uri", ["cpu", "mock"])
@pytest.mark.parametrize(("dtype", "start"), [(CELL, 0), (np.dtype(CELL.descr, align=True), 1)])
def test_numpy_records_and_their_fields_are_borrowed_at_any_address(uri, dtype, start):
    found, wanted = (np.zeros(start + 4 * dtype.itemsize, "u1")[start:].view(dtype) for _ in "ab")
    found[:] = wanted[:] = cells()
    with hal.use(uri):
        weigh(found, found["mass"], found["v"], over=4)
    weigh.interpret(wanted, wanted["mass"], wanted["v"], over=4)
    assert found.tobytes() == wanted.tobytes()
    assert found["v"][:, 1].tolist() == [0, 3, 6, 9]


@hal.kernel
def widen(out, x):
    out[hal.global_id(0)] = x[hal.global_id(0)]


@pytest.mark.parametrize(
    ("attempt", "error", "text"),
    [
        (lambda: hal.zeros(1, [("a", "O")]), TypeError, "Python objects"),
        (lambda: hal.zeros(1, []), TypeError, "at least one byte"),
        (lambda: hal.zeros(1, CELL)["age"], ValueError, "the fields are .'id'"),
        (lambda: hal.zeros(1)["mass"], IndexError, "no fields"),
        (lambda: hal.full(1, (1, 2), CELL), ValueError, "2 fields"),
        (lambda: hal.full(1, (256, 0, 0), CELL), OverflowError, "field 'id'"),
        (lambda: hal.full(1, (0, 0, [1, 2, 3]), CELL), ValueError, r"shape \(2,\)"),
        (lambda: hal.full(1, 1e39, "bfloat16"), OverflowError, "out of range"),
        (lambda: hal.full(1, "2020-01-01T12", DAY), ValueError, "cannot hold"),
        (lambda: hal.full(1, 1.5, DAY), TypeError, "must be a datetime64"),
        (lambda: hal.full(1, np.timedelta64(1, "ns"), "int64"), TypeError, "must be a number"),
        (lambda: hal.zeros(3, "u1").view("u2"), ValueError, "no multiple of 2"),
        (lambda: hal.zeros(4, "u1")[::2].view("u2"), ValueError, "not contiguous"),
        (lambda: hal.zeros((), "u2").view("u1"), ValueError, "no axis"),
        (lambda: hal.zeros(1, CELL)[["id", "v"]].view("u1"), ValueError, "only some"),
        (lambda: hal.zeros(1, "u2").view(">u2"), TypeError, "native byte order"),
        (lambda: widen(hal.zeros(1), np.zeros(1, DAY), over=1), TypeError, r"view\(np.int64\)"),
        (lambda: widen(hal.zeros(1), hal.zeros((1,) * 8, "c8"), over=1), TypeError, "7 axes"),
        (lambda: hal.zeros(1, DAY, "cpu").__dlpack__(), BufferError, r"view\(np.int64\)"),
        (lambda: hal.zeros(1, CELL, "cpu").__dlpack__(), BufferError, r"x\['id'\]"),
        (lambda: np.from_dlpack(hal.zeros(2, CELL, "cpu")["mass"]), BufferError, "export a copy"),
    ],
)
def test_refusals_name_the_cause(attempt, error, text):
    with pytest.raises(error, match=text):
        attempt()


def test_dlpack_carries_bfloat16_and_copies_of_unaligned_fields():
    array = hal.array([1.5, -2, 3], ml_dtypes.bfloat16, "cpu")[::2]
    back = hal.from_dlpack(array.__dlpack__(max_version=(1, 0), copy=False))
    assert (back.dtype, back.address, back.numpy().tolist()) == (
        array.dtype,
        array.address,
        [1.5, 3],
    )
    mass = hal.array(cells(), device="cpu")["mass"]
    assert np.from_dlpack(mass, copy=True).tolist() == [0, 0.5, 1, 1.5]


def test_the_name_bfloat16_loads_its_package_or_says_how_to_get_it(run_child):
    source = """
        import sys
        import halden as hal

        sys.modules["ml_dtypes"] = None
        try:
            hal.zeros(1, "bfloat16", "mock")
        except TypeError as error:
            print(error)
        del sys.modules["ml_dtypes"]
        print(hal.full(1, 1.001, [("x", "bfloat16")], "mock")["x"].numpy().tolist())
    """
    refusal, values = run_child(source).stdout.splitlines()
    assert ("pip install ml_dtypes" in refusal, values) == (True, "[1.0]")


def test_renaming_the_fields_of_a_download_changes_no_array():
    with hal.use("mock"):
        array = hal.array(np.array([(1, (2, 3))], [("a", "i4"), ("b", "i4, i4")]))
        array.numpy().dtype.names = array.dtype.names = "b", "a"
        array.numpy().dtype["b"].names = "f1", "f0"
        assert (array["a"].numpy()[0], array["b"]["f0"].numpy()[0]) == (1, 2)


@pytest.mark.parametrize(
    ("dtype", "values", "error"),
    [
        ("i4, f4", [(1.5, 2)], TypeError),
        ("i4, f4", 1.5, TypeError),
        ("i4, f4", ("1", "2"), TypeError),
        ("i4, f4", (1, None), TypeError),
        ("i1, f4", (300, 2), OverflowError),
        ("M8[ns]", ["3020-01-01"], OverflowError),
        ("M8[ns]", np.array(["3020-01-01"], "M8[D]"), OverflowError),
    ],
)
def test_an_upload_loses_nothing_on_its_way_into_records_or_times(dtype, values, error):
    with hal.use("mock"), pytest.raises(error):
        hal.zeros(1, dtype).copy_from(values)


@pytest.mark.parametrize("launch", ["__call__", "interpret"])
def test_a_field_and_its_array_are_the_same_memory(launch):
    @hal.kernel
    def kernel(field, records, rest):
        i = hal.global_id(0)
        records[i]["a"] += 1
        field[i] += 2
        rest[-1 - i]["b"] *= 3 + records[0]["b"]

    with hal.use("mock"):
        array = hal.zeros(2, [("a", "i1"), ("b", "f4")])
        getattr(kernel, launch)(array["b"], array, array[::-1], over=1)
        assert array.numpy().tolist() == [(1, 10), (0, 0)]
