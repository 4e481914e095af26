"""The examples, which check themselves against NumPy, compile and run for four architectures."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
SOURCES = {path: path.read_text() for path in sorted(EXAMPLES.glob("*.py"))}
#: Those that run on whichever single device they are given. Those that use the array library are
#: left out, because their dozens of kernels take too long to compile four times.
PORTABLE = [
    path for path, text in SOURCES.items() if '"--device"' in text and "halden.numpy" not in text
]

RUN_ALL = """
    import runpy, sys
    import halden as hal

    device = hal.device("hip:0")
    print(device.info.target, device.limits.subgroup_size)
    for path in sys.argv[1:]:
        steps = ["--steps=7"] if '"--steps"' in open(path).read() else []
        sys.argv = [path, "--device=hip:0", "--size=67", *steps]
        runpy.run_path(path, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("target", "width"), [("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32), ("gfx1201", 32)]
)
def test_examples(run_child, target, width):
    assert EXAMPLES / "heat.py" in PORTABLE
    output = run_child(RUN_ALL, *PORTABLE, env={"HIP_RIG_TARGETS": target}).stdout
    assert output.startswith(f"{target} {width}\n")
    assert output.count("with NumPy") == len(PORTABLE)
