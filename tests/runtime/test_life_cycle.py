import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import halden as hal
from halden.testing.conformance.workloads import affine, ints, spin
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
"""


@pytest.fixture(params=["cpu", "mock"])
def child(request, run_child):
    def run(source, **options):
        env = {"HALDEN_DEVICE": request.param}
        return run_child(PRELUDE + textwrap.dedent(source), env=env, **options)

    return run


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("raise SystemExit(3)", 3), ("raise KeyError('end')", 1)]
)
@pytest.mark.parametrize(
    "first_use", ["start()", "t = threading.Thread(target=start); t.start(); t.join()"]
)
def test_exit_with_work_held_for_ever_is_quiet_and_keeps_its_code(child, first_use, ending, code):
    result = child(
        f"""
        def start():
            global x, pinned, queue, gate
            x, pinned = ints(), hal.device().allocator.allocate(64, "pinned")
            affine(x, x, 1, 1, over=64)
            queue, gate = hal.device().queue(), hal.Semaphore()
            queue.wait(gate, 1)
            affine(x, x, 1, 1, over=64, queue=queue)
        {first_use}
        {ending}
        """,
        check=False,
    )
    assert result.returncode == code
    assert result.stderr == "" if code != 1 else result.stderr.endswith("KeyError: 'end'\n")


def test_exit_does_not_wait_for_ever_for_a_kernel_or_a_host_call(run_child):
    source = """
        hal.device().queue().call(threading.Event().wait)
        spin(ints(), 2**62, 0, over=1)
    """
    result = run_child(PRELUDE + textwrap.dedent(source), env={"HALDEN_DEVICE": "cpu"})
    assert result.stderr == ""


def test_exit_flushes_prints_and_logs_errors_that_nobody_waited_for(child):
    result = child(
        """
        @hal.kernel
        def greet(n):
            print("hello", n)
        greet(7, over=1)
        affine(ints(), ints(), 1, 1, over=65, queue=hal.device().queue())
        hal.device().queue().call(lambda: {}["missing"])
        """
    )
    assert result.stdout == "hello 7\n"
    assert result.stderr.count("nothing waited for it") == 2
    assert "index 64 is out of bounds" in result.stderr


def test_ctrl_c_ends_every_kind_of_wait_and_the_queue_goes_on(child):
    result = child(
        """
        x, gate, done = ints(), hal.Semaphore(), hal.Semaphore()
        hal.queue().wait(gate, 1)
        affine(x, ints(), 2, 0, over=64)
        hal.queue().signal(done, 1)
        for wait in (hal.synchronize, x.numpy, lambda: done.wait(1)):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        ints(start=500)
        gate.signal(1)
        print(x.numpy()[3])
        """
    )
    assert result.stdout == "interrupted\n" * 3 + "6\n"


def test_ctrl_c_ends_a_wait_for_a_running_kernel(run_child):
    source = """
        spin(ints(), 2**62, 0, over=1)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            hal.synchronize()
        except KeyboardInterrupt:
            os._exit(7)
    """
    env = {"HALDEN_DEVICE": "cpu"}
    assert run_child(PRELUDE + textwrap.dedent(source), env=env, check=False).returncode == 7


def test_interrupts_at_random_moments_are_never_lost_and_break_nothing(child):
    result = child(
        """
        import random
        rng, device = random.Random(0), hal.device()
        first, second = device.queue(), device.queue()
        x, y, raised, caught = ints(), ints(), 0, 0
        commands = device.command_buffer()
        commands.launch(affine, commands.slot(like=x), y, 1, 0, over=64)
        commands.finish()

        def round_of_work():
            link, gate = hal.Semaphore(), hal.Semaphore()
            try:
                affine(x, hal.zeros(64, "int32"), 1, 1, over=64, queue=first)
                first.signal(link, 1)
                second.wait(link, 1)
                gates.append(gate)
                second.wait(gate, 1)
                affine(y, x, 1, 1, over=64, queue=second)
                second.submit(commands, [x])
                gate.signal(1)
                first.call(lambda: None)
                y.numpy(timeout=30)
            finally:
                del link

        def interrupt(*_):
            global raised
            raised += 1
            raise KeyboardInterrupt

        gates = []
        round_of_work()
        began = time.perf_counter()
        round_of_work()
        span = time.perf_counter() - began
        signal.signal(signal.SIGALRM, interrupt)
        for turn in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + rng.random() * min(span, 1e-3))
                while raised == caught:
                    round_of_work()
                sys.exit("an interrupt was swallowed")
            except KeyboardInterrupt:
                caught += 1
            for gate in gates:
                if not gate.value:
                    gate.signal(1)
            gates.clear()
            first.fill(x, turn)
            affine(y, x, 2, 0, over=64, queue=second)
            assert (y.numpy(timeout=30) == 2 * turn).all()
        first.synchronize(30), second.synchronize(30), hal.synchronize(30)
        print(caught)
        """
    )
    assert (result.stdout, result.stderr) == ("400\n", "")


def test_an_interrupt_anywhere_in_a_block_leaves_nothing_held(child):
    """The tracebacks are kept, as at a prompt, so no finalizer can make up for a missed cleanup."""
    result = child(
        """
        import itertools
        device, before, kept = hal.device(), hal.queue(), []
        buffer, other = device.allocator.allocate(8, "pinned"), device.queue()

        def blocks():
            with hal.use(other), device.allocator.scope(), buffer.map() as values:
                values[0] = 1

        def interrupt_at(left):
            def trace(frame, event, argument):
                nonlocal left
                # Python looks for signals as a function starts, and after a call has returned.
                left -= event in ("call", "c_return")
                if left < 0:
                    raise KeyboardInterrupt
            return trace

        blocks()
        for place in itertools.count():
            try:
                sys.setprofile(interrupt_at(place))
                blocks()
                sys.setprofile(None)
                break
            except KeyboardInterrupt as error:
                kept.append(error)
            assert hal.queue() is before, place
            other.fill(buffer, place % 256)
            assert buffer.numpy(timeout=10)[0] == place % 256
        print(len(kept) > 20)
        """
    )
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_an_interrupt_never_leaves_a_guarded_lock_held(run_child, kind):
    source = f"""
        import signal, threading
        from halden.backend import guard_lock

        plain, kept = threading.{kind}(), []
        lock = guard_lock(plain)
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def take():
            with lock:
                assert "unlocked" not in repr(plain)
                for again in (False, False, False):
                    if again:
                        take()

        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    take()
            except KeyboardInterrupt as error:
                kept.append(error)
                assert "unlocked" in repr(plain)
    """
    run_child(source)


def test_an_interrupted_compile_can_be_repeated(child):
    result = child(
        """
        x = ints()
        factory = type(hal.device()._state.driver.factory)
        compile_kernel = factory.compile

        def interrupted(*args):
            factory.compile = compile_kernel
            signal.raise_signal(signal.SIGINT)

        factory.compile = interrupted
        os.environ["HALDEN_CACHE_DIR"] = os.getcwd()
        try:
            affine(x, x, 2, 0, over=64)
        except KeyboardInterrupt:
            affine(x, x, 3, 0, over=64)
        print(x.numpy()[1])
        """
    )
    assert result.stdout == "3\n"


FORK = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)

def in_child(action):
    sys.stdout.flush()
    if os.fork() == 0:
        try:
            print(action())
        except RuntimeError as error:
            print("spawn" if "spawn" in str(error) else error)
        sys.exit(0)
    assert os.wait()[1] == 0

def compute():
    y = ints()
    affine(y, y, 2, 0, over=64)
    return y.numpy()[4]
"""


def test_a_fork_after_the_import_alone_works(child):
    assert child(FORK + "in_child(compute)").stdout == "8\n"


def test_a_fork_after_use_works_or_names_spawn_and_frees_nothing(child):
    source = """
        hal.devices()
        in_child(compute)
        x, queue, gate = ints(), hal.queue(), hal.Semaphore()
        print(compute())
        in_child(compute)
        in_child(x.numpy)
        in_child(lambda: affine(x, x, 1, 1, over=64, queue=queue))
        in_child(lambda: gate.wait(1))
        in_child(lambda: (x.free(), globals().pop("x"), "dropped")[-1])
        print(x.numpy()[5])
    """
    result = child(FORK + textwrap.dedent(source))
    first, parent, second, *rest = result.stdout.split()
    assert {first, second} in ({"8"}, {"spawn"})
    assert (parent, rest, result.stderr) == ("8", ["spawn"] * 3 + ["dropped", "5"], "")


def test_an_idle_runtime_puts_all_its_threads_to_sleep(run_child):
    source = """
        from pathlib import Path
        x, done = hal.zeros(1 << 20, "int32"), hal.Semaphore()
        affine(x, x, 1, 1, over=x.size)
        hal.queue().call(lambda: None)
        hal.queue().signal(done, 1)
        done.wait(1)
        hal.queue().wait(hal.Semaphore(), 1)

        def activity():
            tasks = [t for t in Path("/proc/self/task").iterdir() if t.name != str(os.getpid())]
            return [(task / "schedstat").read_text() for task in tasks]

        for _ in range(50):  # Spinning ends; polling never would.
            before = activity()
            time.sleep(0.3)
            if activity() == before:
                sys.exit(0)
        sys.exit("some thread keeps waking")
    """
    result = run_child(PRELUDE + textwrap.dedent(source), env={"HALDEN_DEVICE": "cpu"})
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("text", "limit"), [("8MiB", 8 << 20), (" 1.5 kB", 1500), ("50%", 128 << 20)]
)
def test_the_memory_limit_comes_from_the_environment(run_child, text, limit):
    source = "import halden as hal; print(hal.device('mock').allocator.limit)"
    assert run_child(source, env={"HALDEN_MEMORY_LIMIT": text}).stdout == f"{limit}\n"
