"""Reading code objects, with those of IREE's compiler as the input."""

import struct

import pytest

import halden as hal
from halden_hip import code_object

NAME = "mul_dispatch_0_elementwise_D_f32"


def bundle(**images):
    """What `hipcc --genco` writes: an empty entry for the host, then one for each GPU."""
    entries = {"host-x86_64-unknown-linux-gnu-": b""}
    entries |= {f"hipv4-amdgcn-amd-amdhsa--{name}": image for name, image in images.items()}
    table, body = b"", b""
    start = 32 + sum(24 + len(name) for name in entries)
    for name, image in entries.items():
        table += struct.pack("<3Q", start + len(body), len(image), len(name)) + name.encode()
        body += image
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries)) + table + body


def patched(data, old, new):
    assert old in data
    return data.replace(old, new, 1)


@pytest.mark.parametrize(("target", "items"), [("gfx90a", 64), ("gfx1100", 32)])
def test_layout_has_the_callers_arguments_and_no_hidden_ones(iree_hsaco, target, items):
    (name, layout), *others = code_object.read(iree_hsaco(target), target).layouts.items()
    assert (name, others) == (NAME, [])
    assert layout.parameters == ((0, 8), (8, 8), (16, 8), (24, 4), (28, 4), (32, 4), (36, 4))
    assert layout.pointers == 3
    assert (layout.group_size, layout.exact_group_size) == ((items, 1, 1), True)
    assert layout.alignment == 16


def test_wrong_architecture_names_both(iree_hsaco):
    with pytest.raises(hal.InvalidExecutableError, match=r"for gfx90a, but the device is gfx942"):
        code_object.read(iree_hsaco("gfx90a"), "gfx942")


def test_offload_bundle_gives_the_image_for_the_device(iree_hsaco):
    images = {target: iree_hsaco(target) for target in ("gfx90a", "gfx1100")}
    data = bundle(**images)
    for target, image in images.items():
        assert code_object.read(data, target).image == image
    with pytest.raises(hal.InvalidExecutableError, match=r"gfx90a, gfx1100, but .* gfx1201"):
        code_object.read(data, "gfx1201")


def test_every_truncation_is_refused(iree_hsaco):
    image = iree_hsaco("gfx90a")
    for data in (image, bundle(gfx90a=image)):
        for length in range(len(data)):
            with pytest.raises(hal.InvalidExecutableError):
                code_object.read(data[:length], "gfx90a")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"\x7fELF", b"\x7fELG", "starts with"),
        (b"\x7fELF", b"CCOB", "--no-offload-compress"),
        (b"\x03\x00\xe0\x00", b"\x03\x00\x3e\x00", "not a code object for AMD GPUs"),
        (b"\x03\x00\xe0\x00", b"\x01\x00\xe0\x00", "not linked"),
        (b"ELF\x02\x01\x01\x40\x03", b"ELF\x02\x01\x01\x40\x01", "version 3 is too old"),
        (b"AMDGPU\0", b"AMDGPV\0", "0 metadata notes"),
        (b"\0.strtab\0", b"\0.strtaX\0", "stripped"),
        (b"\xa7.offset\x08", b"\xa7.offset\x04", "misplaced"),
        (b"\xa8by_value", b"\xa8by_image", "kind 'by_image'"),
        (b"fixed_size\x00", b"fixed_size\x10", "disagrees with the metadata"),
        (b"f32.kd", b"f33.kd", "no kernel descriptor"),
    ],
)
def test_errors_name_the_fault(iree_hsaco, old, new, message):
    with pytest.raises(hal.InvalidExecutableError, match=message):
        code_object.read(patched(iree_hsaco("gfx90a"), old, new), "gfx90a")


def test_oversized_input_is_refused_unread():
    with pytest.raises(hal.InvalidExecutableError, match="over the limit"):
        code_object.read(bytes(code_object.MOST_BYTES + 1), "gfx90a")


@pytest.mark.parametrize("wrap", [bytes, lambda image: bundle(gfx90a=image)], ids=["elf", "bundle"])
def test_mutants_are_read_or_refused(iree_hsaco, mutants, wrap):
    refused = 0
    for data in mutants(wrap(iree_hsaco("gfx90a")), 3000, seed=1):
        try:
            code_object.read(data, "gfx90a")
        except hal.InvalidExecutableError:
            refused += 1
    # A change to the machine code, which is much of the file, cannot be noticed.
    assert 1000 < refused < 2500
