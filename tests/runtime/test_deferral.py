"""`hal.Deferral` queues its work when something could tell, and no sooner."""

import threading

import pytest

import halden as hal


class Copies:
    """Puts off copies, and notes the labels that each run was asked for."""

    def __init__(self):
        self.queue, self.runs, self.sources = hal.queue(), [], {}
        self.deferral = hal.Deferral(self.queue, self.work)

    def copy(self, source, label="copy"):
        self.sources[label] = self.deferral.reads(source)
        return self.deferral.promise(source.shape, source.dtype, label)

    def work(self, wanted):
        assert hal.queue() is self.queue
        self.runs.append([label for label, _ in wanted])
        for label, array in wanted:
            array.copy_from(self.sources.pop(label))


@pytest.fixture
def copies(device):
    copies = Copies()
    yield copies
    copies.deferral.run()


def in_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def on_another_queue(x, y):
    with hal.use(x.device.queue()):
        y.numpy()


TELLING = {
    "a read": lambda x, y: y[1:].numpy(),
    "a read on another queue": on_another_queue,
    "a read in another thread": lambda x, y: in_another_thread(y.numpy),
    "a write to the source": lambda x, y: x[1:].fill(0),
    "a signal": lambda x, y: hal.queue().signal(hal.Semaphore(), 1),
    "a host call": lambda x, y: hal.queue().call(int),
    "a download of anything": lambda x, y: x.numpy(),
    "a wait": lambda x, y: hal.synchronize(),
}


@pytest.mark.parametrize("action", TELLING.values(), ids=TELLING)
def test_the_work_runs_once_before_whatever_could_tell(copies, action):
    x = hal.array([1, 2, 3])
    y = copies.copy(x)
    action(x, y)
    assert copies.runs == [["copy"]]
    assert y.tolist() == [1, 2, 3]
    copies.deferral.run()
    assert len(copies.runs) == 1


def test_what_cannot_tell_leaves_it_waiting(copies, device):
    x = hal.array([1, 2, 3])
    y = copies.copy(x)
    hal.array(x).fill(0)
    device.queue().synchronize()
    assert (copies.deferral.label(y[1:]), copies.deferral.label(x)) == ("copy", None)
    assert copies.runs == []


def test_only_promises_in_use_are_asked_for_and_then_it_is_empty(copies):
    x = hal.array([1, 2, 3])
    copies.copy(x, "dropped")
    copies.copy(x, "freed").free()
    view, whole = copies.copy(x, "viewed")[1:], copies.copy(x, "whole")
    copies.deferral.run()
    assert copies.deferral.label(whole) is None
    again = copies.copy(view, "again")
    assert again.tolist() == [2, 3]
    assert copies.runs == [["viewed", "whole"], ["again"]]


def test_a_source_outlives_its_free(copies):
    x = hal.array([1, 2, 3])
    y = copies.copy(x)
    x.free()
    others = [hal.zeros(3, "int64") for _ in range(4)]
    assert (y.tolist(), others[0].tolist()) == ([1, 2, 3], [0, 0, 0])
    with pytest.raises(ValueError, match="freed"):
        copies.copy(x)


def test_work_that_raises_leaves_its_arrays_freed(copies):
    x = hal.array([1, 2, 3])
    y = copies.copy(x)
    copies.sources.clear()
    with pytest.raises(KeyError, match="copy"):
        x.fill(0)
    with pytest.raises(ValueError, match="freed"):
        y.numpy()
    assert copies.copy(x).tolist() == [1, 2, 3]


def test_an_earlier_host_call_writes_the_source_first(copies):
    x, gate = hal.array([1, 2, 3]), hal.Semaphore()
    written = threading.Event()

    def write():
        x.fill(7)
        written.set()

    hal.queue().wait(gate, 1)
    hal.queue().call(write, writes=[x])
    y = copies.copy(x)
    gate.signal(1)
    assert written.wait(60)
    assert y.tolist() == [7, 7, 7]


def test_a_promise_is_kept_before_another_deferral_reads_it(copies):
    other = Copies()
    y = copies.copy(hal.array([1, 2, 3]))
    z = other.copy(y)
    assert copies.runs == [["copy"]]
    assert z.tolist() == [1, 2, 3]


def test_two_threads_do_their_work_on_one_queue_at_once(device):
    queue, both, done = device.queue(), threading.Barrier(2), []

    def work(wanted):
        both.wait(60)
        queue.signal(hal.Semaphore(), 1)
        done.append(wanted)

    deferrals = [hal.Deferral(queue, work) for _ in range(2)]
    promised = [each.promise(1, "int64", None) for each in deferrals]
    threads = [threading.Thread(target=each.run, daemon=True) for each in deferrals]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(done) == len(promised)
