"""Kernels on a device that does not declare float64: what runs, and what is refused."""

import math
import sys

import attrs
import numpy as np
import pytest

import halden as hal
from halden import cli
from halden.testing import random_kernels
from halden.testing.conformance import test_kernel_floats as conformance
from halden.testing.conformance.kernel_oracle import agrees, in_python, run
from halden.testing.mock import MockDriver

Y, K = np.array([0.1, 2, 3e-39, 7], "float32"), np.array([3, -1, 2**30 + 1, 0], "int32")


@pytest.fixture
def plain(new_mock, monkeypatch):
    """A mock without float64, made current."""
    describe = MockDriver.describe

    def without_float64(self, ordinal):
        info = describe(self, ordinal)
        # The listed devices may be described now, and other tests share those.
        hidden = {hal.Feature.FLOAT64} if ordinal > 1 else set()
        return attrs.evolve(info, features=info.features - hidden)

    with monkeypatch.context() as patch:
        patch.setattr(MockDriver, "describe", without_float64)
        device = new_mock()
    with hal.use(device):
        yield device


@pytest.fixture
def kernel_of(define):
    def make(*lines):
        body = "\n    ".join(["i = hal.global_id(0)", *lines])
        return define(f"def f(y, k, a, n, d, wide):\n    {body}")

    return make


ARGS = Y, K, 0.3, 7, np.float64(0.7), np.ones(4)


@pytest.mark.parametrize(
    "lines",
    [
        ["y[i] = 0.5 * a * y[i]"],
        ["y[i] = (i / n) ** 2"],
        ["y[i] = 0.5 * float(d) * y[i] + float(d) / n"],
        ["y[i] = round(i / n * 100) / 100 + np.where(y[i] > 1, np.float32(1), 0.0)"],
        ["y[i] = math.sqrt(y[i]) + y[i] ** 0.5"],
        ["y[i] = a * 1e-320 * 1e300 * 1e20"],
        ["y[i] = float(y[i]) * 1e30"],
        ["y[i] = -a * i // 0.2"],
        ["y[i] = np.float16(i * a)"],
        ["k[i] = round(a * i * 5) + (k[i] < 2**30 + 0.5)"],
        ["y[i] = np.float32(d) * y[i] + np.float32(i / n) + len(wide)"],
        ["y[i] = np.float32(np.sqrt(2)) * np.float32(k[i])"],
        ["unused = wide[i] * k[i]", "y[i] = i / n"],
        ["y[i] = a * i if i % 2 else k[i]"],
        ["p, q = a, 1.0", "for _ in range(i): p, q = q, p - q", "y[i] = p"],
        [
            "for j in range(3):",
            "  if j: y[i] += last",
            "  if j != i: last = j * a",
            "  else: last = a",
        ],
        ["s = a", "for j in range(n):", "  s *= 1.1", "  if j == i: break", "  s = -s", "y[i] = s"],
    ],
    ids="; ".join,
)
def test_python_floats_agree_with_python_and_leave_no_float64_operation(plain, kernel_of, lines):
    function = kernel_of(*lines)
    agrees(function, *ARGS, over=4)
    source = hal.kernel(function).source(*ARGS, over=4)
    assert "float64" not in source.split("\nbody:\n")[1]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("y[i] = wide[i]", "wide[i]"),
        ("wide[i] = 1.0", "wide[i]"),
        ("hal.atomic_add(wide, 0, 1)", "hal.atomic_add(wide, 0, 1)"),
        ("for v in wide: y[i] = v", "for v in wide"),
        ("v = hal.local(2, float); v[:] = a; y[i] = v[i]", "v[:]"),
        ("y[i] = d * y[i]", "d * y[i]"),
        ("y[i] = np.float32(d) * y[i] + d * y[i]", "d * y[i]"),
        ("for v in y: y[i] = np.float32(a); a += v * np.sqrt(2)", "v * np.sqrt(2)"),
        ("y[i] = a * a + np.float64(y[i]) / 3", "np.float64(y[i])"),
        ("y[i] = k[i] * y[i]", "k[i] * y[i]"),
        ("y[i] = k[i] / 3", "k[i] / 3"),
        ("y[i] *= np.sqrt(2)", "y[i] *= np.sqrt(2)"),
        ("y[i] = np.sin(i / n)", "np.sin(i / n)"),
        ("y[i] = np.where(i, a, 0.1)", "np.where(i, a, 0.1)"),
        ("y[i] = math.gamma(i + a)", "math.gamma(i + a)"),
        ("y[i] = hal.subgroup_add(i * a)", "hal.subgroup_add(i * a)"),
        ("y[i] = hal.hostcall(abs, a, returns=float)", "hal.hostcall(abs, a, returns=float)"),
    ],
)
def test_what_needs_float64_is_refused_with_its_line_and_the_cure(plain, kernel_of, line, shown):
    with pytest.raises(hal.UnsupportedError) as raised:
        run(kernel_of(line), *ARGS, groups=1, group_size=2)
    first, *_, hint = str(raised.value).splitlines()
    assert first.startswith(f"the kernel 'f' needs 'float64', which {plain.uri} lacks: `{shown}` ")
    assert hint.startswith("hint: ")
    assert "np.float32" in hint
    assert [frame.line for frame in raised.value.frames] == [3]


@pytest.mark.parametrize(
    "line",
    [
        "y[i] = np.float32(math.gamma(np.float32(i + a)))",
        "y[i] = hal.subgroup_add(np.float32(i * a))",
        "y[i] = np.sin(np.float32(i / n))",
        "y[i] = hal.subgroup_shuffle(i * a, 1) - a",
        "while a % 1 < 0.7: hal.barrier(); a += 0.25; y[i] += 1",
        "y[i] = (i / n) ** a + math.log(i + a)",
    ],
)
def test_the_cures_and_the_common_functions_run(plain, kernel_of, line):
    found, wanted = (
        how(kernel_of(line), *ARGS, groups=1, group_size=4) for how in (run, in_python)
    )
    np.testing.assert_allclose(found[0], wanted[0], rtol=1e-6)


def test_the_conformance_cases_pass(plain, capsys):
    conformance.test_python_floats_keep_the_digits_and_range_that_float32_lacks(plain, capsys)
    conformance.test_functions_of_python_floats_are_more_accurate_than_float32(plain)
    conformance.test_an_error_shows_a_python_float_in_full(plain)
    conformance.test_an_np_float64_runs_or_is_refused_at_its_line(plain)


def test_narrow_random_numbers_need_no_float64(plain):
    def draw(out, seed):
        rng = hal.Random(seed)
        for k in range(len(out)):
            out[k] = rng.standard_normal(np.float32) if k else rng.random(np.float16)

    args = np.zeros(4, "float32"), 3
    np.testing.assert_allclose(run(draw, *args, over=1), in_python(draw, *args, over=1), atol=1e-5)


def test_random_kernels_agree_with_python(plain, capsys):
    status = random_kernels.main([f"--device={plain.uri}", "--seed=1", "--count=4"])
    report = f"4 of 4 kernels agree with Python on {plain.uri}\n"
    assert (capsys.readouterr().out, status) == (report, 0)


def test_the_last_bit_of_a_python_float_shows_in_a_random_kernel():
    pieces = random_kernels.make_case(1, float64=False).function.__globals__["pieces"]
    values = math.pi, math.nextafter(math.pi, 4)
    assert len({np.array(pieces(value), "float32").tobytes() for value in values}) == 2


def test_devices_with_one_target_do_not_share_code_through_the_cache(
    plain, new_mock, kernel_of, monkeypatch
):
    function, binaries = kernel_of("y[i] = i / n * 0.123"), []
    for device in (new_mock(), plain):

        def load(binary, info, load=device.backend.load_kernel):
            binaries.append(binary.code)
            return load(binary, info)

        monkeypatch.setattr(device.backend, "load_kernel", load)
        with hal.use(device):
            agrees(function, *ARGS, over=4)
    assert [b'["Binary","div"' in code for code in binaries] == [True, False]


RAMP = """
import halden as hal

@hal.kernel
def ramp(y, n):
    i = hal.global_id(0)
    y[i] = i / n
"""


@pytest.fixture
def bundle_for(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def build(target):
        source, out = tmp_path / "ramps.py", tmp_path / "ramps.halden"
        source.write_text(RAMP)
        kernels = ["-k", "ramp(float32[:], int)", "-k", "ramp(float64[:], int)"]
        assert cli.main(["compile", str(source), *kernels, "-t", target, "-o", str(out)]) == 0
        return out

    return build


def test_a_bundle_runs_without_float64_if_it_was_compiled_for_that(plain, bundle_for, monkeypatch):
    y = hal.zeros(4, "float32")
    with pytest.raises(hal.UnsupportedError, match=r"needs 'float64'.*--target mock"):
        plain.load(bundle_for("mock"))["ramp"](y, 3, over=4)
    monkeypatch.setattr(MockDriver, "assumes_float64", lambda self, target: False)
    ramp = plain.load(bundle_for("mock"))["ramp"]
    ramp(y, 3, over=4)
    assert y.numpy().tolist() == np.float32([0, 1 / 3, 2 / 3, 1]).tolist()
    with pytest.raises(hal.UnsupportedError, match=r"needs 'float64'.*np\.float32"):
        ramp(hal.zeros(4, "float64"), 3, over=4)


def test_a_driver_need_only_list_its_devices_for_a_bundle_to_suit_them(run_child, tmp_path):
    (tmp_path / "ramps.py").write_text(RAMP)
    child = run_child("""
        import attrs
        import halden as hal
        from halden import cli
        from halden.testing.mock import MockDriver

        describe = MockDriver.describe
        MockDriver.describe = lambda *args: attrs.evolve(describe(*args), features=frozenset())
        cli.main(["compile", "ramps.py", "-k", "ramp(float32[:], int)", "-t", "mock:evaluator"])
        with hal.use("mock"):
            y = hal.zeros(2, "float32")
            hal.device().load("ramps.halden")["ramp"](y, 4, over=2)
            print(y.numpy().tolist())
    """)
    assert child.stdout.endswith("[0.0, 0.25]\n")
