"""Lowered code follows the protocols of `status`."""

import numpy as np
import pytest
from passes_rig import Launch, kernel_of

import halden as hal
from halden.backend import codegen
from halden.compiler import ir, status, walk


def test_a_kernel_that_does_not_fail_leaves_the_status_block_unread():
    def gather(out, a, where):
        out[hal.global_id(0)] = a[where[hal.global_id(0)]]

    args = np.zeros(4), np.ones(4), np.arange(4)
    launch = Launch(args, (4,))
    touched = []
    kernel = codegen.lower(kernel_of(gather, args, (4,)))
    codegen.evaluate(kernel, launch.words, on_access=lambda address, *_: touched.append(address))
    low, high = np.lib.array_utils.byte_bounds(launch.status)
    assert touched
    assert not any(low <= address < high for address in touched)
    swaps = [each for each in walk.statements(kernel.body) if isinstance(each, ir.Atomic)]
    assert [each.op for each in swaps] == ["load", "cas"], "three checks share one report"


def test_a_report_goes_where_the_route_points():
    def fail(out):
        out[hal.global_id(0) + 3] = 1

    args = (np.zeros(4),)
    launch, other = Launch(args, (4,)), Launch(args, (4,))
    launch.status[status.ROUTE] = other.status.ctypes.data
    codegen.evaluate(codegen.lower(kernel_of(fail, args, (4,))), launch.words)
    assert launch.report is None
    assert other.status[status.WORK_ITEM] == 1
    assert other.status[status.VALUES : status.VALUES + 2].tolist() == [4, 4]


@pytest.mark.parametrize(("room", "kept"), [(6, 2), (7, 2), (2, 0), (0, 0)])
def test_records_past_the_end_of_the_output_are_counted(room, kept):
    def show():
        print(hal.global_id(0) + 1)

    launch = Launch((), (9,))
    capacity = status.OUTPUT_WORDS - status.OUTPUT_RECORDS
    launch.output[status.OUTPUT_CURSOR] = capacity - room
    codegen.evaluate(codegen.lower(kernel_of(show, (), (9,))), launch.words)
    tail = launch.output[status.OUTPUT_WORDS - room :]
    assert tail[2::3].tolist() == [1, 2][:kept]
    assert not tail[3 * kept :].any()
    assert launch.output[status.OUTPUT_DROPPED] == 9 - kept
    assert launch.output[status.OUTPUT_CURSOR] <= capacity + 3


def on_the_host(number):
    raise NotImplementedError("the test plays the host's part")


@pytest.mark.parametrize("group_size", [None, (2,)])
def test_a_failed_host_call_stops_its_item_without_a_report(group_size):
    def call(out):
        i = hal.global_id(0)
        out[i] = hal.hostcall(on_the_host, i, returns=np.int8)

    args, shape = (np.zeros(4, "int64"),), (2 if group_size else 4,)
    launch = Launch(args, shape)
    mailbox = np.zeros(status.MAILBOX_WORDS, np.uint64)
    launch.status[status.MAILBOX_ADDRESS] = mailbox.ctypes.data
    callers = set()

    def answer(address, size, writes):
        if mailbox[status.MAILBOX_STATE] == status.REQUEST:
            callers.add(int(mailbox[status.MAILBOX_LOCK]))
            number = int(mailbox[status.MAILBOX_VALUES])
            mailbox[status.MAILBOX_RESULT] = 255 - number
            mailbox[status.MAILBOX_STATE] = status.FAILED if number == 2 else status.REPLY

    kernel = codegen.lower(kernel_of(call, args, shape, group_size))
    codegen.evaluate(kernel, launch.words, on_access=answer)
    assert launch.arrays[0].tolist() == [-1, -2, 0, -4]
    assert launch.report is None
    assert callers == {1}, "every request is made under the lock"
    assert mailbox[[status.MAILBOX_LOCK, status.MAILBOX_STATE]].tolist() == [0, status.IDLE]
