"""The pool in a whole process: start, idleness, fork, exit, and company."""

import textwrap

import pytest

PRELUDE = """
import os, sys, time
import numpy as np
import halden as hal

@hal.kernel
def squares(out):
    i = hal.global_id(0)
    out[i] = i * i

def work(uri="cpu", size=1 << 20):
    with hal.use(uri):
        out = hal.empty(size, "int64")
        squares(out, over=size)
        assert (out.numpy() == np.arange(size) ** 2).all()
"""


@pytest.fixture
def run(run_child):
    def run(source, **options):
        child = run_child(PRELUDE + textwrap.dedent(source), **options)
        assert child.stderr == ""
        return child

    return run


def test_a_warm_start_loads_no_compiler(run, run_command, tmp_path):
    source = "work(); print('llvmlite.binding' in sys.modules)"
    env = {"HALDEN_CACHE_DIR": tmp_path / "cache"}
    cold = run(source, env=env)
    assert (cold.stdout, run_command(*cold.args, env=env).stdout) == ("True\n", "False\n")


def test_idle_workers_are_never_scheduled(run):
    run(
        """
        def switches():
            others = [t for t in os.listdir("/proc/self/task") if int(t) != os.getpid()]
            lines = [line for t in others for line in open(f"/proc/self/task/{t}/status")]
            assert len(others) >= 4
            return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

        work()
        for _ in range(100):
            before = switches()
            time.sleep(0.3)
            if switches() == before and "running" not in "".join(before):
                break
        else:
            raise SystemExit("the workers never rest")
        """,
        env={"HALDEN_CPU_THREADS": 4},
    )


def test_the_pool_follows_affinity(run):
    source = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        work()
        print(hal.device("cpu").limits.compute_units)
        """
    assert run(source, env={"HALDEN_CPU_THREADS": None}).stdout == "1\n"


def test_a_child_forked_during_a_compile_compiles_and_runs(run):
    run(
        """
        import threading, warnings
        from halden_cpu.codegen import llvm
        from halden_cpu.targets import TARGETS

        warnings.simplefilter("ignore", DeprecationWarning)
        work()
        started, stop = threading.Event(), threading.Event()

        def compile_forever():
            while not stop.is_set():
                llvm.object_code("define void @f() { ret void }", TARGETS[0])
                started.set()

        thread = threading.Thread(target=compile_forever)
        thread.start()
        started.wait()
        for _ in range(3):
            if (child := os.fork()) == 0:
                work()
                os._exit(0 if llvm.object_code("", TARGETS[0]) else 1)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
        work()
        """
    )


def test_a_kernel_that_never_ends_does_not_delay_exit(run):
    source = """
        @hal.kernel
        def forever(flag):
            while hal.atomic_add(flag, 0, 0) == 0:
                pass

        with hal.use("cpu"):
            forever(hal.zeros(1, "int32"), over=100)
        sys.exit(3)
        """
    assert run(source, check=False).returncode == 3


def test_large_group_arrays_do_not_use_the_callers_stack(run):
    run(
        """
        import threading

        @hal.kernel
        def ends(out):
            table = hal.shared(1 << 17, np.int64)
            table[out[0]], table[-1] = 5, 6
            hal.barrier()
            out[1] = table[0] + table[-1]

        def launch():
            with hal.use("cpu"):
                out = hal.zeros(2, "int64")
                ends(out, groups=1, group_size=1)
                assert out.numpy()[1] == 11

        launch()
        threading.stack_size(256 << 10)
        threading.Thread(target=launch).start()
        """
    )


USERS = {
    "halden": "work()",
    "numba": "import numba; assert numba.njit(lambda n: n * n)(7) == 49",
    "vulkan": "work('vulkan', 1000)",
}


@pytest.mark.parametrize("order", [("halden", "numba", "vulkan"), ("vulkan", "numba", "halden")])
def test_other_users_of_llvm_share_the_process(run, require_driver, order):
    pytest.importorskip("numba")
    require_driver("vulkan")
    run("\n".join(USERS[name] for name in order * 2), env={"HALDEN_CACHE_SIZE": 0})
