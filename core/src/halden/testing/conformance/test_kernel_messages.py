"""`print` and `hal.hostcall`."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import in_python, run
from halden.testing.conformance.workloads import PATIENCE

needs_hostcall = pytest.mark.needs(hal.Feature.HOSTCALL)


def test_print_writes_what_python_would_by_the_next_wait(device, capsys):
    def kernel(x, small, big):
        i = hal.global_id(0)
        print("item", i, x[i], small[i], big, i > 0, x[i] > 0, (i, small[i]), sep=" | ")
        print(f'{i:>4d} {x[i]:+.3e} {x[i]!r} {big:#x} {{%s %n \\ " é}} */', end=";\n")

    args = np.array([0.1, -np.inf, np.nan], "float32"), np.array([-128, 0, 7], "int8")
    run(kernel, *args, np.uint64(2**64 - 1), over=3)
    found = capsys.readouterr().out.splitlines()
    in_python(kernel, *args, np.uint64(2**64 - 1), over=3)
    wanted = capsys.readouterr().out.splitlines()
    assert sorted(found) == sorted(wanted)
    assert len(found) == 6
    assert all(found.index(wanted[n]) < found.index(wanted[n + 1]) for n in (0, 2, 4))


def test_output_that_overflows_is_counted_and_the_rest_is_whole(device, capsys, caplog):
    @hal.kernel
    def kernel():
        print(*(hal.global_id(0),) * 62)

    # The buffer has 1 MiB, and a call takes 8 bytes a value and 16 more.
    items = 2**20 // 512 + 50
    kernel(over=items)
    hal.synchronize()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all(line == line[:1] * 62 for line in lines)
    assert len({line[0] for line in lines}) == len(lines) >= items - 51
    assert f" {items - len(lines)} print calls" in caplog.text

    kernel(over=1)
    hal.synchronize()
    assert capsys.readouterr().out.split() == ["0"] * 62


calls = []


def answer(item, value):
    if value < 0:
        raise LookupError(f"nothing for {item}")
    calls.append((item, value))
    return value * 2 + item


@hal.kernel
def ask(out, x):
    i = hal.global_id(0)
    out[i] = hal.hostcall(answer, i, x[i], returns="float32")


@needs_hostcall
def test_each_item_gets_the_result_of_its_own_host_call(device):
    calls.clear()
    x = np.arange(70, dtype="float32") / 4
    out = hal.zeros(70, "float32")
    ask(out, hal.array(x), over=70)
    np.testing.assert_array_equal(out.numpy(timeout=PATIENCE), x * 2 + np.arange(70))
    assert sorted(item for item, _ in calls) == list(range(70))
    assert {(type(item), type(value)) for item, value in calls} == {(int, np.float32)}


@needs_hostcall
def test_a_host_function_that_raises_fails_the_kernel_once(device):
    out = hal.zeros(3, "float32")
    ask(out, hal.array(np.array([1, -1, 1], "float32")), over=3)
    with pytest.raises(LookupError, match="nothing for 1"):
        hal.queue().synchronize(timeout=PATIENCE)
    assert out.numpy()[1] == 0
    ask(out, hal.full(3, 1, "float32"), over=3)
    assert out.numpy(timeout=PATIENCE).tolist() == [2, 3, 4]


def test_a_host_call_runs_only_where_it_is_declared(device):
    seen = []

    @hal.kernel
    def kernel():
        hal.hostcall(seen.append, hal.global_id(0))

    if hal.Feature.HOSTCALL in device.features:
        kernel(over=1)
        hal.queue().synchronize(timeout=PATIENCE)
        assert seen == [0]
    else:
        with pytest.raises(hal.UnsupportedError, match="hostcall"):
            kernel(over=1)
