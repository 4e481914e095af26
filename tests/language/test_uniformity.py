"""A barrier compiles only where every item of a group must reach it."""

import textwrap

import numpy as np
import pytest

from halden.compiler import ir, walk
from halden.errors import CompileError

HEAD = """
def f(out, given, n):
    me, group, flag = hal.local_id(0), hal.group_id(0), hal.shared(1, "int32")
    def sync(skip):
        if skip:
            return
        hal.barrier()
"""


@pytest.fixture
def grouped(define, translate):
    def make(body):
        function = define(HEAD + textwrap.indent(body, "    "))
        array = np.zeros(4, "int32")
        return translate(function, array, array, 1, group_size=(8,)).kernel

    return make


@pytest.mark.parametrize(
    "body",
    [
        "if me: hal.barrier()",
        "if hal.global_id(0) >= n: return\nhal.barrier()",
        "for k in range(me): hal.barrier()",
        "for k in range(n):\n if me == k: continue\n hal.barrier()",
        "for k in range(n):\n hal.barrier()\n if me == k: break",
        "for k in range(n):\n hal.barrier()\n if me == k: return",
        "k = 0\nwhile k < n:\n hal.barrier()\n k += me",
        "v = 0\nif me: v = 1\nif v: hal.barrier()",
        "for k in range(n):\n if k == me: break\nif k: hal.barrier()",
        "a = b = 0\nfor k in range(n):\n if a: hal.barrier()\n a, b = b, me",
        "sync(me)",
        "sync(given[me])",
        "sync(hal.atomic_add(out, 0, 1))",
        "sync(hal.subgroup_add(n))",
        "sync(hal.subgroup_lane())",
        "sync(hal.hostcall(int, returns=int))",
        "mine = hal.local(1, int)\nmine[0] = me\nsync(mine[0])",
        "me and hal.subgroup_ballot(n)",
    ],
)
def test_a_meeting_that_some_items_may_miss_is_refused(grouped, body):
    with pytest.raises(
        CompileError, match=r"only some items(?s:.*)differs within a group"
    ) as caught:
        grouped(body)
    frame = caught.value.frames[-1]
    assert frame.text[frame.column :].startswith(("hal.barrier", "hal.subgroup_ballot"))


@pytest.mark.parametrize(
    "body",
    [
        "out[me] = 1\nhal.barrier()\nsync(out[0])",
        "flag[0] = me\nsync(flag[0])",
        "hal.barrier()\nv = flag[0]\nflag[0] = me\nsync(v)",
        "while True:\n flag[0] = me\n hal.barrier()\n if flag[0]: break",
    ],
)
def test_a_condition_that_races_with_a_write_is_refused(grouped, body):
    with pytest.raises(CompileError, match="may be writing"):
        grouped(body)


@pytest.mark.parametrize(
    "body",
    [
        "sync(group + n + len(out) + hal.subgroup_size())",
        "if group >= n: return\nhal.barrier()",
        "hal.barrier()\nif me: return\nout[0] = 1",
        "for k in range(given[group], given[group + 1]): hal.barrier()",
        "for k in range(me):\n if k == 3: break\n out[k] = 1\nhal.barrier()",
        "assert me < n, given[me]\nhal.barrier()",
        "v = me\nv = n\nsync(v)",
        "while True:\n flag[0] = me\n hal.barrier()\n if flag[0]: break\n hal.barrier()",
        "for k in range(n):\n hal.barrier()\n if me == k: continue\n out[k] = 1",
    ],
)
def test_uniform_control_flow_is_accepted(grouped, body):
    kernel = grouped(body)
    assert walk.contains(kernel.body, ir.Barrier)
    assert not walk.contains(kernel.body, ir.Continue)
