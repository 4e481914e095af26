"""Settings work as people type them, and a bad one is named in the first line of its error."""

import sys

import pytest

import halden as hal

FIRST_USE = """
import halden as hal

try:
    x = hal.zeros(4)
    print(x.device.uri, x.device.limits.compute_units, x.device.allocator.limit, x.numpy().sum())
except (hal.HalError, ValueError) as error:
    print(error)
"""


@pytest.fixture
def first_use(require_driver, run_child):
    require_driver("cpu")

    def run(**settings):
        env = {"HALDEN_DEVICE": None, "HALDEN_PLUGINS": "cpu,mock"}
        env |= {f"HALDEN_{name}": value for name, value in settings.items()}
        return run_child(FIRST_USE, env=env)

    return run


@pytest.mark.parametrize("plugins", ["CPU", " cpu , Mock,", "mock cpu", "cpu;hip"])
def test_case_and_spaces_do_not_matter(first_use, plugins):
    done = first_use(
        PLUGINS=plugins, DEVICE=" CPU:1 ", CPU_THREADS="3 ", MEMORY_LIMIT=" 1 gb", TRACE=" "
    )
    assert (done.stdout, done.stderr) == ("cpu:1 3 1000000000 0.0\n", "")


def test_an_empty_setting_is_unset(first_use):
    names = ["PLUGINS", "CPU_THREADS", "CPU_TARGET", "MEMORY_LIMIT", "CACHE_SIZE", "BUILD"]
    done = first_use(DEVICE="cpu", **dict.fromkeys(names, " "))
    assert (done.stdout.split()[0], done.stderr) == ("cpu:0", "")


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("MEMORY_LIMIT", "0.8", "write '80%'"),
        ("MEMORY_LIMIT", "80", "give a unit"),
        ("MEMORY_LIMIT", "lots", "'8GiB'"),
        ("CPU_THREADS", "two", "a number from 1"),
        ("CPU_TARGET", "avx9", "runs only"),
        ("DEVICE", "gpu", "cpu, mock"),
        ("DEVICE", "cpu 0", "'cuda:1'"),
        ("DEVICE", "cpu?streams=0", "from 1 to 128"),
        ("PLUGINS", "mock", "leaves out 'cpu'"),
    ],
)
def test_a_bad_setting_is_named_first(first_use, name, value, cure):
    line = first_use(**{name: value}).stdout.splitlines()[0]
    assert f"HALDEN_{name}" in line
    assert cure in line
    assert "install halden" not in line


def test_a_misspelt_plugin_is_pointed_out(first_use):
    done = first_use(PLUGINS="cpu,cdua")
    assert done.stdout.startswith("cpu:0")
    assert "HALDEN_PLUGINS names 'cdua'" in done.stderr


@pytest.mark.parametrize("command", [["bench"], ["check"]])
def test_commands_give_a_bad_setting_without_a_traceback(run_command, command):
    env = {"HALDEN_MEMORY_LIMIT": "0.8", "HALDEN_DEVICE": "mock"}
    done = run_command(sys.executable, "-m", "halden", *command, env=env, check=False)
    assert done.returncode != 0
    assert "HALDEN_MEMORY_LIMIT" in done.stderr.splitlines()[0]


@pytest.mark.parametrize("uri", ["MOCK:1", " mock:1 ", "Mock:1?Streams=8\n"])
def test_a_uri_may_have_capitals_and_spaces_around_it(uri):
    assert hal.device(uri) is hal.device("mock:1")
    assert hal.devices(" MOCK ") == hal.devices("mock")


def test_a_bundle_names_its_driver_in_lower_case(run_command, tmp_path):
    source = "import halden\n@halden.kernel\ndef one(x):\n    x[0] = 1\n"
    (tmp_path / "ones.py").write_text(source)
    build = ["compile", "ones.py", "-k", "one(int32[:])", "-t", " MOCK"]
    run_command(sys.executable, "-m", "halden", *build, cwd=tmp_path)
    with hal.use("mock") as device:
        x = hal.zeros(1, "int32")
        device.load(tmp_path / "ones.halden")["one"](x, over=1)
        assert x.numpy().tolist() == [1]


def test_only_extras_that_exist_are_advised(run_child):
    with pytest.raises(hal.DriverUnavailableError, match="no device at all") as raised:
        hal.zeros(1, device="gpu")
    assert "extra" not in str(raised.value)
    source = """
        import importlib.metadata as metadata
        import halden as hal

        others = metadata.EntryPoints(e for e in metadata.entry_points(group="halden.drivers")
                                      if e.name == "mock")
        metadata.entry_points = lambda group: others
        hal.device("CUDA:0")
    """
    assert "with its extra 'cuda'" in run_child(source, check=False).stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [("1GB", 10**9), ("1g", 10**9), ("1GiB", 1 << 30), (".5 MiB", 1 << 19), ("4096.0", 4096)],
)
def test_every_size_is_read_alike(mock, monkeypatch, text, size):
    mock.allocator.limit = text
    monkeypatch.setenv("HALDEN_CACHE_SIZE", text)
    assert mock.allocator.limit == hal.backend.cache.size_limit() == size


@pytest.mark.parametrize(
    ("value", "words"),
    [("0.8", "'80%'"), (".25", "'25%'"), ("1.0", "'100%'"), (0.8, "'80%'"), ("1.5", "no unit")],
)
def test_a_fraction_is_no_size(mock, value, words):
    before = mock.allocator.limit
    with pytest.raises((ValueError, TypeError), match=words):
        mock.allocator.limit = value
    assert mock.allocator.limit == before
