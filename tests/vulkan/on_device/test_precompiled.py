"""SPIR-V from IREE's compiler and from glslang."""

import struct

import numpy as np
import pytest

import halden as hal

COUNT = 1000
CONSTANTS = struct.pack("=If", COUNT, 2.0)
GRID = (16, 1, 1)


def ramp(start=0, count=COUNT):
    return np.arange(start, start + count, dtype="float32")


@pytest.fixture
def axpy(device, build_shader):
    return device.load(build_shader("axpy.comp"))["main"]


def only_function(executable):
    (name,) = executable
    return executable[name]


def test_iree_kernel_with_a_fixed_shape(device, build_shader):
    function = only_function(device.load(build_shader("multiply.mlir")))
    a, b = np.random.default_rng(0).standard_normal((2, 16384), "float32")
    product = hal.zeros(16384, "float32")
    grid = (16384 // function.export.group_size[0], 1, 1)
    assert (function.export.bindings, function.export.constants) == (3, 0)
    hal.queue().dispatch(function, bindings=[hal.array(a), hal.array(b), product], grid=grid)
    np.testing.assert_array_equal(product.numpy(), a * b)


def test_iree_kernel_with_its_length_in_push_constants(device, build_shader):
    function = only_function(device.load(build_shader("multiply_any_length.mlir")))
    a, b = np.random.default_rng(0).standard_normal((2, 5001), "float32")
    product = hal.zeros(5001, "float32")
    hal.queue().dispatch(
        function,
        bindings=[hal.array(a), hal.array(b), product],
        constants=struct.pack("=2Q", 5001, 5001),
        grid=(-(-5001 // function.export.group_size[0]), 1, 1),
    )
    np.testing.assert_array_equal(product.numpy(), a * b)


def test_exports_are_read_from_the_module(axpy):
    assert axpy.export == hal.Export("main", 3, 2, (64, 1, 1), ("read", "read", "write"))


def test_dependent_dispatches_outlast_a_descriptor_pool(axpy):
    ones, a, b = (
        hal.array(np.ones(COUNT, "float32")),
        hal.array(ramp()),
        hal.zeros(COUNT, "float32"),
    )
    commands = hal.device().command_buffer()
    for target in (hal.queue(), commands):
        for _ in range(100):
            target.dispatch(axpy, bindings=[ones, a, b], constants=CONSTANTS, grid=GRID)
            a, b = b, a
    commands.finish()
    hal.queue().submit(commands)
    np.testing.assert_array_equal(a.numpy(), ramp(400))


@pytest.mark.parametrize("items", [None, 8, 128])
def test_several_sets_a_uniform_buffer_and_a_chosen_group_size(device, build_shader, items):
    exports = items and [hal.Export("main", bindings=3, group_size=(items, 1, 1))]
    function = device.load(build_shader("group_sums.comp"), exports=exports)["main"]
    values, groups = np.arange(1024, dtype="int32"), 1024 // (items or 32)
    scale, sums = hal.array(np.int32([3, 0, 0, 0])), hal.zeros(groups, "int32")
    hal.queue().dispatch(function, bindings=[hal.array(values), scale, sums], grid=(groups, 1, 1))
    np.testing.assert_array_equal(sums.numpy(), 3 * values.reshape(groups, -1).sum(axis=1))


@pytest.mark.parametrize("count", [2, 3])
def test_unused_binding_numbers_may_be_skipped_or_filled(device, build_shader, count):
    function = device.load(build_shader("gap.comp"), exports=[hal.Export("main", count)])["main"]
    source, target = hal.array(np.arange(80, dtype="uint32")), hal.zeros(5, "uint32")
    bindings = [source[64:69], *[source] * (count - 2), target]
    hal.queue().dispatch(function, bindings=bindings, grid=(5, 1, 1))
    # The shader adds the length of its source, which is that of the view.
    np.testing.assert_array_equal(target.numpy(), np.arange(64, 69) + 5)


def test_each_entry_point_takes_only_its_own_bindings(device, build_shader):
    executable = device.load(build_shader("two_entries.spvasm", "--target-env", "vulkan1.1"))
    for name, expected in (("first", 1), ("second", 2)):
        cell = hal.zeros(1, "uint32")
        hal.queue().dispatch(executable[name], bindings=[cell], grid=(1, 1, 1))
        assert cell.numpy()[0] == expected
        assert executable[name].export.group_size == (1, expected, 1)


@hal.kernel
def set_grid(grid, groups):
    grid[0] = groups
    grid[1] = 1
    grid[2] = 1


@pytest.mark.parametrize("groups", [0, 3])
def test_an_indirect_grid_is_read_when_the_dispatch_runs(axpy, groups):
    grid, x, result = hal.zeros(3, "uint32"), hal.array(ramp()), hal.zeros(COUNT, "float32")
    set_grid(grid, groups, over=1)
    hal.queue().dispatch(axpy, bindings=[x, x, result], constants=CONSTANTS, grid=grid)
    np.testing.assert_array_equal(result.numpy(), 3 * ramp() * (ramp() < 64 * groups))


@pytest.mark.each_command_buffer
def test_bindings_and_grids_rebind_while_earlier_submissions_run(device, axpy):
    x, middle = hal.array(ramp()), hal.zeros(COUNT, "float32")
    commands = device.command_buffer()
    result, grid = commands.slot(like=x), commands.slot(like=hal.zeros(3, "uint32"))
    groups = commands.slot(like=1)
    commands.launch(set_grid, grid, groups, over=1)
    commands.dispatch(axpy, bindings=[x, x, middle], constants=CONSTANTS, grid=GRID)
    commands.dispatch(axpy, bindings=[middle, x, result], constants=CONSTANTS, grid=grid)
    commands.fill(middle, 0.0)
    commands.finish()
    results = [hal.zeros(COUNT, "float32") for _ in range(6)]
    for index, each in enumerate(results):
        hal.queue().submit(commands, bindings=[each, hal.zeros(3, "uint32"), index])
    for index, each in enumerate(results):
        np.testing.assert_array_equal(each.numpy(), 7 * ramp() * (ramp() < 64 * index))


def test_a_binding_over_the_range_limit_is_refused_and_a_view_of_it_works(device, axpy):
    count = -(-device.limits.max_binding // 1024) * 256 + 1024
    if 4 * count > device.limits.max_allocation:
        pytest.skip("no allocation is over the binding limit")
    x, large = hal.array(ramp()), hal.empty(count, "float32")
    with pytest.raises(ValueError, match=r"limit|at most"):
        hal.queue().dispatch(axpy, bindings=[x, x, large], constants=CONSTANTS, grid=GRID)
    end = large[count - 1024 : count - 24]
    hal.queue().dispatch(axpy, bindings=[x, x, end], constants=CONSTANTS, grid=GRID)
    np.testing.assert_array_equal(end.numpy(), 3 * ramp())


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (hal.Export("other", 3, 2), "no compute entry point 'other'; it has 'main'"),
        (hal.Export("main", 2, 2), "takes 3 bindings, but its export says 2"),
        (hal.Export("main", 4, 2), "takes 3 bindings, but its export says 4"),
        (hal.Export("main", 3, 1), "takes 2 32-bit constants, but its export says 1"),
        (hal.Export("main", 3, 2, (32, 1, 1)), r"has groups of \(64, 1, 1\)"),
    ],
)
def test_an_export_that_the_module_contradicts_is_refused(device, build_shader, export, message):
    with pytest.raises(hal.InvalidExecutableError, match=message):
        device.load(build_shader("axpy.comp"), exports=[export])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"SHARED": 1 << 20}, "4194304 bytes of shared memory"),
        ({"BINDING": 5000}, "5000 as a binding number"),
        ({"ITEMS": "1024, local_size_y = 64"}, "65536 items in a group"),
    ],
)
def test_a_module_past_a_limit_is_refused(device, build_shader, sizes, message):
    defines = [
        f"-D{name}={size}"
        for name, size in {"ITEMS": 1, "BINDING": 0, "SHARED": 1, **sizes}.items()
    ]
    with pytest.raises(hal.InvalidExecutableError, match=message):
        device.load(build_shader("sized.comp", *defines))


@pytest.mark.parametrize(
    ("position", "word", "message"),
    [(1, 0x00010900, r"is SPIR-V 1\.9"), (6, 2, "needs Geometry"), (-1, 0, "corrupt")],
)
def test_a_module_for_something_else_is_refused(
    device, build_shader, tmp_path, position, word, message
):
    words = np.fromfile(build_shader("axpy.comp"), "uint32")
    words[position] = word
    words.tofile(tmp_path / "changed.spv")
    with pytest.raises(hal.InvalidExecutableError, match=message):
        device.load(tmp_path / "changed.spv")


def test_images_are_refused_by_name(device, build_shader):
    with pytest.raises(hal.UnsupportedError, match="image"):
        device.load(build_shader("image.comp"))
