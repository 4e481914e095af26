"""Channels between the processes of a real MPI job on this machine."""

from pathlib import Path

import pytest

#: mpi4py's runner ends the whole job when one rank raises.
RANKS = ("-m", "mpi4py", Path(__file__).with_name("mpi_ranks.py"))


@pytest.fixture
def passed(tmp_path):
    return lambda: sorted(int(path.name[-1]) for path in tmp_path.glob("passed-*"))


def test_every_verb_matches_numpy_with_one_to_four_ranks(mpiexec, passed):
    mpiexec(4, *RANKS, "collectives")
    assert passed() == [0, 1, 2, 3]


def test_ranks_agree_on_a_transport_and_hear_of_each_others_failures(mpiexec, passed):
    mpiexec(2, *RANKS, "fake_nccl", "failures")
    assert passed() == [0, 1]


def test_a_job_with_a_rank_that_hangs_still_ends(mpiexec, passed):
    assert mpiexec(2, RANKS[-1], "hang", check=False).returncode
    assert passed() == [0]


def test_too_low_a_thread_level_is_refused_with_the_cure(mpiexec, tmp_path):
    script = tmp_path / "single.py"
    script.write_text(
        "import mpi4py; mpi4py.rc.thread_level = 'funneled'\n"
        "from mpi4py import MPI\n"
        "import halden as hal\n"
        "try: hal.Channel.from_mpi(MPI.COMM_WORLD, 'cpu')\n"
        "except hal.UnsupportedError as error: print(error)\n"
    )
    assert "thread_level at 'multiple'" in mpiexec(1, script).stdout
