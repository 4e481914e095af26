"""A bundle's code is compiled with the kernel's `fast_math`."""

import numpy as np

import halden as hal

SOURCE = """
import halden as hal


@hal.kernel(fast_math=True)
def thirds(x):
    x[hal.global_id(0)] /= 3
"""


def test_a_bundled_kernel_keeps_fast_math(halden, tmp_path):
    (tmp_path / "fast_thirds.py").write_text(SOURCE)
    code, text = halden("compile", "fast_thirds.py", "-kthirds(float32[:])", "-tmock")
    assert code == 0, text
    values = np.arange(20, dtype="float32")
    with hal.use(hal.device("mock").queue()):
        x = hal.array(values)
        hal.device().load(tmp_path / "fast_thirds.halden")["thirds"](x, over=len(x))
        np.testing.assert_array_equal(x.numpy(), values * np.float32(1 / 3))
        assert (x.numpy() != values / 3).any()
