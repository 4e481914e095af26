"""AMD's math libraries cannot run on the rig, so a fake stands behind their real bindings."""

import re
import sys
from pathlib import Path

import pytest

import halden as hal

ENV = {"PYTHONPATH": Path(__file__).parent}


def test_without_them_info_says_what_is_missing(device):
    driver = next(driver for driver in hal.drivers() if driver.name == "hip")
    assert list(driver.missing_libraries) == ["hipblas", "hipfft", "hipsolver"]
    assert "libhipfft.so.0" in driver.missing_libraries["hipfft"]
    assert (device.libraries("matmul"), device.libraries("solve")) == ((), ("lapack",))


@pytest.mark.timeout(300)
def test_every_call_fits_amds_declarations(run_command):
    check = sys.executable, "-m", "halden", "check", "hip:1", "-q", "-p", "fake_libraries"
    done = run_command(*check, "-k", "test_libraries and not none", env=ENV, timeout=280)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) == 13


def test_the_array_library_reaches_them(run_child):
    source = """
        import fake_libraries
        import numpy as np
        import halden as hal
        import halden.numpy as xp
        from halden.testing.trace_file import TraceFile

        a = np.random.default_rng(0).random((2, 40, 40)) + 1j * np.eye(40)
        x = hal.array(a, device="hip")
        with hal.trace("trace.json") as trace:
            np.testing.assert_allclose(xp.fft.fft(x @ x, axis=1).numpy(), np.fft.fft(a @ a, axis=1))
            np.testing.assert_allclose(xp.linalg.det(x[0]).numpy(), np.linalg.det(a[0]))
        a[1, 2, 3] = np.inf
        inverses = xp.linalg.inv(hal.array(a, device="hip")).numpy()
        assert np.isnan(inverses).all((1, 2)).tolist() == [False, True]
        print(*(each.name for each in TraceFile(trace.path).find(category="library")))
        print(next(each for each in hal.drivers() if each.name == "hip").libraries["hipblas"])
    """
    ran, found = run_child(source, env=ENV).stdout.splitlines()
    assert ran == "hipblas.matmul hipfft.fft hipsolver.lu"
    assert re.fullmatch(r"3\.1 at /.*/libhipblas\.so\.3\.1", found)
