"""The examples check their own results, so running them on a device tests both."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy
from PIL import Image

import halden as hal

EXAMPLES = Path(__file__).parents[1] / "examples"
#: Sizes that leave a partial last group, and need more than one pass where there are passes.
SIZES = {
    "heat": 67,
    "reduction": 9001,
    "prefix_sum": 1001,
    "histogram": 20_001,
    "matmul": 101,
    "attention": 70,
    "nbody": 45,
    "mandelbrot": 61,
}
#: The examples of the array library. Each compiles for seconds, so tests keep to these sizes.
ARRAY_OPTIONS = {
    "conjugate_gradients": ["--size=17"],
    "molecular_dynamics": ["--size=500", "--steps=7"],
    "option_pricing": ["--size=1001"],
}
RAMP = np.arange(12).reshape(3, 4) * 20


@pytest.fixture(scope="module")
def modules():
    """Each example, loaded once so that its kernels are compiled once."""
    loaded = {}
    for name in (*SIZES, *ARRAY_OPTIONS):
        spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
        loaded[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded[name])
    return loaded


@pytest.fixture
def run(modules, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, args)])
        modules[name].main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def heat(run):
    """The temperatures that heat.py ends with."""

    def heat(*args, steps=0):
        run("heat", "--device=cpu", f"--steps={steps}", "--save=out.npy", *args)
        result = np.load("out.npy")
        with Image.open("heat.png") as picture:
            assert picture.size == result.shape[::-1]
        return result

    return heat


@pytest.fixture
def refusal(heat, capsys):
    def refusal(*args):
        with pytest.raises(SystemExit) as stop:
            heat(*args)
        assert stop.value.code
        assert not Path("heat.png").exists()
        return f"{stop.value.code} {capsys.readouterr().err}"

    return refusal


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("driver", sorted({"cpu", *(driver.name for driver in hal.drivers())}))
def test_each_example_agrees_with_numpy(run, require_driver, driver, name):
    require_driver(driver)
    steps = ["--steps=7"] if name == "heat" else []
    assert "with NumPy" in run(name, f"--device={driver}", f"--size={SIZES[name]}", *steps)


@pytest.mark.parametrize("name", SIZES)
def test_each_example_takes_the_smallest_size(run, name):
    assert "with NumPy" in run(name, "--device=cpu", "--size=1")


@pytest.mark.parametrize("name", ARRAY_OPTIONS)
def test_each_array_example_passes_its_checks(run, name):
    assert " agree" in run(name, "--device=cpu", *ARRAY_OPTIONS[name])


@pytest.mark.parametrize(
    ("driver", "name"),
    # CI compiles for Vulkan, and has time only for the example with the most kinds of kernel.
    [("vulkan", "molecular_dynamics"), *(("cuda", name) for name in ARRAY_OPTIONS)],
)
def test_array_examples_on_other_devices(run, require_driver, driver, name):
    require_driver(driver)
    assert " agree" in run(name, f"--device={driver}", *ARRAY_OPTIONS[name])


@pytest.mark.parametrize(
    ("name", "part", "wrong", "message"),
    [
        ("conjugate_gradients", "conductivity", lambda x, y: 1 + x + y, "exact solution"),
        ("molecular_dynamics", "kick", lambda atoms: atoms.velocity, "not conserved"),
        ("option_pricing", "formulas", lambda: (13.0, 5.6, 6.0), "standard errors"),
    ],
)
def test_an_array_example_fails_if_it_is_wrong(
    run, modules, monkeypatch, name, part, wrong, message
):
    monkeypatch.setattr(modules[name], part, wrong)
    with pytest.raises(SystemExit, match=message):
        run(name, "--device=cpu", *ARRAY_OPTIONS[name])


def test_conjugate_gradients_agrees_with_scipy(modules):
    example, random, size = modules["conjugate_gradients"], np.random.default_rng(0), 17**2
    factor = scipy.sparse.random_array((size, size), density=0.01, rng=random)
    scale = scipy.sparse.diags_array(10 ** random.uniform(-1, 1, size))
    matrix = (
        (scale @ (factor @ factor.T + scipy.sparse.eye_array(size)) @ scale).tocsr().astype("f4")
    )
    b = random.standard_normal(size, "float32")
    with hal.use("cpu"):
        csr = example.CSR(*map(hal.array, (matrix.indptr, matrix.indices, matrix.data)))
        diagonal = hal.array(matrix.diagonal())
        x, iterations = example.solve(csr, diagonal, hal.array(b))
        zero, _ = example.solve(csr, diagonal, hal.array(0 * b))
    wanted = scipy.sparse.linalg.spsolve(matrix.astype(float), b)
    np.testing.assert_allclose(x.numpy(), wanted, atol=1e-5 * abs(wanted).max())
    assert iterations <= 50  # Without the preconditioner, it takes hundreds.
    assert not zero.numpy().any()


@pytest.mark.parametrize("count", [108, 500])
def test_molecular_dynamics_agrees_with_scipy(modules, count):
    """With two cells along an edge, the cells on both sides of an atom's own are the same one."""
    example = modules["molecular_dynamics"]
    with hal.use("cpu"):
        atoms, box = example.crystal(count)
        moved = atoms.position.numpy() + np.random.default_rng(0).uniform(-0.2, 0.2, (count, 3))
        atoms = example.with_forces(hal.array((moved + 0.4) % box, "float32"), atoms.velocity, box)
    position = atoms.position.numpy().astype(float)
    i, j = scipy.spatial.cKDTree(position, boxsize=box).query_pairs(2.5, output_type="ndarray").T
    offset = (position[i] - position[j] + box / 2) % box - box / 2
    r = np.linalg.norm(offset, axis=1, keepdims=True)
    push, force = (48 * r**-14 - 24 * r**-8) * offset, np.zeros_like(position)
    np.add.at(force, i, push)
    np.add.at(force, j, -push)
    np.testing.assert_allclose(atoms.force.numpy(), force, rtol=1e-3, atol=1e-2)
    energy = 4 * (r**-12 - r**-6 - 2.5**-12 + 2.5**-6).sum()
    assert atoms.potential.numpy().sum() == pytest.approx(energy, rel=1e-5)


def test_option_formulas_agree_with_scipy(modules):
    """Integrates each payoff over the distribution of a weighted sum of the log prices."""
    *prices, _ = modules["option_pricing"].formulas()
    times = np.arange(1, 53) / 52
    for price, weights in zip(prices, [np.eye(52)[-1], np.full(52, 1 / 52)], strict=True):
        spread = 0.2 * np.sqrt(weights @ np.minimum.outer(times, times) @ weights)
        average = scipy.stats.lognorm(spread, scale=100 * np.exp(0.03 * times @ weights))
        assert price == pytest.approx(np.exp(-0.05) * average.expect(lambda s: s - 100, lb=100))


def test_option_payoffs_agree_with_float64(modules):
    normals = np.random.default_rng(0).standard_normal((52, 1001), "float32")
    with hal.use("cpu"):
        found = modules["option_pricing"].payoffs(hal.array(normals))
    path = 100 * np.exp(0.03 / 52 + 0.2 / 52**0.5 * normals.astype(float)).cumprod(axis=0)
    for payoff, price in zip(
        found, [path[-1], scipy.stats.gmean(path), path.mean(axis=0)], strict=True
    ):
        wanted = np.exp(-0.05) * np.maximum(price - 100, 0)
        np.testing.assert_allclose(payoff.numpy(), wanted, atol=2e-4)


def test_heat_runs_as_a_program(run_command, tmp_path):
    done = run_command(sys.executable, EXAMPLES / "heat.py", "--size=200", cwd=tmp_path)
    assert "GB/s" in done.stdout
    assert "1000/1000" in done.stderr
    with Image.open(tmp_path / "heat.png") as picture:
        assert sum(picture.getpixel((100, 100))) > 500 > 100 > sum(picture.getpixel((0, 0)))


def test_heat_spreads_as_the_equation_says(heat):
    point = np.zeros((61, 81))
    point[30, 40] = 1e3
    np.save("point.npy", point)
    result = heat("point.npy", "--rate=0.1", steps=25)
    assert result.sum() == pytest.approx(1e3, rel=1e-3)
    variance = np.average((np.arange(81) - 40) ** 2, weights=result.sum(axis=0))
    assert variance == pytest.approx(2 * 0.1 * 25, rel=1e-3)


def test_heat_fails_if_the_device_disagrees_with_numpy(refusal, modules, monkeypatch):
    monkeypatch.setattr(modules["heat"], "diffuse_with_numpy", lambda field, *_: field)
    assert "differ from NumPy" in refusal("--size=20")


@pytest.mark.parametrize(
    "array",
    [
        RAMP.astype(">i2"),
        RAMP.astype("float16"),
        RAMP.astype("longdouble"),
        RAMP.astype("uint64") << 50,
        (RAMP - 110).astype("int8"),
        RAMP > 100,
        np.asfortranarray(RAMP),
        RAMP * 1e300,
        RAMP * 1e-300,
        RAMP + 1e12,
        RAMP.reshape(1, 3, 4, 1),
        RAMP.ravel(),
        RAMP[:, :1],
        np.array(7.5),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_heat_reads_any_real_array(heat, array):
    with Path("no suffix").open("wb") as file:
        np.save(file, array)
    result, wanted = heat("no suffix"), array.astype(float)
    np.testing.assert_allclose(result.ravel(), wanted.ravel(), rtol=0, atol=1e-6 * np.ptp(wanted))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("P", "gif"), ("RGB", "bmp"), ("RGBA", "png"), ("CMYK", "tif")],
)
def test_heat_reads_the_brightness_of_an_image(heat, mode, suffix):
    Image.fromarray(RAMP.astype("uint8")).convert(mode).save(f"in.{suffix}")
    np.testing.assert_allclose(heat(f"in.{suffix}"), RAMP, atol=1e-3)


@pytest.mark.parametrize(("dtype", "suffix"), [("<u2", "png"), (">u2", "tif"), ("f4", "tif")])
def test_heat_keeps_the_depth_of_an_image(heat, dtype, suffix):
    Image.fromarray((RAMP * 251).astype(dtype)).save(f"in.{suffix}")
    np.testing.assert_allclose(heat(f"in.{suffix}"), RAMP * 251, atol=0.1)


def test_heat_takes_transparent_pixels_as_cold(heat):
    image = Image.fromarray(np.array([[0, 1]], "uint8"))
    image.putpalette([255, 255, 255, 100, 100, 100])
    image.save("in.png", transparency=0)
    np.testing.assert_allclose(heat("in.png"), [[0, 100]], atol=1e-3)


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_heat_turns_a_photograph_upright(heat, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RAMP.astype("uint8")).save(f"in.{suffix}", exif=exif, lossless=True)
    np.testing.assert_allclose(heat(f"in.{suffix}"), np.rot90(RAMP, -1), atol=1e-3)


def test_heat_asks_what_missing_cells_hold(heat, refusal):
    np.save("in.npy", [[1, 2], [np.nan, np.inf]])
    assert "in 2 of its cells, first at row 1, column 0" in refusal("in.npy")
    np.testing.assert_allclose(heat("in.npy", "--fill=5"), [[1, 2], [5, 5]])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (RAMP * 1j, "complex128"),
        (np.array(["a"]), "real numbers"),
        (np.array([None]), "objects"),
        (np.zeros((2, 3, 4)), "(2, 3, 4)"),
        (np.zeros((0, 4)), "empty"),
        (np.array([-1e308, 1e308]), "span"),
    ],
)
def test_heat_refuses_an_array_that_is_no_field(refusal, array, message):
    np.save("in.npy", array)
    assert message in refusal("in.npy")


def test_heat_refuses_a_damaged_file(refusal):
    noise = np.random.default_rng(0).integers(0, 256, (30, 30), "uint8")
    np.save("whole.npy", noise)
    Image.fromarray(noise).save("whole.png")
    for whole in (Path("whole.npy").read_bytes(), Path("whole.png").read_bytes()):
        for length in (0, 7, 20, 60, 500):
            Path("damaged").write_bytes(whole[:length])
            assert "damaged" in refusal("damaged")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.png"], "No such file"),
        (["heat.png"], "replace the input"),
        (["--output=absent/out.png"], "directory that exists"),
        (["--rate=0.3"], "stable"),
        (["--steps=-1"], "negative"),
        (["--size=4", "--device=absent"], "absent"),
    ],
)
def test_heat_explains_a_bad_option(refusal, args, message):
    assert message in refusal(*args)
