"""A process gets the code that its own Python means, whatever earlier ones left on disk."""

import concurrent.futures
import sys

import pytest

PROGRAM = """
import sys

import numpy as np

import halden as hal

# Python's own cache would miss an edit that keeps a file's size within one second.
sys.dont_write_bytecode = True
import outer
sys.dont_write_bytecode = False

SCALE = {scale}


def make(offset):
    @hal.kernel
    def compute(out):
        out[0] = outer.shape(SCALE)
        # Bools add as `or`, ints exactly, and floats lose a small term.
        out[1] = offset * (np.True_ + offset + 2**54 - 2**54)
        out[2] = outer.inner.BIAS

    return compute


for offset in {offsets}:
    out = np.zeros(3)
    make(offset)(out, over=1)
    print(out.tolist())
"""
OUTER = """
import inner


def shape(x):
    return inner.bend(x) + {step}
"""
INNER = """
BIAS = {bias}


def bend(x):
    return x * {slope}
"""
FIRST = {"scale": 2, "step": 1, "slope": 10, "bias": 0.0, "offsets": "[3]"}
FIRST_OUTPUT = "[21.0, 12.0, 0.0]\n"


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def edit(tmp_path):
    def edit(**changes):
        for name, text in {"program": PROGRAM, "outer": OUTER, "inner": INNER}.items():
            (tmp_path / f"{name}.py").write_text(text.format(**FIRST | changes))

    edit()
    return edit


@pytest.fixture
def run(edit, run_command, tmp_path, tmp_path_factory, cache_dir):
    settings = {
        "HALDEN_CACHE_DIR": cache_dir,
        "HALDEN_DEVICE": "cpu",
        "HALDEN_PLUGINS": "cpu",
        "PYTHONDONTWRITEBYTECODE": None,
    }
    # The many children share their bytecode, even where the checkout keeps none.
    if sys.dont_write_bytecode:
        settings["PYTHONPYCACHEPREFIX"] = tmp_path_factory.getbasetemp() / "bytecode"

    def run(**environment):
        done = run_command(sys.executable, tmp_path / "program.py", env=settings | environment)
        assert done.stderr == ""
        return done.stdout

    return run


def files(cache_dir):
    """A store replaces its file, so an entry with the same inode was not compiled again."""
    return {path.name: path.stat().st_ino for path in cache_dir.iterdir()}


def test_an_edit_to_anything_that_a_kernel_reads_takes_effect(run, edit):
    assert run() == FIRST_OUTPUT
    for change, output in [
        ({"scale": 3}, "[31.0, 12.0, 0.0]"),
        ({"step": 2}, "[22.0, 12.0, 0.0]"),
        ({"slope": 20}, "[41.0, 12.0, 0.0]"),
        ({"offsets": "[4]"}, "[21.0, 20.0, 0.0]"),
        ({"bias": -0.0}, "[21.0, 12.0, -0.0]"),
    ]:
        edit(**change)
        assert run().strip() == output


def test_values_that_compare_equal_do_not_share_code(run, edit):
    results = {"True": "1.0", "1": "2.0", "1.0": "0.0", "-0.0": "-0.0", "0.0": "0.0"}
    # The second process meets each value's twin first, on disk and then in memory.
    for offsets in (list(results)[::2], list(results)[::-1]):
        edit(offsets=f"[{', '.join(offsets)}]")
        assert run().splitlines() == [f"[21.0, {results[offset]}, 0.0]" for offset in offsets]


def test_sixteen_processes_share_one_entry_whatever_their_hash_seeds(run, cache_dir):
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        outputs = list(pool.map(lambda seed: run(PYTHONHASHSEED=seed), range(16)))
    assert outputs == [FIRST_OUTPUT] * 16
    stored = files(cache_dir)
    assert stored
    assert run(PYTHONHASHSEED=16) == FIRST_OUTPUT
    assert files(cache_dir) == stored


def test_truncated_entries_are_compiled_again(run, cache_dir):
    run()
    sizes = {path: path.stat().st_size for path in cache_dir.iterdir()}
    for path, size in sizes.items():
        path.write_bytes(path.read_bytes()[: size // 2])
    assert run() == FIRST_OUTPUT
    assert {path: path.stat().st_size for path in cache_dir.iterdir()} == sizes


def test_a_cache_that_cannot_be_written_stops_nothing(run, cache_dir, tmp_path):
    cache_dir.mkdir(mode=0o500)
    assert run() == FIRST_OUTPUT
    # Permissions do not bind the superuser, but nobody can make a directory inside a file.
    assert run(HALDEN_CACHE_DIR=tmp_path / "program.py" / "cache") == FIRST_OUTPUT


def test_a_cache_that_is_off_writes_nothing(run, cache_dir):
    assert run(HALDEN_CACHE_SIZE=0) == FIRST_OUTPUT
    assert not cache_dir.exists()
