"""Fixtures for the CUDA backend: the real compiler, a real GPU if there is one, and binaries."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halden as hal

sys.path.insert(0, str(Path(__file__).parent))

MULTIPLY = """
func.func @mul(%a: tensor<{n}xf32>, %b: tensor<{n}xf32>) -> tensor<{n}xf32> {{
  %0 = arith.mulf %a, %b : tensor<{n}xf32>
  return %0 : tensor<{n}xf32>
}}
"""


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"required in CI: {reason}", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def compiler():
    from halden_cuda import nvrtc

    try:
        return nvrtc.load()
    except hal.DriverUnavailableError as error:
        unavailable(str(error))


@pytest.fixture
def gpu(require_driver):
    require_driver("cuda")
    device = hal.device("cuda")
    with hal.use(device.queue()):
        yield device
        hal.synchronize()


@pytest.fixture(scope="session")
def iree_ptx(tmp_path_factory):
    """`iree_ptx(n)` is IREE's PTX for a product of n float32, where n may be "?".

    HALDEN_TEST_BINARIES names a folder that keeps them, so that a machine with IREE's compiler
    can build them for one without.
    """
    kept = Path(os.environ.get("HALDEN_TEST_BINARIES") or tmp_path_factory.mktemp("binaries"))

    def build(n):
        path = kept / f"mul_{'dynamic' if n == '?' else n}.ptx"
        if not path.exists():
            if importlib.util.find_spec("iree") is None:
                unavailable("iree-base-compiler is not installed")
            folder = tmp_path_factory.mktemp("iree")
            (folder / "mul.mlir").write_text(MULTIPLY.format(n=n))
            command = [sys.executable, "-m", "iree.compiler.tools.scripts.iree_compile", "mul.mlir"]
            command += ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
            command += ["--iree-hal-dump-executable-binaries-to=.", "-o", "mul.vmfb"]
            subprocess.run(command, cwd=folder, check=True, timeout=100)
            (made,) = folder.glob("*.ptx")
            kept.mkdir(parents=True, exist_ok=True)
            path.write_bytes(made.read_bytes())
        return path.read_bytes()

    return build


@pytest.fixture(scope="session")
def make_fatbin():
    """`make_fatbin((architecture, image), ...)` packs cubins and PTX with NVIDIA's own library."""
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvfatbin").abs_path)
    except RuntimeError:
        unavailable("nvidia-nvfatbin is not installed")

    def make(*images, options=()):
        handle, size = ctypes.c_void_p(), ctypes.c_size_t(len(options))
        words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        assert library.nvFatbinCreate(ctypes.byref(handle), words, size) == 0
        for architecture, image in images:
            arguments = handle, image, ctypes.c_size_t(len(image)), b"%d" % architecture, b"image"
            if image.startswith(b"\x7fELF"):
                assert library.nvFatbinAddCubin(*arguments) == 0
            else:
                assert library.nvFatbinAddPTX(*arguments, b"") == 0
        assert library.nvFatbinSize(handle, ctypes.byref(size)) == 0
        packed = ctypes.create_string_buffer(size.value)
        assert library.nvFatbinGet(handle, packed) == 0
        library.nvFatbinDestroy(ctypes.byref(handle))
        return packed.raw

    return make
