"""A DLPack producer and consumer written from dlpack.h, which share no code with halden's."""

import ctypes
import struct
import threading

import numpy as np
import pytest

import halden as hal

TENSOR = "PiiiBBHPPQ"
FIELDS = ("data", "device_type", "device_id", "ndim", "code", "bits", "lanes", "shape", "strides")
Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
get_name = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
get_pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


class Producer:
    """Offers the memory of `base`, as int32 unless `fields` say otherwise, and counts releases."""

    #: A deleter may run after its test has ended.
    everlasting = []  # noqa: RUF012

    def __init__(self, base, shape, strides=None, offset=0, version=(1, 0), flags=0, **fields):
        self.everlasting.append(self)
        self.base, self.version, self.releases = base, version, 0
        self.released = threading.Event()
        self._deleter = Deleter(self._release)
        self._shape = np.array(shape, "int64")
        self._strides = None if strides is None else np.array(strides, "int64")
        addresses = self._shape.ctypes.data, 0 if strides is None else self._strides.ctypes.data
        values = base.ctypes.data, 1, 0, len(shape), 0, 32, 1, *addresses
        self.fields = dict(zip(FIELDS, values, strict=True)) | fields
        tensor = struct.pack(TENSOR, *self.fields.values(), offset)
        deleter = ctypes.cast(self._deleter, ctypes.c_void_p).value
        if version is None:
            name, managed = b"dltensor", tensor + struct.pack("PP", 0, deleter)
        else:
            name, managed = b"dltensor_versioned", struct.pack("IIPPQ", *version, 0, deleter, flags)
            managed += tensor
        self._name, self._managed = map(ctypes.create_string_buffer, (name, managed))

    def __dlpack_device__(self):
        return self.fields["device_type"], self.fields["device_id"]

    def __dlpack__(self, stream=None, **newer):
        if newer and self.version is None:
            raise TypeError("unexpected keyword")
        assert stream is None
        return new_capsule(self._managed, self._name, None)

    def _release(self, pointer):
        self.releases += 1
        self.released.set()


@pytest.fixture
def producer():
    return Producer


@pytest.fixture
def read_capsule():
    """Gives a capsule's name, flags and tensor fields, and leaves it unconsumed."""

    def read(capsule):
        name = get_name(capsule)
        pointer, flags = get_pointer(capsule, name), None
        if name == b"dltensor_versioned":
            *_, flags = struct.unpack("IIPPQ", ctypes.string_at(pointer, 32))
            pointer += 32
        values = struct.unpack(TENSOR, ctypes.string_at(pointer, 48))
        return dict(zip((*FIELDS, "offset"), values, strict=True), name=name, flags=flags)

    return read


@pytest.fixture
def cpu():
    """The CPU, made current with a new queue."""
    queue = hal.device("cpu").queue()
    with hal.use(queue):
        yield queue.device
    queue.synchronize(timeout=60)


@pytest.fixture
def gate():
    """`gate(queue, writes=...)` stops a queue, with its place in the order, until it is set."""
    events = []

    def close(queue, **arrays):
        events.append(threading.Event())
        queue.call(events[-1].wait, **arrays)
        return events[-1]

    yield close
    for event in events:
        event.set()
