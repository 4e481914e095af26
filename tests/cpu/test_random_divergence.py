"""Random kernels that mix uniform, linear and varying integers in every kind of control flow."""

import os
import random
import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import halden as hal

SEEDS = range(int(os.environ.get("HALDEN_TEST_CPU_SEEDS", "16")))
VARIABLES = "abcd"
ITEMS = 72


class Writer:
    """`u` and `n` are the same in a whole group, and only they decide who reaches a barrier."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.group = self.rng.choice([None, None, 8, 24, 36])
        self.loops = 0

    def value(self, names, depth=2):
        if depth == 0 or self.rng.random() < 0.3:
            return self.rng.choice([*names, str(self.rng.randint(-3, 9))])
        a, b = self.value(names, depth - 1), self.value(names, depth - 1)
        forms = [f"{a} + {b}", f"{a} - {b}", f"{a} + n", f"{a} * 2", f"{a} % 19", f"{a} // 3"]
        forms += [f"x[{a} % {ITEMS}]", f"min({a}, {b})", f"{a} if {self.test(names, 0)} else {b}"]
        return f"({self.rng.choice(forms)})"

    def test(self, names, depth=1):
        names = self.rng.choice([names, ["u", "n"]])
        op = self.rng.choice(["<", ">=", "!=", "% 3 <", "% 4 ==", "& 16 >"])
        return f"({self.value(names, depth)} {op} {self.value(names, 0)})"

    def block(self, names, depth, in_loop, together):
        lines = []
        for _ in range(self.rng.randint(1, 3) if depth else 6):
            lines += self.statement(names, depth, in_loop, together)
        return ["    " + line for line in lines]

    def statement(self, names, depth, in_loop, together):
        rng, target = self.rng, self.rng.choice(VARIABLES)
        kind = rng.choice(
            ["assign"] * 3 + ["store", "jump", "swap"] + ["if", "for", "while"] * (depth < 3)
        )
        joint = together and rng.random() < 0.5
        deciding = ["u", "n"] if joint else names
        if kind == "swap" and together:
            load = f"{target} = shared[{self.value(names)} % {self.group}]"
            store = f"shared[hal.local_id(0)] = {self.value(names)}"
            return [store, "u = (u * 3 + 1) % 7", "hal.barrier()", load, "hal.barrier()"]
        if kind == "store":
            return [f"out[{rng.randrange(4)}, i] += {self.value(names)}"]
        if kind == "jump" and (
            jumps := ["break", "continue"] * in_loop + ["return"] * (not self.group)
        ):
            return [f"if {self.test(names)}:", "    " + rng.choice(jumps)]
        if kind == "if":
            arms = [self.block(names, depth + 1, in_loop, joint) for _ in range(2)]
            return [
                f"if {self.test(deciding)}:",
                *arms[0],
                *["else:", *arms[1]] * rng.randint(0, 1),
            ]
        if kind in ("for", "while"):
            self.loops += 1
            k, count = f"k{self.loops}", f"{self.value(deciding, 1)} % 4"
            body = self.block([*names, k], depth + 1, not joint, joint)
            if kind == "for":
                return [f"for {k} in range({count}):", *body]
            return [f"{k} = 0", f"while {k} < {count}:", f"    {k} += 1", *body]
        # Only a value that cannot feed on itself may grow unchecked.
        if rng.random() < 0.5:
            return [f"{target} = {self.value(['i', 'u', 'n'])}"]
        return [rng.choice([f"{target} = {self.value(names)} % 4093", f"{target} += u"])]

    def source(self):
        head = ["i, u = hal.global_id(0), n", "a, b, c, d = i, 2 * i, n, x[i]"]
        if self.group:
            head += [f"shared = hal.shared({self.group}, 'int64')", "u += hal.group_id(0)"]
        body = self.block([*VARIABLES, "i", "u", "n"], 0, False, bool(self.group))
        tail = [f"    out[{row}, i] += {name}" for row, name in enumerate(VARIABLES)]
        top = ["import halden as hal", "@hal.kernel", "def kernel(out, x, n):"]
        return "\n".join([*top, *("    " + line for line in head), *body, *tail, ""])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_agrees_with_python(seed, tmp_path):
    writer = Writer(seed)
    (tmp_path / "random_kernel.py").write_text(source := writer.source())
    kernel = runpy.run_path(str(tmp_path / "random_kernel.py"))["kernel"]
    size = writer.group
    launch = {"groups": ITEMS // size, "group_size": size} if size else {"over": ITEMS}
    x, expected = np.random.default_rng(seed).integers(-9, 30, ITEMS), np.zeros((4, ITEMS), "int64")
    out = hal.array(expected)
    kernel(out, hal.array(x), 5, **launch)
    kernel.interpret(expected, x, 5, **launch)
    assert_array_equal(out.numpy(), expected, err_msg=source)
