"""What a queue offers vendor libraries, as far as it shows without a native stream."""

import queue as inboxes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import halden as hal


def test_a_handle_is_made_once_for_each_key_and_queue(cpu):
    first, second = cpu.queue(), cpu.queue()
    handle = first.cached("blas", object)
    assert first.cached("blas", object) is handle
    assert handle not in (first.cached("fft", object), second.cached("blas", object))


def test_a_failed_creation_is_tried_again(cpu):
    with pytest.raises(ZeroDivisionError):
        hal.queue().cached("blas", lambda: 1 // 0)
    assert hal.queue().cached("blas", lambda: 5) == 5


def test_racing_threads_create_one_handle(cpu):
    queue, made, both = cpu.queue(), [], threading.Event()

    def create():
        made.append(object())
        if len(made) == 2:
            both.set()
        both.wait(0.05)
        return made[-1]

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: queue.cached("blas", create), range(2))) == {*made}
    assert len(made) == 1


def test_a_handle_is_destroyed_after_its_queue(cpu):
    queue, destroyed = cpu.queue(), inboxes.SimpleQueue()
    queue.cached("blas", lambda: 5, destroyed.put)
    assert destroyed.empty()
    del queue
    assert destroyed.get(timeout=30) == 5


def test_a_device_without_native_streams_says_so(cpu):
    with pytest.raises(hal.UnsupportedError, match="native_streams"), hal.queue().native():
        pass
    with pytest.raises(hal.UnsupportedError, match="native_streams"):
        cpu.wrap_stream(0)


def test_an_address_is_that_of_the_first_element(cpu):
    array = hal.zeros((4, 6), "float32")
    assert array[::-1, 2:].address == array.buffer.address + 4 * 20
    with pytest.raises(ValueError, match="no one address"):
        hal.Context(["cpu"]).zeros(4).address  # noqa: B018
