"""Runs a kernel in the evaluator before and after the passes, on guarded copies of its arrays."""

import functools

import attrs
import numpy as np

from halden.backend import codegen
from halden.compiler import ir, status, walk
from halden.compiler.arguments import Signature
from halden.compiler.evaluator import PreparedKernel
from halden.compiler.frontend.entry import translate
from halden.compiler.signature import ArrayType, Parameter, ScalarType, Type
from halden.compiler.translation import Options

NATIVE = ir.LIBRARY_MATH
#: Small groups and a tiny grid, so that small launches have whole tiles and are split.
SMALL = codegen.GridTarget(max_grid=(3, 2, 3), max_group_size=(256, 8, 2), group_items=8)
GPU = codegen.GridTarget(max_grid=(2**31 - 1, 65535, 65535))
#: A word after the status block, in which the rig counts the items that take a fast path.
FAST_ITEMS = status.STATUS_WORDS


def argument_type(value):
    if isinstance(value, np.ndarray):
        rows = value.ndim > 1 and value.strides[-1] == value.itemsize
        layout = "c" if value.flags.c_contiguous else "rows" if rows else "any"
        return ArrayType(Type(value.dtype.name), value.ndim, layout)
    if isinstance(value, np.generic):
        return ScalarType(Type(value.dtype.name))
    return ScalarType({bool: Type.BOOL, int: Type.I64, float: Type.F64}[type(value)], weak=True)


@functools.cache
def _translate(function, signature, checked):
    return translate(function, signature, Options(checked)).kernel


def kernel_of(function, args, shape, group_size=None, checked=True):
    signature = Signature(tuple(map(argument_type, args)), len(shape), group_size)
    return _translate(function, signature, checked)


class Launch:
    """The words of a launch, over private copies of the arrays that keep their strides."""

    def __init__(self, args, shape):
        self.status = np.zeros(status.STATUS_WORDS + 1, np.uint64)
        self.output = np.zeros(status.OUTPUT_WORDS, np.uint64)
        self.status[status.ROUTE] = self.status.ctypes.data
        self.status[status.OUTPUT_ADDRESS] = self.output.ctypes.data
        self.words = [self.status.ctypes.data, *shape]
        self.arrays = []
        for value in args:
            if not isinstance(value, np.ndarray):
                self.words.append(value.item() if isinstance(value, np.generic) else value)
                continue
            owner = value if value.base is None else value.base
            offset = value.ctypes.data - owner.ctypes.data if value.size else 0
            copy = np.ndarray(value.shape, value.dtype, owner.copy(), offset, value.strides)
            strides = [stride // copy.itemsize for stride in copy.strides]
            self.arrays.append(copy)
            self.words += [copy.ctypes.data, *copy.shape]
            self.words += strides[: argument_type(value).stride_words]
        blocks = [self.status, self.output, *self.arrays]
        self._spans = [np.lib.array_utils.byte_bounds(each) for each in blocks if each.size]

    def allows(self, address, size):
        return any(low <= address and address + size <= high for low, high in self._spans)

    @property
    def report(self):
        if not self.status[status.CLAIM]:
            return None
        return tuple(self.status[status.KERNEL_ID : status.STATUS_WORDS].tolist())


class Engine:
    """One form of a kernel. Any access outside the arrays of its launch fails the test."""

    def __init__(self, kernel, lowered=True):
        codegen.verify(kernel, lowered=lowered)
        self._prepared = PreparedKernel(kernel, on_access=self._on_access)

    def _on_access(self, address, size, writes):
        assert self._launch.allows(address, size), "an access outside every array"

    def __call__(self, args, shape):
        self._launch = Launch(args, shape)
        self._run(self._launch.words, shape)
        return self._launch

    def _run(self, words, shape):
        self._prepared(words)


class RowsEngine(Engine):
    def __init__(self, kernel):
        rows = codegen.split_rows(kernel, NATIVE)
        column = ir.Id("global", kernel.info.rank - 1)
        inside = ir.Binary(
            "and", ir.Compare("le", rows.start, column), ir.Compare("lt", column, rows.stop)
        )
        count = ir.Atomic(
            ir.Var("rig0", Type.U64),
            "add",
            ir.Global(kernel.words[0], Type.U64),
            ir.Const(FAST_ITEMS, Type.I64),
            ir.Const(1, Type.U64),
        )
        body = (*rows.setup, ir.If(inside, (count, *rows.fast), rows.kernel.body))
        super().__init__(attrs.evolve(rows.kernel, body=body))


class GridEngine(Engine):
    """Restates a grid kernel as a group kernel of rank 3, whose words are all scalars."""

    def __init__(self, kernel, target=SMALL):
        grid = codegen.to_grid(kernel, target, NATIVE)
        self.plan = codegen.Plan.from_json(grid.plan.to_json())
        self._target = target
        first, *rest = grid.kernel.words
        info = attrs.evolve(
            kernel.info,
            rank=3,
            group_size=self.plan.group_size[::-1],
            parameters=tuple(Parameter(word.name, ScalarType(word.type)) for word in rest),
        )
        ids = {ir.Id(kind, a): ir.Id(kind, 2 - a) for kind in ("local", "group") for a in range(3)}
        words = (first, *(ir.Var(f"rig{axis}", Type.I64) for axis in range(3)), *rest)
        body = walk.substitute(grid.kernel.body, ids)
        self._kernel = ir.Kernel(info, words, body, grid.kernel.scratch)
        super().__init__(self._kernel)

    def last_group(self, args, shape):
        """Runs only the last group of the last grid."""
        grid, extra = self.plan.launches(shape)[-1]
        ids = {ir.Id("group", 2 - axis): ir.Const(n - 1, Type.I64) for axis, n in enumerate(grid)}
        kernel = attrs.evolve(self._kernel, body=walk.substitute(self._kernel.body, ids))
        launch = Launch(args, shape)
        codegen.evaluate(kernel, [launch.words[0], 1, 1, 1, *launch.words[1:], *extra])
        return launch

    def _run(self, words, shape):
        for grid, extra in self.plan.launches(shape):
            assert all(0 < n <= most for n, most in zip(grid, self._target.max_grid, strict=True))
            self._prepared([words[0], *grid[::-1], *words[1:], *extra])


@functools.cache
def engines(kernel):
    """The front end's kernel, and every lowered form of it by name."""
    lowered = {"lower": Engine(codegen.lower(kernel, NATIVE)), "grid": GridEngine(kernel)}
    if kernel.info.group_size is None:
        lowered["rows"] = RowsEngine(kernel)
    return Engine(kernel, lowered=False), lowered


def _essence(report, info):
    """A report without the words that its site does not use."""
    kernel_id, site, *rest = report
    values = rest[status.VALUES - status.WORK_ITEM :][: len(info.sites[site].types)]
    return kernel_id, site, tuple(rest[: info.rank]), tuple(values)


def _report_of(kernel, place, args, shape):
    """What the front end's kernel reports if only the item, or group, at `place` runs."""
    sizes = kernel.info.group_size
    skips = []
    for axis, at in enumerate(place):
        own = ir.Id("group" if sizes else "global", axis)
        wanted = ir.Const(at // sizes[axis] if sizes else at, Type.I64)
        skips.append(ir.If(ir.Compare("ne", own, wanted), (ir.Return(),)))
    alone = attrs.evolve(kernel, body=(*skips, *kernel.body))
    return Engine(alone, lowered=False)(args, shape).report


def agree(function, args, shape, group_size=None, may_stop_early=False):
    """Asserts that every lowered form does what the front end's kernel does. Returns the runs.

    A failed group stops on reaching a branch or loop that holds a barrier, while the evaluator goes
    on until it meets one. With `may_stop_early`, a failed launch need only be reported.
    """
    kernel = kernel_of(function, args, shape, group_size)
    reference, lowered = engines(kernel)
    expected = reference(args, shape)
    runs = {"reference": expected}
    for name, engine in lowered.items():
        found = runs[name] = engine(args, shape)
        where = f"{name}: {function.__name__} over {shape}, with words {found.words}"
        assert (found.report is None) == (expected.report is None), where
        if may_stop_early and found.report is not None:
            continue
        for ours, theirs in zip(found.arrays, expected.arrays, strict=True):
            np.testing.assert_array_equal(ours, theirs, where)
        if found.report is not None:
            report, wanted = (_essence(each.report, kernel.info) for each in (found, expected))
            if report[2] != wanted[2]:
                wanted = _essence(_report_of(kernel, report[2], args, shape), kernel.info)
            assert report == wanted, where
        used = int(expected.output[status.OUTPUT_CURSOR]) + status.OUTPUT_RECORDS + 1
        assert sorted(found.output[:used]) == sorted(expected.output[:used]), where
    return runs
