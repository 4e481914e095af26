"""The reference interpreter runs a kernel as the plain Python that it is."""

import io
import pdb  # noqa: T100
import threading

import numpy as np
import pytest

from halden.compiler import intrinsics as hal
from halden.compiler.interpreter import interpret
from halden.errors import KernelError


def test_items_run_in_c_order_on_the_callers_thread():
    seen = []
    interpret(lambda: seen.append((hal.global_id(), threading.get_ident())), (), (2, 2), None)
    assert seen == [(index, threading.get_ident()) for index in np.ndindex(2, 2)]


def reverse(x):
    tile = hal.shared(hal.group_size(0), x.dtype)
    for _ in range(3):
        tile[hal.local_id(0)] = x[hal.global_id(0)]
        hal.barrier()
        x[hal.global_id(0)] = tile[-1 - hal.local_id(0)]
        hal.barrier()


def test_groups_share_arrays_across_barriers_and_leave_no_thread():
    x, before = np.arange(12), set(threading.enumerate())
    interpret(reverse, (x,), (3,), (4,))
    assert x.tolist() == [3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8]
    assert set(threading.enumerate()) <= before


def test_subgroups_end_with_a_partial_one():
    def kernel(out):
        me = hal.local_id(0)
        out[me] = hal.subgroup_add(me), hal.subgroup_shuffle(me, 5), hal.subgroup_ballot(me != 1)

    out = np.zeros((6, 3), int)
    interpret(kernel, (out,), (1,), (6,), subgroup_size=4)
    assert out.tolist() == [[6, 1, 0b1101]] * 4 + [[9, 5, 0b11]] * 2


@pytest.mark.parametrize("culprit", range(4))
def test_an_items_exception_is_raised_as_it_is_and_frees_the_others(culprit):
    def kernel():
        hal.barrier()
        1 // (hal.local_id(0) - culprit)
        hal.barrier()

    with pytest.raises(ZeroDivisionError) as caught:
        interpret(kernel, (), (1,), (4,))
    assert caught.value.__notes__ == [f"in work item ({culprit},)"]
    assert caught.traceback[-1].name == "kernel"


@pytest.mark.parametrize("other", [lambda: None, lambda: hal.barrier()])  # noqa: PLW0108
def test_items_at_different_barriers_are_reported(other):
    def kernel():
        hal.barrier() if hal.local_id(0) != 2 else other()

    with pytest.raises(KernelError, match="only 3 of the 4 items"):
        interpret(kernel, (), (1,), (4,))


def test_a_debugger_sees_an_items_variables():
    shown = io.StringIO()

    def kernel():
        doubled = 2 * hal.local_id(0)
        hal.barrier()
        if doubled == 4:
            commands = io.StringIO("p doubled * 100\ncontinue\n")
            pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False).set_trace()
        hal.barrier()

    interpret(kernel, (), (1,), (3,))
    assert "400" in shown.getvalue()


def test_intrinsics_say_where_they_work():
    with pytest.raises(RuntimeError, match="only inside a kernel"):
        hal.global_id(0)
    with pytest.raises(RuntimeError, match="groups="):
        interpret(hal.barrier, (), (1,), None)
