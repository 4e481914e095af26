"""Arguments that are nearly right either work or are refused with their cure."""

import copy
import inspect
import weakref

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import affine, assert_holds, ints


def test_a_scalar_slot_is_refused_outside_its_command_buffer(device):
    x, slot = ints(), device.command_buffer().slot(like=1)
    with pytest.raises(TypeError, match="'scale' is a slot"):
        affine(x, x, slot, 0, over=64)
    with pytest.raises(TypeError, match="'scale' is a slot"):
        affine.bind(x, x, slot, 0, over=64)()


def test_recording_a_numpy_array_names_the_cure(device):
    with pytest.raises(TypeError, match=r"hal\.array"):
        device.command_buffer().launch(affine, ints(), np.zeros(64, "int32"), 1, 0, over=64)


def test_a_typed_memoryview_is_uploaded_by_value(device):
    x = hal.zeros(4, "float32")
    x.copy_from(memoryview(np.arange(4, dtype="int32")))
    assert_holds(x, [0, 1, 2, 3])
    x.copy_from(memoryview(np.full(4, 5, "float32").tobytes()))
    assert_holds(x, 5)


def test_a_buffer_converts_like_its_bytes(device):
    buffer = hal.array(np.array([1, 2, 3], "uint8")).buffer
    assert_holds(hal.array(buffer, "float32"), [1, 2, 3])


def test_many_signatures_in_turn_are_each_loaded_once(mock):
    @hal.kernel
    def clear(x):
        x[hal.global_id(0)] = 0

    arrays = [hal.full(1, 1, f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
    for x in arrays * 5:
        clear(x, over=1)
    assert sum(call.name == "load_kernel" for call in mock.backend.monitor.calls) == len(arrays)
    for x in arrays:
        assert_holds(x, 0)


def test_a_range_is_not_taken_for_a_shape(device):
    x = ints()
    with pytest.raises(TypeError, match="give its length"):
        affine(x, x, 1, 0, over=range(3))
    for unordered in ({3, 2}, {3: 2}, b"23"):
        with pytest.raises(TypeError, match="tuple of ints"):
            hal.empty(unordered)


def test_a_launch_in_square_brackets_names_the_keywords():
    with pytest.raises(TypeError, match=r"affine\(\.\.\., groups=shape"):
        affine[1, 64]


def test_elements_are_assigned_and_read_as_numbers(device):
    x = hal.zeros((2, 3), "float32")
    x[0] = 1.5
    x[1, 1:] = [7, 8]
    x[:, 0] = hal.array([-2, -3], "float32")
    assert x.numpy().tolist() == [[-2, 1.5, 1.5], [-3, 7, 8]]
    assert (float(x[0, 1]), int(x[1, 2])) == (1.5, 8)
    with pytest.raises(TypeError, match=r"shape \(3,\)"):
        float(x[0])


def test_comparing_arrays_compares_their_values_and_a_set_their_identities(mock):
    x = hal.zeros(1, "int32")
    assert (bool(x == x[:]), bool(x == x[:] + 1)) == (True, False)
    assert len({x, x[:]}) == 2


def test_an_array_is_refused_where_a_python_number_is_needed(mock):
    x, one = ints(), hal.array(1)
    for mistake in (
        lambda: hal.queue().fill(x, one),
        lambda: hal.synchronize(timeout=one),
        lambda: hal.use(one).__enter__(),
        lambda: hal.constant(one),
        lambda: hal.zeros(hal.array(1.0)),
        lambda: affine(x, x, 1, 1, over=hal.zeros((1, 1), "int32")),
    ):
        with pytest.raises(TypeError):
            mistake()


@hal.kernel
def place(out, first, second=20, *, third=300):
    out[0], out[1], out[2] = first, second, third


def test_every_way_of_passing_arguments_keeps_its_meaning_when_repeated(device):
    out = hal.zeros(3, "int64")
    for n in range(3):
        for args, named, expected in [
            ((out, n), {}, [n, 20, 300]),
            ((out, n, 2), {}, [n, 2, 300]),
            ((out,), {"first": n, "second": 2}, [n, 2, 300]),
            ((out,), {"second": n, "first": 2}, [2, n, 300]),
            ((), {"third": n, "first": 2, "out": out}, [2, 20, n]),
        ]:
            place(*args, **named, over=1)
            assert out.numpy().tolist() == expected
        for args, named in [((out,), {}), ((out, 1, 2, 3), {}), ((out, 1), {"first": 1})]:
            with pytest.raises(TypeError, match="place: "):
                place(*args, **named, over=1)


@pytest.mark.parametrize("bound", [False, True])
def test_words_with_the_top_bit_set_reach_a_repeated_call(device, bound):
    out = hal.zeros(3, "uint64")
    for value in (1, 2**64 - 1, 2, 2**63):
        args = out, np.uint64(value), np.uint64(7)
        place.bind(*args, over=1)() if bound else place(*args, over=1)
        assert out.numpy().tolist() == [value, 7, 300]


def test_numpy_views_of_one_address_are_told_apart(device):
    memory = np.zeros(16, "int32")
    for _ in range(2):
        for view in (memory[:3], memory[::2], memory[::3], memory.view("int64"), memory.view("f")):
            memory[:] = 0
            place(view, 1, over=1)
            assert view[:3].tolist() == [1, 20, 300]
            assert np.count_nonzero(memory) == 3


def test_a_numpy_array_that_became_read_only_is_no_longer_written(device):
    values = np.zeros(3, "int32")
    place(values, 1, over=1)
    values.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        place(values, 2, over=1)
    assert values[0] == 1


def test_slots_on_views_of_one_array_run_in_order_only_where_they_overlap(device):
    x, commands = hal.zeros(40, "int32"), device.command_buffer()
    for _ in range(10):
        slot = commands.slot(like=x[:4])
        commands.launch(affine, slot, slot, 2, 1, over=4)
    commands.finish()
    expected = np.zeros(40, "int32")
    for starts in [*np.random.default_rng(0).integers(0, 37, (10, 10)), range(0, 40, 4)]:
        hal.queue().submit(commands, [x[start : start + 4] for start in starts])
        for start in starts:
            expected[start : start + 4] = expected[start : start + 4] * 2 + 1
        assert x.numpy().tolist() == expected.tolist()


def test_a_bound_call_is_a_plain_function(device):
    x = ints()
    step = affine.bind(x, x, 1, 1, over=64)
    step.note = "once"
    copy.deepcopy([step])[0]()
    weakref.ref(step)()()
    assert list(inspect.signature(step).parameters) == ["queue"]
    assert_holds(x, np.arange(2, 66))


def test_the_cpu_writes_a_numpy_array_that_was_made_to_overlap_itself():
    @hal.kernel
    def count(bins):
        hal.atomic_add(bins, hal.global_id(0), 1)

    total, queue = np.zeros(1, "int32"), hal.device("cpu").queue()
    count(np.lib.stride_tricks.as_strided(total, (8,), (0,)), over=8, queue=queue)
    assert total[0] == 8


def test_shapes_and_types_mean_what_they_do_in_numpy(device):
    for maker in (hal, hal.Context([device])):
        made = maker.zeros((np.int8(2), np.uint8(200), 300), None)
        assert (made.shape, made.dtype) == ((2, 200, 300), np.float64)
