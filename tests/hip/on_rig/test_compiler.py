"""hiprtc, and the source that it is given."""

import sys

import pytest

import halden as hal
from halden_hip import hiprtc


def test_errors_carry_the_compilers_log(device):
    with pytest.raises(hal.CompileError, match="undeclared identifier 'missing'") as caught:
        device.compile("\n__global__ void k(int* p) { *p = missing; }")
    assert "source.hip:2:" in caught.value.log


@pytest.mark.parametrize("target", ["gfx950", "gfx1250", "gfx803", "gfx90a:xnack+", "sm_90", ""])
def test_unknown_targets_never_reach_hiprtc(rig, target):
    before = rig.compilations()
    with pytest.raises(hal.UnsupportedError, match="gfx90a"):
        hiprtc.load().compile("", target)
    assert rig.compilations() == before


@pytest.mark.parametrize("option", ["--offload-arch=gfx950", "--gpu-architecture=gfx950", "-D\0"])
def test_options_cannot_change_the_target_or_end_early(device, option):
    with pytest.raises(ValueError):
        device.compile("", options=[option])


def test_option_that_would_make_llvm_exit_is_an_error(device):
    with pytest.raises(hal.CompileError, match="Unknown command line argument '-no-such-option'"):
        device.compile("", options=["-mllvm", "-no-such-option"])


def test_kernels_compile_where_hiprtc_insists_on_its_header(device, monkeypatch):
    @hal.kernel
    def count(total):
        tile = hal.shared(1, "int32")
        tile[0] = 1
        hal.barrier()
        hal.atomic_add(total, 0, tile[0])

    monkeypatch.setattr(hiprtc, "_NO_HEADER", "--an-option-that-was-removed")
    total = hal.zeros(1, "int32")
    count(total, groups=2, group_size=8)
    assert total.numpy()[0] == 16


def test_cached_kernel_runs_in_another_process_with_no_compiler(run_child, run_command, tmp_path):
    source = """
        import ctypes, os
        import halden as hal

        @hal.kernel
        def square(y):
            y[hal.global_id(0)] = hal.global_id(0) ** 2

        y = hal.zeros(4, "int64", device="hip:0")
        with hal.use("hip:0"):
            square(y, over=4)
        compiler = ctypes.CDLL(os.environ["HIP_RIG"] + "/lib/libhiprtc.so.6")
        print(y.numpy(), compiler.rig_compilations() > 0)
    """
    assert run_child(source).stdout == "[0 1 4 9] True\n"
    again = run_command(sys.executable, tmp_path / "child_0.py")
    assert again.stdout == "[0 1 4 9] False\n"
