"""The rules for a plugin's source and its compiler, tested without the core in between."""

import ast
import inspect
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import halden as hal
from halden.backend import Launch
from halden.testing.conformance.workloads import affine, ints
from halden.testing.direct import kernel_ir

IMPORT = re.compile(
    r"^ *((?:from|import) (?:halden|atexit)\b(?:[^(\n]*\([^)]*\)|.*))", re.MULTILINE
)
FORBIDDEN = re.compile(r"(atexit|halden\.(compiler|runtime))\b")


def imported_names(source):
    for statement in IMPORT.findall(source):
        try:
            node = ast.parse(statement).body[0]
        except SyntaxError:
            continue  # It is a line of a docstring.
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)


def test_the_plugin_imports_no_private_part_of_halden_and_no_exit_handler(direct):
    home = type(direct.driver).__module__
    # The backends that ship inside halden have one folder of it.
    package = home.rpartition(".")[0] if home.startswith("halden.") else home.partition(".")[0]
    found = []
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}.") and getattr(module, "__file__", None):
            source = inspect.getsource(module) if module.__file__.endswith(".py") else ""
            found += [(name, each) for each in imported_names(source) if FORBIDDEN.match(each)]
    assert found == []


@pytest.mark.each_command_buffer
def test_no_object_has_a_finalizer(direct):
    stream, block = direct.stream(), direct.allocate(256)
    function, array = direct.kernel(affine, ints(), ints(), 1, 1), (block.address, 64)
    launch = Launch(function, (direct.status, 1, *array, *array, 1, 1))
    commands, _ = direct.command_buffer(stream, launch)
    objects = direct.driver, direct.native, direct.allocator, stream.native, stream.record()
    assert [each for each in (*objects, function, commands) if hasattr(each, "__del__")] == []


def test_an_unknown_target_is_refused(device, direct):
    assert direct.native.runs(device.info.target) > 0
    assert direct.native.runs("nonesuch") == 0
    with pytest.raises(hal.UnsupportedError):
        direct.driver.compile(kernel_ir(affine, ints(), ints(), 1, 1), "nonesuch")


def test_the_source_is_text_and_the_toolchain_does_not_change(device, direct):
    source = direct.driver.source(kernel_ir(affine, ints(), ints(), 1, 1), device.info.target)
    assert isinstance(source, str)
    assert source.strip()
    assert isinstance(direct.driver.toolchain(), str)
    assert direct.driver.toolchain() == direct.driver.toolchain()


def test_compiles_may_overlap_and_their_binaries_can_be_stored(device, direct):
    @hal.kernel
    def other(dst, src, scale, offset):
        dst[hal.global_id(0)] = scale - offset

    kernels = [kernel_ir(each, ints(), ints(), 1, 1) for each in (other, affine)]
    with ThreadPoolExecutor(2) as pool:
        binaries = list(pool.map(direct.driver.compile, kernels, [device.info.target] * 2))
    stream, block = direct.stream(), direct.allocate(256)
    words = direct.status, 64, block.address, 64, block.address, 64, 7, 2
    for kernel, binary in zip(kernels, binaries, strict=True):
        stream.execute(Launch(direct.load_stored(binary, kernel.info), words))
    stream.finish()
    assert direct.read(block, 256) == struct.pack("=i", (7 - 2) * 7 + 2) * 64
