"""From `halden compile` to a call."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import halden as hal
from halden.runtime.api.bundle import layout, notation
from halden.runtime.base import registry

SOURCE = """
import numpy as np

import halden as hal
from bundled_helpers import double


@hal.kernel
def add(out, x, offset=np.int16(3)):
    i, j = hal.global_id(0), hal.global_id(1)
    out[i, j] = double(x[i, j]) + offset


@hal.kernel
def put(out, value):
    out[0] = value


@hal.kernel
def put_all(out, *values):
    out[0] = sum(values)


class Filler:
    @hal.kernel
    def fill(self, out):
        out[0] = 1


fill = Filler().fill


@hal.kernel
def ask(out):
    out[0] = hal.hostcall(input, returns="int64")


@hal.kernel
def broken(out):
    out[0] = {}


if __name__ == "__main__":
    raise SystemExit("the main program ran")
"""
PUT = "put(float64[:], float)"


@pytest.fixture(autouse=True)
def source(tmp_path):
    (tmp_path / "source.py").write_text(SOURCE)
    (tmp_path / "bundled_helpers.py").write_text("def double(x):\n    return 2 * x\n")
    yield
    for name in ("bundled_helpers", "source"):
        sys.modules.pop(name, None)


@pytest.fixture
def build(halden):
    def build(*signatures, targets=("cpu", "mock")):
        options = [*(f"-k{each}" for each in signatures), *(f"-t{each}" for each in targets)]
        code, text = halden("compile", "source.py", *options)
        assert code == 0, text
        return Path("source.halden")

    return build


@pytest.fixture(params=["cpu", "mock"])
def device(request):
    with hal.use(hal.device(request.param).queue()):
        yield hal.device()


@pytest.mark.parametrize("order", ["rows", "strided"])
def test_an_array_may_be_more_regular_than_its_parameter(build, device, order):
    signature = f"add(strided(int32[:, :]), {order}(int32[:, :]), int16, rank=2)"
    add = device.load(build(signature))["add"]
    host = np.arange(48, dtype="int32").reshape(6, 8)
    x = hal.array(host)
    views = [lambda a: a, lambda a: a[1:, :5], lambda a: a[:1], lambda a: a[::2, :1]]
    for view in views + [lambda a: a.T] * (order == "strided"):
        shape = view(host).shape
        called, bound, recorded = outs = [hal.zeros(shape, "int32") for _ in range(3)]
        add(called, view(x), over=shape)
        add.bind(bound, view(x), over=shape)()
        commands = device.command_buffer()
        commands.launch(add, commands.slot(like=recorded), view(x), over=shape)
        commands.finish()
        hal.queue().submit(commands, bindings=[recorded])
        for out in outs:
            np.testing.assert_array_equal(out.numpy(), 2 * view(host) + 3)


def test_a_call_takes_the_overload_that_converts_least(build, device):
    put = device.load(build("put(float64[:], float32)", PUT, "put(int8[:], int)"))["put"]
    out, small = hal.zeros(1, "float64"), hal.zeros(1, "int8")
    # The second round takes the hot path.
    for value, wanted in 2 * [(0.1, 0.1), (np.float32(0.1), np.float32(0.1)), (3, 3)]:
        put(out, value, over=1)
        assert out.numpy()[0] == wanted
    for _ in range(2):
        put(small, np.uint64(5), over=1)
        assert small.numpy()[0] == 5
        with pytest.raises(OverflowError):
            put(small, np.uint64(300), over=1)


def test_a_call_that_no_overload_fits_lists_them(build, device):
    exports = device.load(build(PUT, "put(int32[:], int32)"))
    put, out = exports["put"], hal.zeros(4, "float64")
    for args, launch, missing in [
        ((out[::2], 1.0), {"over": 1}, "put(strided(float64[:]), float, rank=1)"),
        ((out, 1.0), {"over": (1, 1)}, "put(float64[:], float, rank=2)"),
        ((out, 1.0), {"groups": 1, "group_size": 2}, "put(float64[:], float, group_size=(2,))"),
        ((hal.zeros(1, "int32"), 2**40), {"over": 1}, "put(int32[:], int, rank=1)"),
    ]:
        with pytest.raises(TypeError) as raised:
            put(*args, **launch)
        assert f"has no {missing}" in str(raised.value)
        assert "put(int32[:], int32, rank=1)" in str(raised.value)
    with pytest.raises(TypeError, match="value"):
        put(out, over=1)
    with pytest.raises(KeyError, match="'put'"):
        exports["get"]
    commands = device.command_buffer()
    with pytest.raises(TypeError, match="like a float"):
        commands.launch(put, out, commands.slot(like=1), over=1)


def test_what_a_bundle_cannot_hold_is_refused_by_name(build, device):
    put = device.load(build("put(float32[:, :], float)", "put(float32[:], float)"))["put"]
    out = hal.zeros(2, "float32")
    with pytest.raises(TypeError, match="argument 'out' is an array of complex64, but a bundle"):
        put(hal.zeros(2, "complex64"), 1.0, over=1)
    for value in [(1.0,), (), 1j, None, abs, hal.constant(1.0), SimpleNamespace(x=1.0)]:
        with pytest.raises(TypeError, match=r"argument 'value' is .*, but a bundle"):
            put(out, value, over=1)
    assert not out.numpy().any()


def test_a_device_takes_the_target_that_suits_it_best(build, monkeypatch):
    device = hal.device("cpu")
    baseline = "x86-64" if device.info.target.startswith("x86") else "aarch64"
    path = build(PUT, targets=["cpu:x86-64", "cpu", "cpu:aarch64", f"cpu:{baseline}"])
    bundle = layout.read(path.read_bytes())
    number = [target.name for target in bundle.targets].index(device.info.target)
    loaded, load = [], device.backend.load_kernel
    monkeypatch.setattr(device.backend, "load_kernel", lambda *a: loaded.append(a[0]) or load(*a))
    device.load(path)["put"](np.zeros(1), 1.0, over=1, queue=device.queue())
    assert loaded == [bundle.kernels["put"].overloads[0].modules[number]]


def test_code_for_another_device_or_binary_version_is_refused(build, monkeypatch):
    device = hal.device("cpu")
    foreign = "cpu:aarch64" if device.info.target.startswith("x86") else "cpu:x86-64"
    with pytest.raises(hal.InvalidExecutableError, match=f"only for {foreign}.*--target cpu:"):
        device.load(build(PUT, targets=[foreign]))
    path = build(PUT)
    with pytest.raises(ValueError, match="leave out exports"):
        device.load(path, exports=[])
    monkeypatch.setattr(registry.find("cpu").factory, "binary_version", 1000)
    with pytest.raises(hal.InvalidExecutableError, match="loads version 1000"):
        device.load(path)


def test_a_bundle_runs_without_its_source_or_a_compiler(build, run_child):
    path = build(PUT)
    Path("source.py").unlink()
    program = """
        import sys
        import numpy as np
        import halden as hal

        out = np.zeros(1)
        hal.device().load(sys.argv[1])["put"](out, 2.5, over=1)
        print(out[0], "llvmlite.binding" in sys.modules)
        """
    # The first process on a machine compiles the CPU backend's own worker pool.
    run_child(program, path, env={"HALDEN_DEVICE": "cpu"})
    assert run_child(program, path, env={"HALDEN_DEVICE": "cpu"}).stdout == "2.5 False\n"


def test_a_bundle_is_reproducible_and_names_no_directory(build, halden, tmp_path):
    signature = "add(int32[:, :], int32[:, :], int, rank=2)"
    data = build(signature).read_bytes()
    assert str(tmp_path).encode() not in data
    assert halden("compile", "source", "-k", signature, "-tcpu", "-tmock", "-o", "again")[0] == 0
    assert Path("again").read_bytes() == data
    sources = json.loads(halden("inspect", "--json", "again")[1])["sources"]
    assert sources == {name: Path(name).read_text() for name in ("source.py", "bundled_helpers.py")}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["source.py", "-k", "ask(int64[:])"], "hostcall at"),
        (["source.py", "-k", "broken(int64[:])"], "out[0] = {}"),
        (["source.py", "-k", "double(int)"], "it has add, put"),
        (["source.py", "-k", "put(int)"], "2 parameters: out, value"),
        (["source.py", "-k", "put(complex64[:], int)"], "argument 'out' is complex64[:], but a"),
        (["source.py", "-k", "put(int8[:], (int, None))"], "argument 'value' is (int, None)"),
        (["source.py", "-k", "fill(int8[:])"], "argument 'self' is bound to a Filler"),
        (["source.py", "-k", "put(float128[:], int)"], "float128[:] is not a type"),
        (["source.py", "-k", "put_all(int8[:], int, int)"], "argument 'values' is *values"),
        (["source.py", "-k", PUT, "-t", "cpu:z80"], "z80"),
        (["source.py", "-k", PUT, "-t", "abacus"], "abacus"),
        (["source.py", "-k", PUT, "-o", "source.py"], "replace the source"),
        (["absent.py", "-k", PUT], "absent.py"),
        (["absent", "-k", PUT], "cannot import absent"),
    ],
)
def test_a_failed_compile_says_why_and_writes_nothing(halden, args, message):
    code, text = halden("compile", *args, "-t", "cpu")
    assert code != 0
    assert message in text
    assert not list(Path().glob("*.halden"))


def test_signatures_read_as_they_are_written():
    text = "k(int8[()], rows(bool[:, :]), strided(float16[:]), bool, bool_, uint64, int, rank=8)"
    assert notation.format_signature(*notation.parse_signature(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "k",
        "k(",
        "k(int8[0])",
        "k(int8[:, :, :, :, :, :, :, :, :])",
        "k(strided(int))",
        "k(rank=0)",
        "k(rank=1, group_size=2)",
        "k(group_size=(0,))",
        "k(group_size=None)",
        "k(group_size='a')",
        "k(group_size=exit())",
        pytest.param("k(" + "-" * 9000 + "1)", id="deep"),
    ],
)
def test_what_is_not_a_signature_is_refused(text):
    with pytest.raises(ValueError, match="is not a signature"):
        notation.parse_signature(text)
