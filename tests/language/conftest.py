"""Kernels written as text, translated, and run by the IR evaluator, which needs no compiler."""

import builtins
import itertools
import linecache
import math
import textwrap

import numpy as np
import pytest

import halden as hal
from halden.compiler import frontend, intrinsics, status
from halden.compiler.arguments import Signature
from halden.compiler.evaluator import PreparedKernel
from halden.compiler.signature import ArrayType, ScalarType, Type
from halden.compiler.translation import Options
from halden.compiler.verifier import verify
from halden.runtime.base import reports

_numbers = itertools.count()


def _kind(arg):
    if isinstance(arg, np.ndarray):
        return ArrayType(Type(arg.dtype.name), arg.ndim)
    return ScalarType(Type(np.asarray(arg).dtype.name), not isinstance(arg, np.generic))


@pytest.fixture(scope="session")
def define():
    """`define(source, **globals)` gives the function `f` of a module with that text."""

    def make(source, **names):
        source, name = textwrap.dedent(source), f"<test kernel {next(_numbers)}>"
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        namespace = {"np": np, "math": math, "hal": intrinsics, **names}
        exec(compile(source, name, "exec"), namespace)
        return namespace["f"]

    return make


@pytest.fixture(scope="session")
def translate():
    """`translate(function, *args, group_size=None, rank=1, checked=True)`, for such arguments."""

    def make(function, *args, group_size=None, rank=1, checked=True):
        signature = Signature(tuple(map(_kind, args)), rank, group_size)
        translation = frontend.translate(function, signature, Options(checked))
        verify(translation.kernel)
        return translation

    return make


def _print_result(function, count):
    def kernel(a=None, b=None, c=None):
        print(repr(function(*(a, b, c)[:count])), end="")

    return kernel


@pytest.fixture(scope="session")
def as_kernel(translate):
    """`as_kernel(function, *samples)` gives a function of arguments like those.

    That runs `function` as IR, and returns the `repr` of the result or the exception's class.
    """
    block, output = np.zeros(status.STATUS_WORDS, "u8"), np.zeros(status.OUTPUT_WORDS, "u8")
    block[status.ROUTE], block[status.OUTPUT_ADDRESS] = block.ctypes.data, output.ctypes.data

    def make(function, *samples):
        kernel = translate(_print_result(function, len(samples)), *samples).kernel
        prepared, info = PreparedKernel(kernel), kernel.info

        def call(*args):
            words = [block.ctypes.data, 1]
            for arg, parameter in zip(args, info.parameters, strict=True):
                if parameter.bounds and not parameter.bounds[0] <= arg <= parameter.bounds[1]:
                    return OverflowError
                is_array = isinstance(arg, np.ndarray)
                words += [arg.ctypes.data, *arg.shape] if is_array else [np.asarray(arg).item()]
            block[status.CLAIM] = output[status.OUTPUT_CURSOR] = 0
            prepared(words)
            if block[status.CLAIM]:
                return getattr(builtins, info.sites[block[status.SITE]].exception)
            record = output[status.OUTPUT_RECORDS :]
            site = info.sites[record[1]]
            return reports.render(site, reports.read_values(site, record[2:66].tolist()))

        return call

    return make


@pytest.fixture(scope="session")
def as_python():
    """`as_python(function, *args)` is the `repr` of the result, or the exception's class."""

    def call(function, *args):
        try:
            with np.errstate(all="ignore"):
                return repr(function(*args))
        except Exception as error:
            return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")

    return call


@pytest.fixture
def agree(capsys):
    """`agree(function, *args, over=1)` runs it on the mock device and as plain Python.

    Both must print the same text, and leave the same bytes in each array. It gives that text.
    """

    def run(function, *args, over=1):
        kernel, results = hal.kernel(function), []
        with hal.use("mock"):
            for launch in (kernel, kernel.interpret):
                placed = [hal.array(a) if isinstance(a, np.ndarray) else a for a in args]
                launch(*placed, over=over)
                hal.synchronize()
                arrays = [a.numpy() for a in placed if isinstance(a, hal.Array)]
                results.append((capsys.readouterr().out, arrays))
        (text, found), (wanted_text, wanted) = results
        assert text.splitlines() == wanted_text.splitlines()
        for array, expected in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
        return text

    return run
