"""The extra `cuda12`, with its oldest NVRTC, ahead of the packages for CUDA 13 on the path."""

import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the stubs are Linux libraries"),
    pytest.mark.timeout(600),
]


def test_discovery_and_compiling_work_with_cuda_12(compiler, run_command, tmp_path):
    packages = ["cuda-bindings==12.9.4", "nvidia-cuda-nvrtc-cu12==12.4.127"]
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path]
    run_command(sys.executable, "-m", "uv", *install, *packages, timeout=300)
    env = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}
    version = "from halden_cuda import nvrtc; print(nvrtc.load().version)"
    assert run_command(sys.executable, "-c", version, env=env).stdout == "(12, 4)\n"

    files = [HERE / f"test_{part}.py" for part in ("discovery", "compile", "binaries")]
    # This NVRTC has no quick mode, so it gets the one batch with the most kinds of code. Nor are
    # the tests repeated in which it plays no part.
    chosen = "not (conformance_kernels or examples or iree or damage or linear or loader) or groups"
    pytest_ = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    run_command(*pytest_, *files, "-k", chosen, env=env, timeout=280)
