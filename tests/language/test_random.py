"""Random kernels agree with plain Python on the CPU."""

import attrs
import numpy as np
import pytest

import halden as hal
from halden.testing import random_array_programs, random_kernels
from halden.testing.mock import NO_TILES, PLAIN_TILES, SWIZZLED_TILES

BATCH = 20


@pytest.mark.parametrize("first", range(100, 300, BATCH))
def test_random_kernels_agree_with_python(first, capsys):
    status = random_kernels.main(["--device=cpu", f"--seed={first}", f"--count={BATCH}"])
    assert (capsys.readouterr().out, status) == (
        f"{BATCH} of {BATCH} kernels agree with Python on cpu:0\n",
        0,
    )


def test_random_kernels_need_no_ml_dtypes(run_child):
    source = """
        import sys
        sys.modules["ml_dtypes"] = None
        from halden.testing import random_kernels
        print("bfloat16" in random_kernels.TOPICS)
        random_kernels.main(["--device=mock", "--seed=1", "--count=1", "--topic=structured"])
    """
    assert run_child(source).stdout == "False\n1 of 1 kernels agree with Python on mock:0\n"


def test_a_wrong_value_or_a_missing_error_is_noticed():
    case = next(c for c in map(random_kernels.make_case, range(9)) if not c.errors)
    with hal.use("cpu"):
        assert "raised nothing" in random_kernels.disagreement(
            attrs.evolve(case, errors={0: IndexError()})
        )
        case.outputs[0][3, 4] ^= 1
        assert "ints[3, 4]" in random_kernels.disagreement(case)


@pytest.mark.parametrize(
    ("tiles", "first"),
    [(NO_TILES, 0), (PLAIN_TILES, 4), (SWIZZLED_TILES, 8)],
    ids=["none", "plain", "swizzled"],
)
def test_random_kernels_with_arrays_agree_with_numpy(mock, tiles, first):
    mock.backend.tiles = tiles
    assert all(map(random_array_programs.check, range(first, first + 4)))


def test_the_command_takes_arrays_and_notices_a_wrong_value(capsys, monkeypatch):
    command = ["--device=cpu", "--arrays", "--seed=23", "--count=1"]
    assert random_kernels.main(command) == 0
    assert capsys.readouterr().out == "1 of 1 kernels agree with Python on cpu:0\n"
    upload = hal.array
    monkeypatch.setattr(hal, "array", lambda values: upload(np.zeros_like(values)))
    assert random_kernels.main(command) == 1
    assert "but NumPy gives" in capsys.readouterr().out
