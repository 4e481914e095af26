"""Compares random kernels on a device with the same functions run as plain Python.

    python -m halden.testing.random_kernels --device cpu --count 500 --seed 0

A seed names one kernel and its inputs, so `--seed S --count 1` repeats a failure. A device without
float64 gets other kernels, which have Python floats but no np.float64. With `--arrays` the seeds
name kernels that compute with whole arrays.
"""

from __future__ import annotations

import argparse
import cmath
import collections
import dataclasses
import functools
import linecache
import random
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

import halden as hal
from halden.testing import random_array_programs
from halden.testing.random_expressions import LENGTH, NAMESPACE
from halden.testing.random_programs import TOPICS, choose_topics, random_values, write_program
from halden.testing.random_statements import INEXACT, RECORDS

#: More than the widest vector of a CPU, and no multiple of any.
ITEMS = 21
FEATURES = frozenset({hal.Feature.FLOAT16})
_LARGE_EVERY = 25
_OUTPUTS = ("ints", "floats", "cells", "table")
_INPUTS = slice(3, 7)
_IMPORTS = {each.__name__: each for each in (cmath, collections, dataclasses, functools, typing)}
_EXPECTED = (IndexError, KeyError, OverflowError, ValueError)


@attrs.frozen(eq=False)
class Case:
    """A kernel, its arguments, and what plain Python makes of them."""

    seed: int
    source: str
    function: Callable[..., None]
    args: tuple[Any, ...]
    #: None, or an array that the kernel reads and writes. It is among the further arguments.
    table: Any
    outputs: tuple[Any, ...]
    #: The exception of each work item that raised one.
    errors: dict[int, Exception]


def _define(source: str, name: str, intrinsics: object) -> Any:
    namespace: dict[str, Any] = {**NAMESPACE, **_IMPORTS, "__name__": name, "hal": intrinsics}
    with warnings.catch_warnings(action="ignore"):
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return namespace["kernel"]


def _all_arguments(function: Any, args: Sequence[Any], table: Any) -> tuple[list[Any], Any]:
    further, named = function.__globals__["further"](*args[_INPUTS], table)
    return [*args, *further], named


def _run_in_python(source: str, args: Sequence[Any], table: Any) -> dict[int, Exception]:
    errors: dict[int, Exception] = {}
    intrinsics = types.SimpleNamespace(Random=hal.Random, constant=lambda value: value)
    function = _define(source, "<plain Python>", intrinsics)
    positional, named = _all_arguments(function, args, table)
    for item in range(ITEMS):
        intrinsics.global_id = lambda axis, item=item: item
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                function(*positional, **named)
        except _EXPECTED as error:
            errors[item] = error
    return errors


def make_case(seed: int, float64: bool = True, topics: Sequence[str] | None = None) -> Case:
    """By default, the seed also chooses the kernel's topics."""
    rng, large = random.Random(seed), seed % _LARGE_EVERY == 0
    chosen = choose_topics(rng, large)
    while True:
        program = write_program(rng, large, chosen if topics is None else topics, float64)
        blank = (
            np.zeros((ITEMS, RECORDS), "int64"),
            np.zeros((ITEMS, RECORDS)) if float64 else np.zeros((ITEMS, RECORDS, 3), "float32"),
            np.zeros((ITEMS, LENGTH), program.cells),
        )
        shapes = [(LENGTH, LENGTH), *[(LENGTH,)] * (len(program.inputs) - 1)]
        inputs = [random_values(rng, *each) for each in zip(program.inputs, shapes, strict=True)]
        scalars = rng.randint(1, 9), rng.uniform(-3, 3), np.int32(rng.randint(-50, 50))
        outputs, table, written = tuple(array.copy() for array in blank), None, None
        if program.table is not None:
            table = random_values(rng, program.table, (ITEMS, LENGTH))
            written = table.copy()
        errors = _run_in_python(program.source, (*outputs, *inputs, *scalars), written)
        # A kernel whose items nearly all fail would show little.
        if len(errors) <= ITEMS // 2:
            break
    name = f"<random kernel {seed}>"
    linecache.cache[name] = (len(program.source), None, program.source.splitlines(True), name)
    function, args = _define(program.source, name, hal), (*blank, *inputs, *scalars)
    return Case(seed, program.source, function, args, table, (*outputs, written), errors)


def disagreement(case: Case) -> str | None:
    """Runs the case on the current device, and says how the result differs from Python's."""
    args = [hal.array(arg) if isinstance(arg, np.ndarray) else arg for arg in case.args]
    if case.seed % 2:
        args[_INPUTS.start] = hal.array(case.args[_INPUTS.start].T.copy()).T
    table = None if case.table is None else hal.array(case.table)
    positional, named = _all_arguments(case.function, args, table)
    try:
        hal.kernel(case.function)(*positional, over=ITEMS, **named)
        hal.synchronize()
    except (hal.CompileError, hal.UnsupportedError) as error:
        return f"it was refused: {error}"
    except hal.KernelError as error:
        expected = case.errors.get(error.work_item[0]) if error.work_item else None
        if expected is None or not isinstance(error, type(expected)):
            return f"Python gives {expected!r} for the item, but the device gives: {error}"
    else:
        if case.errors:
            return f"the device raised nothing, but Python's items raise {case.errors}"
    arrays = [*args[: _INPUTS.start], table]
    for name, array, wanted in zip(_OUTPUTS, arrays, case.outputs, strict=True):
        for item, text in () if array is None else _differences(name, array.numpy(), wanted):
            if item not in case.errors:
                return text
    return None


def _differences(name: str, found: Any, wanted: Any) -> Iterator[tuple[int, str]]:
    """Each with the work item whose row it is in."""
    if found.dtype.names is not None:
        for field in found.dtype.names:
            yield from _differences(f"{name}[{field!r}]", found[field], wanted[field])
        return
    with np.errstate(invalid="ignore"):
        differs = (found != wanted) & ((found == found) | (wanted == wanted))
    if name == "floats":
        differs[:, INEXACT] &= ~np.isclose(found[:, INEXACT], wanted[:, INEXACT], 1e-5, 1e-4)
    for place in map(tuple, np.argwhere(differs).tolist()):
        yield (
            place[0],
            f"{name}{list(place)} is {found[place]!r}, but Python gives {wanted[place]!r}",
        )


def check(seed: int, topics: Sequence[str] | None = None) -> None:
    """Raises AssertionError, with the source, unless the current device agrees with Python."""
    case = make_case(seed, hal.Feature.FLOAT64 in hal.device().features, topics)
    if fault := disagreement(case):
        raise AssertionError(f"random kernel {seed}: {fault}\n\n{case.source}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m halden.testing.random_kernels",
        description="Compare random kernels on a device with plain Python.",
    )
    parser.add_argument("--device", metavar="URI", help="default: the current device")
    parser.add_argument("--count", type=int, default=100, help="kernels to run (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="of the first kernel (default: 0)")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument(
        "--topic", action="append", choices=TOPICS, help="for every kernel (default: at random)"
    )
    kinds.add_argument("--arrays", action="store_true", help="compute with whole arrays")
    options = parser.parse_args(argv)
    if options.count < 1:
        parser.error(f"--count is {options.count}, but must be at least 1")
    try:
        device = hal.device(options.device)
    except (hal.HalError, ValueError) as error:
        parser.error(str(error))
    if missing := FEATURES - device.features:
        parser.error(f"{device.uri} lacks {' and '.join(sorted(missing))}, which the kernels use")
    failures = refused = 0
    with hal.use(device):
        for seed in range(options.seed, options.seed + options.count):
            try:
                if options.arrays:
                    refused += not random_array_programs.check(seed)
                else:
                    check(seed, options.topic)
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
            except Exception as error:
                error.add_note(f"in random kernel {seed}")
                raise
    count = options.count - refused
    print(f"{count - failures} of {count} kernels agree with Python on {device.uri}")
    if refused:
        print(f"{refused} more were refused, for a limit or for a copy that stands in for a view")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
