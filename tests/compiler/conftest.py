import itertools

import numpy as np
import pytest

from halden.compiler import ir, status
from halden.compiler.signature import ArrayType, KernelInfo, Parameter, Type
from halden.records import Frame


class Sketch:
    """Builds IR by hand over one-dimensional arrays, and holds the memory to run it on."""

    def __init__(self, *arrays, group_size=None, sites=(), rank=1):
        self.arrays = arrays
        kinds = [Type(array.dtype.name) for array in arrays]
        parameters = tuple(
            Parameter(f"p{n}", ArrayType(kind, 1), True, True) for n, kind in enumerate(kinds)
        )
        location = Frame("k.py", 1, "k", "def k():")
        self.info = KernelInfo("k", parameters, rank, group_size, location, sites)
        self.words = tuple(ir.Var(f"w{n}", kind) for n, kind in enumerate(self.info.word_types))
        self.memory = [
            ir.Global(self.words[first], kind)
            for first, kind in zip(self.info.first_words, kinds, strict=True)
        ]
        self._numbers = itertools.count()
        self.status = np.zeros(status.STATUS_WORDS, "uint64")
        self.output = np.zeros(status.OUTPUT_WORDS, "uint64")
        self.mailbox = np.zeros(status.MAILBOX_WORDS, "uint64")
        self.status[status.ROUTE] = self.status.ctypes.data
        self.status[status.OUTPUT_ADDRESS] = self.output.ctypes.data
        self.status[status.MAILBOX_ADDRESS] = self.mailbox.ctypes.data

    def var(self, kind):
        return ir.Var(f"v{next(self._numbers)}", kind)

    def kernel(self, *body, scratch=()):
        return ir.Kernel(self.info, self.words, body, scratch)

    def launch(self, *shape):
        words = [self.status.ctypes.data, *shape]
        for array in self.arrays:
            words += [array.ctypes.data, array.size]
        return words


@pytest.fixture
def sketch():
    return Sketch
