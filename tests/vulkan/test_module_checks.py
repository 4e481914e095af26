"""Reading other people's SPIR-V, well formed or not."""

import array
import random
import struct

import pytest

import halden as hal
from halden_vulkan.spirv.parser import MAX_BYTES, parse
from halden_vulkan.spirv.reflection import Buffer, Extent, Reflection

SHADERS = [
    ("axpy.comp",),
    ("group_sums.comp",),
    ("group_sums.comp", "-Os", "--target-env", "vulkan1.2"),
    ("multiply_any_length.mlir",),
]


def reflect(data):
    module = Reflection(data)
    return [module.entry_point(name) for name in module.names]


def damage(data, rng):
    """The module with one fault, of the kinds that get furthest into a reader."""
    words = array.array("I", data)
    at, other = rng.randrange(5, len(words)), rng.randrange(5, len(words))
    match rng.randrange(5):
        case 0:
            words[at] ^= 1 << rng.randrange(32)
        case 1:
            words[at] = rng.randrange(words[3])
        case 2:
            words[at] = words[other]
        case 3:
            words[at] = rng.choice([0, 1, 0x7FFFFFFF, 0xFFFFFFFF, rng.getrandbits(32)])
        case _:
            starts = [each.position for each in parse(data).instructions]
            start = rng.choice(starts)
            moved = words[start : start + (words[start] >> 16)]
            if rng.random() < 0.5:
                del words[start : start + len(moved)]
            else:
                words[(to := rng.choice(starts)) : to] = moved
    return words.tobytes()


def test_an_entry_point_describes_itself(build_shader):
    (entry,) = reflect(build_shader("group_sums.comp").read_bytes())
    assert entry.buffers == (
        Buffer(0, 3, uniform=False, access="read"),
        Buffer(1, 0, uniform=True, access="read"),
        Buffer(1, 1, uniform=False, access="read_write"),
    )
    assert entry.group == (Extent(32, constant=7), Extent(1), Extent(1))
    assert (entry.name, entry.constant_bytes, entry.shared_bytes) == ("main", 0, 512)


@pytest.mark.parametrize(
    "options",
    [("-g",), ("-gV",), ("-Os",), ("--target-env", "vulkan1.1"), ("--target-env", "vulkan1.3")],
)
def test_every_flavour_of_glslang_output_is_read(build_shader, options):
    (entry,) = reflect(build_shader("axpy.comp", *options).read_bytes())
    assert [each.access for each in entry.buffers] == ["read", "read", "write"]
    assert (entry.constant_bytes, entry.group[0].size) == (8, 64)


def test_a_module_in_the_other_byte_order_is_read(build_shader):
    data = build_shader("axpy.comp").read_bytes()
    swapped = array.array("I", data)
    swapped.byteswap()
    assert parse(swapped.tobytes()).code == data


@pytest.mark.parametrize("data", [b"", b"\x7fELF" + bytes(60), b".version 8.0\n"], ids=len)
def test_another_format_is_named_as_not_spirv(data):
    with pytest.raises(hal.InvalidExecutableError, match="not SPIR-V"):
        reflect(data)


def test_an_oversized_module_is_refused_unread(build_shader):
    data = build_shader("axpy.comp").read_bytes()
    with pytest.raises(hal.InvalidExecutableError, match=f"the limit is {MAX_BYTES:,}"):
        reflect(data.ljust(MAX_BYTES + 4, b"\0"))
    with pytest.raises(hal.InvalidExecutableError, match="header"):
        reflect(data[:12] + struct.pack("=I", 1 << 30) + data[16:])


def test_every_truncation_is_refused(build_shader):
    data = build_shader("group_sums.comp").read_bytes()
    ends = {4 * each.position for each in parse(data).instructions}
    for end in sorted(ends | set(range(0, len(data), 37))):
        with pytest.raises(hal.InvalidExecutableError):
            reflect(data[:end])


@pytest.mark.parametrize("shader", SHADERS, ids=" ".join)
def test_a_damaged_module_is_read_or_refused_and_nothing_else(build_shader, shader):
    data, rng, refused = build_shader(*shader).read_bytes(), random.Random(repr(shader)), 0
    for _ in range(400):
        try:
            reflect(damage(data, rng))
        except (hal.InvalidExecutableError, hal.UnsupportedError):
            refused += 1
    assert 200 < refused < 400


def test_damaged_modules_that_pass_our_own_checks_do_not_crash_the_driver(
    build_shader, lavapipe, run_child, tmp_path
):
    rng = random.Random(1)
    for index in range(400):
        data = build_shader(*SHADERS[index % len(SHADERS)]).read_bytes()
        (tmp_path / f"{index:03}.spv").write_bytes(damage(data, rng))
    done = run_child(
        """
        import pathlib
        import halden as hal

        for path in sorted(pathlib.Path().glob("*.spv")):
            print(path, flush=True)
            try:
                hal.device("vulkan").load(path)
                print("loaded")
            except (hal.InvalidExecutableError, hal.UnsupportedError):
                print("refused")
        """,
        env={**lavapipe, "PATH": ""},
    )
    assert done.stdout.count("loaded") > 20
    assert done.stdout.count("refused") > 200
