"""Compares random kernels on a device with the same functions run as plain Python.

    python -m halden.testing.random_kernels --device cpu --count 500 --seed 0

A seed names one kernel and its inputs, so `--seed S --count 1` repeats a failure. A device without
float64 gets other kernels, which have Python floats but no np.float64.
"""

from __future__ import annotations

import argparse
import linecache
import math
import random
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

import halden as hal
from halden.testing.random_programs import LENGTH, RECORDS, random_values, write_program

#: More than the widest vector of a CPU, and no multiple of any.
ITEMS = 21
FEATURES = frozenset({hal.Feature.FLOAT16})
_LARGE_EVERY = 25
_OUTPUTS = ("ints", "floats", "cells")
_EXPECTED = (IndexError, KeyError, OverflowError, ValueError)


@attrs.frozen(eq=False)
class Case:
    """A kernel, its arguments, and what plain Python makes of them."""

    seed: int
    source: str
    function: Callable[..., None]
    args: tuple[Any, ...]
    outputs: tuple[Any, ...]
    #: The exception of each work item that raised one.
    errors: dict[int, Exception]


def _define(source: str, name: str, intrinsics: object) -> Any:
    namespace: dict[str, Any] = {"np": np, "math": math, "hal": intrinsics}
    with warnings.catch_warnings(action="ignore"):
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return namespace["kernel"]


def _run_in_python(source: str, args: Sequence[Any]) -> dict[int, Exception]:
    errors: dict[int, Exception] = {}
    intrinsics = types.SimpleNamespace()
    function = _define(source, "<plain Python>", intrinsics)
    for item in range(ITEMS):
        intrinsics.global_id = lambda axis, item=item: item
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                function(*args)
        except _EXPECTED as error:
            errors[item] = error
    return errors


def make_case(seed: int, float64: bool = True) -> Case:
    rng = random.Random(seed)
    while True:
        program = write_program(rng, large=seed % _LARGE_EVERY == 0, float64=float64)
        blank = (
            np.zeros((ITEMS, RECORDS), "int64"),
            np.zeros((ITEMS, RECORDS)) if float64 else np.zeros((ITEMS, RECORDS, 3), "float32"),
            np.zeros((ITEMS, LENGTH), program.cells),
        )
        shapes = [(LENGTH, LENGTH), *[(LENGTH,)] * (len(program.inputs) - 1)]
        inputs = [random_values(rng, *each) for each in zip(program.inputs, shapes, strict=True)]
        scalars = rng.randint(1, 9), rng.uniform(-3, 3), np.int32(rng.randint(-50, 50))
        outputs = tuple(array.copy() for array in blank)
        errors = _run_in_python(program.source, (*outputs, *inputs, *scalars))
        # A kernel whose items nearly all fail would show little.
        if len(errors) <= ITEMS // 2:
            break
    name = f"<random kernel {seed}>"
    linecache.cache[name] = (len(program.source), None, program.source.splitlines(True), name)
    function = _define(program.source, name, hal)
    return Case(seed, program.source, function, (*blank, *inputs, *scalars), outputs, errors)


def disagreement(case: Case) -> str | None:
    """Runs the case on the current device, and says how the result differs from Python's."""
    args = [hal.array(arg) if isinstance(arg, np.ndarray) else arg for arg in case.args]
    if case.seed % 2:
        args[len(_OUTPUTS)] = hal.array(case.args[len(_OUTPUTS)].T.copy()).T
    try:
        hal.kernel(case.function)(*args, over=ITEMS)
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
    for name, array, wanted in zip(_OUTPUTS, args, case.outputs, strict=False):
        found = array.numpy()
        differs = (found != wanted) & ((found == found) | (wanted == wanted))
        for place in map(tuple, np.argwhere(differs).tolist()):
            if place[0] not in case.errors:
                return (
                    f"{name}{list(place)} is {found[place]!r}, but Python gives {wanted[place]!r}"
                )
    return None


def check(seed: int) -> None:
    """Raises AssertionError, with the source, unless the current device agrees with Python."""
    case = make_case(seed, hal.Feature.FLOAT64 in hal.device().features)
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
    options = parser.parse_args(argv)
    if options.count < 1:
        parser.error(f"--count is {options.count}, but must be at least 1")
    try:
        device = hal.device(options.device)
    except (hal.HalError, ValueError) as error:
        parser.error(str(error))
    if missing := FEATURES - device.features:
        parser.error(f"{device.uri} lacks {' and '.join(sorted(missing))}, which the kernels use")
    failures = 0
    with hal.use(device):
        for seed in range(options.seed, options.seed + options.count):
            try:
                check(seed)
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
            except Exception as error:
                error.add_note(f"in random kernel {seed}")
                raise
    print(
        f"{options.count - failures} of {options.count} kernels agree with Python on {device.uri}"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
