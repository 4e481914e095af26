"""What the plugin assumes of NVIDIA's bindings. On a GPU, the conformance suite runs the calls."""

import sys

import pytest

import halden as hal
from halden_cuda import libraries


def test_the_constants_are_nvidias():
    cublas, cufft, cusolver = (
        pytest.importorskip(f"nvmath.bindings.{name}") for name in ("cublas", "cufft", "cusolver")
    )
    from cuda.bindings.runtime import cudaDataType

    enums = {
        "OP_": cublas.Operation, "FILL_MODE_": cublas.FillMode, "SIDE_": cublas.SideMode,
        "ATOMICS_": cublas.AtomicsMode, "GEMM_": cublas.GemmAlgo, "EIG_MODE_": cusolver.EigMode,
    }  # fmt: skip
    known = {
        start + name: value
        for start, enum in enums.items()
        for name, value in enum.__members__.items()
    }
    for enum in cublas.ComputeType, cublas.Math, cufft.Type, cudaDataType:
        known |= {name.removeprefix("CUDA_"): value for name, value in enum.__members__.items()}
    assert {name: int(known[name]) for name in libraries.CONSTANTS} == libraries.CONSTANTS


def test_without_the_bindings_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cufft", None)
    with pytest.raises(hal.DriverUnavailableError, match=r"nvmath.*extra 'cuda-libraries'"):
        libraries.Nvmath("cufft", "cufft")
