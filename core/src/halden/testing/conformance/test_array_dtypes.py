"""Arrays of records, bfloat16 and times, and views of their fields and of their bytes."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import noise

POINT = np.dtype([("tag", "u1"), ("x", "f4")], align=True)
FIELDS = [("id", "u1"), ("mass", "f4"), ("v", "i2", (3,)), ("at", POINT), ("z", "c8")]
RECORDS = {"packed": np.dtype(FIELDS), "aligned": np.dtype(FIELDS, align=True)}
VIEWS = {
    "number": lambda a: a["mass"],
    "sub-array, reversed": lambda a: a[::-2]["v"],
    "complex": lambda a: a["z"][1:],
    "padded record": lambda a: a["at"],
    "nested": lambda a: a["at"]["x"],
    "two fields": lambda a: a[["id", "v"]],
    "two fields of one record": lambda a: a[3, ...][["mass", "z"]],
}
each_record = pytest.mark.parametrize("dtype", RECORDS.values(), ids=RECORDS)


def numbered(dtype, count=7, seed=0):
    """Random bytes, the padding's too. They are below 64, so that no float is a NaN."""
    return (noise(count * dtype.itemsize, seed) % 64).view(dtype)


def assign_fields(target, values):
    """NumPy's own assignment of whole records may copy their padding."""
    for name in target.dtype.names or ():
        assign_fields(target[name], values[name])
    if not target.dtype.names:
        target[...] = values


@each_record
@pytest.mark.parametrize("verb", ["upload", "copy", "fill"])
def test_a_write_to_fields_spares_the_other_fields_and_the_padding(device, dtype, verb):
    for name, view in VIEWS.items():
        expected, source = numbered(dtype), numbered(dtype, seed=1)
        array, values = hal.array(expected.view("u1")).view(dtype), view(source)
        if verb == "fill":
            values = values[(0,) * values.ndim]
            hal.queue().fill(view(array), values)
        else:
            view(array).copy_from(values if verb == "upload" else view(hal.array(source)))
        assign_fields(view(expected), values)
        assert array.view("u1").numpy().tobytes() == expected.tobytes(), name
        np.testing.assert_array_equal(view(array).numpy(), view(expected), strict=True)
        np.testing.assert_array_equal(hal.array(view(array)).numpy(), view(expected))


@each_record
def test_records_are_made_and_moved_whole(device, dtype):
    host, value = numbered(dtype), (1, 2.5, [3, 4, 5], (6, 7.0), 8j)
    array = hal.array(host)
    array[::2] = hal.full(4, value, dtype)
    array[1], array["mass"][5] = value, -1
    host[::2] = host[1] = value
    host["mass"][5] = -1
    np.testing.assert_array_equal(array.numpy(), host, strict=True)
    np.testing.assert_array_equal(hal.zeros(3, dtype).numpy(), np.zeros(3, dtype))


@pytest.mark.parametrize("name", ["bfloat16", "datetime64[s]", "timedelta64[ms]"])
def test_bfloat16_and_times_move_and_can_be_viewed_as_integers(device, name):
    if name == "bfloat16":
        pytest.importorskip("ml_dtypes")
    host = numbered(np.dtype(name))
    array, integer = hal.array(host), f"i{host.itemsize}"
    hal.queue().fill(array[::2], 3)
    array[1:2] = hal.full(1, host[3], name)
    host[::2], host[1] = 3, host[3]
    np.testing.assert_array_equal(array.numpy(), host, strict=True)
    np.testing.assert_array_equal(array[::-1].view(integer).numpy(), host[::-1].view(integer))


def test_a_slot_of_records_is_recorded_by_fields(device):
    dtype = RECORDS["packed"]
    commands, host = device.command_buffer(), numbered(dtype)
    array = hal.array(host)
    slot = commands.slot(array)
    commands.fill(slot[["id", "z"]], (9, 1 + 2j))
    commands.copy(slot["mass"], slot["at"]["x"])
    hal.queue().submit(commands.finish(), [array])
    host[["id", "z"]], host["mass"] = (9, 1 + 2j), host["at"]["x"]
    np.testing.assert_array_equal(array.numpy(), host)
