"""Tuples, records, methods and constants reach a backend as plain arrays and numbers."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

import halden as hal

ITEMS = 5


class Sparse(NamedTuple):
    columns: Any
    values: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Problem:
    matrix: Sparse
    shifts: tuple
    turn: complex
    bias: Any = None
    notes: Any = dataclasses.field(default_factory=list)


def scaled(value, by):
    return by * value


class Solver:
    def __init__(self, place=hal.array):
        self.out = place(np.zeros((ITEMS, 6), "float32"))
        self.gain, self.itself = np.float32(2), self

    @property
    def twice(self):
        return 2 * self.itself.gain

    @hal.kernel
    def step(self, problem, *terms, then=abs, dtype=np.int8, **named):
        i = hal.global_id(0)
        columns, values = problem.matrix
        self.out[i, 0] = self.twice * values[columns[i]]
        self.out[i, 1] = problem.shifts[0] + problem.shifts[1][1]
        self.out[i, 2] = problem.turn.real - problem.turn.imag
        self.out[i, 3] = 0 if problem.bias is None else problem.bias[i]
        self.out[i, 4] = then(sum(terms) - values[i])
        self.out[i, 5] = dtype(columns[i] * named["wide"])


def problem(seed, place=hal.array):
    rng = np.random.default_rng(seed)
    columns = rng.permutation(ITEMS).astype("int32")
    values = rng.integers(-9, 9, 2 * ITEMS).astype("float32")
    matrix = Sparse(place(columns), place(values)[::-2])
    return Problem(matrix, (seed, (True, np.int16(-seed * 3))), np.complex64(seed - 0.5j))


def options():
    return {"then": functools.partial(scaled, by=3), "wide": 100, "over": ITEMS}


def expected(seed):
    solver = Solver(np.copy)
    solver.step.interpret(problem(seed, np.copy), seed, np.uint8(7), **options())
    assert solver.out.any(axis=0).tolist() == [True, True, True, False, True, True]
    return solver.out


def test_records_are_passed_by_calls_and_through_slots(device):
    solver = Solver()
    solver.step(problem(1), 1, np.uint8(7), **options())
    np.testing.assert_array_equal(solver.out.numpy(), expected(1))

    solver.step.bind(problem(2), 2, np.uint8(7), **options())()
    np.testing.assert_array_equal(solver.out.numpy(), expected(2))

    commands = device.command_buffer()
    slots = commands.slot(like=problem(1)), commands.slot(like=1)
    commands.launch(solver.step, *slots, np.uint8(7), **options())
    commands.finish()
    for seed in (3, 4):
        hal.queue().submit(commands, [problem(seed), seed])
        np.testing.assert_array_equal(solver.out.numpy(), expected(seed))


@hal.kernel
def ends(out, numbers):
    out[0], out[1], out[2] = numbers[0], numbers[233], numbers[-1]


def test_a_call_may_have_470_words(device):
    out, commands = hal.zeros(3, "int32"), device.command_buffer()
    ends(out, tuple(range(1, 469)), over=1)
    assert out.numpy().tolist() == [1, 234, 468]
    commands.launch(ends, out, commands.slot(like=(0,) * 468), over=1)
    hal.queue().submit(commands.finish(), [tuple(range(-468, 0))])
    assert out.numpy().tolist() == [-468, -235, -1]
