"""Atomics in each kind of memory. The rig's GPUs drop the instructions that real ones would."""

import ctypes

import numpy as np
import pytest

import halden as hal

ITEMS = 64
START = [100, -100, 127, 0, 0, 0]
END = [0, ITEMS - 1, 64, 63, 64, 1.5 * ITEMS]


@hal.kernel
def update(ints, floats):
    i = hal.global_id(0)
    hal.atomic_min(ints, 0, i)
    hal.atomic_max(ints, 1, i)
    hal.atomic_and(ints, 2, i | 64)
    hal.atomic_or(ints, 3, i)
    hal.atomic_xor(ints, 4, i + 1)
    hal.atomic_add(floats, 0, 1.5)


@hal.kernel
def add_each(totals, old, values):
    i = hal.global_id(0)
    old[i] = hal.atomic_add(totals, i, values[i])


def placed(values, dtype, memory):
    array = hal.device().allocator.allocate(4 * len(values), memory=memory).view(dtype)
    array.copy_from(np.array(values, dtype))
    return array


def arguments(ints="device", floats="device"):
    return placed(START[:5], "int32", ints), placed(START[5:], "float32", floats)


def results(arrays):
    return [value for array in arrays for value in array.numpy(timeout=60).tolist()]


@pytest.mark.parametrize("uri", ["hip:0", "hip:1", "hip:0?allocator=pool"])
def test_each_launch_has_loops_only_if_an_array_is_in_host_memory(rig, uri):
    with hal.use(uri):
        for kinds in [("device", "device"), ("mapped", "device"), ("device", "pinned")] * 2:
            arrays, before = arguments(*kinds), rig.compare_exchanges()
            update(*arrays, over=ITEMS)
            assert results(arrays) == END
            assert (rig.compare_exchanges() == before) == (kinds == ("device", "device"))


@pytest.mark.parametrize("rebinding", [False, True])
@pytest.mark.parametrize("memory", ["device", "mapped"])
def test_recorded_launches_suit_their_memory(rig, device, memory, rebinding):
    arrays, commands = arguments(memory, memory), device.command_buffer()
    slots = [commands.slot(like=array) for array in arguments()] if rebinding else arrays
    commands.launch(update, *slots, over=ITEMS)
    commands.finish()
    before = rig.compare_exchanges()
    hal.queue().submit(commands, bindings=arrays if rebinding else [])
    assert results(arrays) == END
    assert (rig.compare_exchanges() == before) == (memory == "device")


def test_another_librarys_memory_is_not_taken_for_device_memory(device, hip):
    """DLPack says only that the memory is the device's, and this is the host's."""
    _, block = hip.hipHostMalloc(4096, hip.hipHostMallocCoherent)
    memory = np.ctypeslib.as_array((ctypes.c_int32 * 5).from_address(int(block)))
    memory[:] = START[:5]
    capsule = memory.__dlpack__()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(tensor + 8).value = 10  # Its device type is now ROCm.
    arrays = hal.from_dlpack(capsule), arguments()[1]
    update(*arrays, over=ITEMS)
    assert results(arrays) == END


def test_float_add_keeps_subnormal_numbers_where_the_instruction_would_not(device):
    tiny = np.finfo("float32").smallest_normal
    sizes = np.float32([0, tiny / 4, tiny * 0.75, tiny, tiny * 1.5, 2**-103, 2**-102, 2**-100, 1])
    start, values = (grid.ravel() for grid in np.meshgrid(*[np.append(sizes, -sizes)] * 2))
    totals, old = hal.array(start), hal.zeros(start.size, "float32")
    add_each(totals, old, hal.array(values), over=start.size)
    assert totals.numpy().tobytes() == (start + values).tobytes()
    assert old.numpy().tobytes() == start.tobytes()


def test_without_pcie_atomics_errors_arrive_and_what_cannot_work_is_refused(run_child):
    source = """
        import halden as hal

        @hal.kernel
        def store(x):
            x[hal.global_id(0)] = 1

        @hal.kernel
        def call(x):
            hal.hostcall(int, x[0])

        @hal.kernel
        def say(x):
            print("said", x[0])

        for uri, kernels in (("hip:0", (store, call, say)), ("hip:1", (say,))):
            with hal.use(uri):
                for kernel in kernels:
                    try:
                        kernel(hal.zeros(1, "int64"), over=2 if kernel is store else 1)
                        hal.queue().synchronize(timeout=30)
                    except hal.HalError as error:
                        print(isinstance(error, hal.UnsupportedError), str(error).splitlines()[0])
    """
    environment = {"HIP_RIG_HOST_ATOMICS": 0, "HIP_RIG_TARGETS": "gfx1100,gfx1201"}
    store, call, say, said = run_child(source, env=environment).stdout.splitlines()
    assert store.startswith("False index 1 is out of")
    assert call.startswith("True")
    assert "hostcall" in call
    assert say.startswith("True say cannot print on hip:0")
    assert said == "said 0"
