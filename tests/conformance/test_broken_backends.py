"""The suite fails each broken backend, in tests that the same backend passes without its fault."""

import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

#: Running only one test that notices each fault keeps this quick.
CAUGHT_BY = {
    "dropped_wait": "test_a_read_follows_a_write_on_another_queue",
    "stale_wait": "test_each_wait_between_two_queues_is_for_its_own_point",
    "early_completion": "test_subspans_nest_and_outlive_their_parent",
    "millisecond_timer": "test_timers_nest_and_count_seconds",
    "short_fill": "test_short_fills_at_every_alignment",
    "half_pattern": "test_short_fills_at_every_alignment",
    "aligned_pattern": "test_short_fills_at_every_alignment",
    "padded_copy": "test_short_copies_at_every_pair_of_alignments",
    "cut_update": "test_a_long_update_takes_its_bytes_at_the_call",
    "narrow_arguments": "test_many_strided_arrays_and_wide_scalars",
    "dropped_tail": "test_a_launch_on_unaligned_views_runs_each_item_once",
    "no_flush": "test_the_device_sees_what_the_host_wrote",
    "short_invalidate": "test_mapping_waits_for_what_the_device_writes",
    "shared_blocks": "test_live_buffers_keep_their_own_bytes",
    "stale_bindings": "test_bindings_can_swap_back_and_forth",
    "rebound_in_flight": "test_submissions_in_flight_keep_their_own_bindings",
    "no_edges": "test_a_replay_reads_its_input_afresh",
    "one_edge": "test_a_command_waits_for_every_branch_that_it_reads",
}


@pytest.mark.timeout(300)
def test_each_fault_is_caught(run_command, tmp_path):
    pairs = [f"({test} and ({fault} or sound))" for fault, test in CAUGHT_BY.items()]
    run_command(
        *(sys.executable, "-m", "halden", "check", "sound", "--tb=line", "--junit-xml=report.xml"),
        *(f"--device={fault}" for fault in CAUGHT_BY),
        *("--ignore-glob=*/test_kernel_*", "--ignore-glob=*/test_math*"),
        *("-k", f"({' or '.join(pairs)}) and not (TestRecorded or TestThroughSlots)"),
        env={"PYTHONPATH": Path(__file__).with_name("broken")},
        cwd=tmp_path,
        timeout=280,
        check=False,
    )
    cases = list(ET.parse(tmp_path / "report.xml").iter("testcase"))

    def outcomes(driver, test):
        ran = [case for case in cases if case.get("name").startswith(f"{test}[{driver}")]
        return {child.tag for case in ran for child in case} if ran else {"never ran"}

    assert {test: outcomes("sound", test) for test in CAUGHT_BY.values()} == {
        test: set() for test in CAUGHT_BY.values()
    }
    assert [
        fault for fault, test in CAUGHT_BY.items() if "failure" not in outcomes(fault, test)
    ] == []
