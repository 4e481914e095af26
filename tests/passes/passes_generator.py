"""Seeded kernels that are all index arithmetic, branches and loops: what range analysis reads."""

import random

PARAMETERS = "out, a, b, m, p, q"


class Generator(random.Random):
    """`rank` is 1 or 2. A kernel for `groups`, of 4 or (2, 2) items, has barriers."""

    def __init__(self, seed, rank, groups):
        super().__init__(seed)
        self.rank, self.groups = rank, groups
        self.lines = []
        self.count = 0

    def source(self):
        ids = ["i", "j"][: self.rank]
        self.lines = [f"def kernel({PARAMETERS}):", f"    {', '.join(ids)}, = hal.global_id()"]
        self.lines += ["    total = 0", f"    x = {self.choice(['0', '3', 'i', 'p'])}"]
        if self.groups:
            place = "hal.local_id(0)" if self.rank == 1 else "2 * hal.local_id(0) + hal.local_id(1)"
            self.lines += [f"    t = {place}", "    cells = hal.shared(4, 'int64')"]
            for _ in range(2):
                self.block(1, [*ids, "t"], leaves=False)
                indent = "    "
                if self.random() < 0.5:
                    head = self.choice(
                        ["for _ in range(2):", "if p > 0:", "for _ in range(q % 3):"]
                    )
                    self.lines.append(indent + head)
                    indent += "    "
                self.lines += [f"{indent}cells[t] = total", f"{indent}hal.barrier()"]
                self.lines.append(f"{indent}total += cells[{self.index(['t'])}]")
                self.lines.append(f"{indent}hal.barrier()")
        self.block(1, ids, leaves=True)
        self.lines.append(f"    out[{', '.join(ids)}] = total + x")
        return "\n".join(self.lines) + "\n"

    def size(self):
        return self.choice(
            ["len(a)", "len(a)", "len(b)", "m.shape[0]", "m.shape[1]", "p", "q", "40"]
        )

    def offset(self, names):
        return self.choice(["1", "1", "2", "-1", "p", "q", *names])

    def index(self, names, depth=2):
        name = self.choice([*names, *names, *names, "x"])
        if depth == 0 or self.random() < 0.3:
            return name
        inner, offset, size = self.index(names, depth - 1), self.offset(names), self.size()
        return self.choice(
            [
                f"({inner} + {offset})",
                f"({inner} - {offset})",
                f"({inner} + {offset})",
                f"({inner} - {offset})",
                f"({size} - 1 - {inner})",
                f"(-1 - {inner})",
                f"({inner} * {offset})",
                f"({inner} * {size} + {name})",
                f"({inner} // {self.choice(['2', '3', '-2', 'p', size])})",
                f"({inner} % {self.choice(['4', '3', size, size])})",
                f"max({inner}, {self.choice(['0', offset])})",
                f"min({inner}, {size} - 1)",
                f"abs({inner})",
                f"({inner} & 7)",
                f"({inner} << {self.choice([1, 61, 62])})",
                f"({inner} >> 1)",
                f"int(np.int8(np.int64({inner})))",
                f"({inner} if {self.test(names, 0)} else {name})",
                f"b[{inner}]",
            ]
        )

    def test(self, names, depth=1):
        if depth and self.random() < 0.4:
            a, b = self.test(names, depth - 1), self.test(names, depth - 1)
            return self.choice([f"{a} and {b}", f"{a} or {b}", f"not ({a} and {b})"])
        edge = self.choice(["0", "1", self.size(), f"{self.size()} - {self.offset(names)}"])
        op = self.choice(["<", "<", "<=", ">", ">=", "==", "!="])
        return f"{self.index([*names, 'p'], depth)} {op} {edge}"

    def block(self, depth, names, leaves, in_loop=False):
        indent = "    " * depth
        for _ in range(self.randint(1, 3)):
            kind = self.random() * (0.6 if depth > 2 else 1)
            self.count += 1
            name = f"k{self.count}"
            if kind < 0.3:
                self.lines.append(f"{indent}total = 3 * total + a[{self.index(names)}]")
            elif kind < 0.4:
                self.lines.append(
                    f"{indent}total += m[{self.index(names)}, {self.index(names, 1)}]"
                )
            elif kind < 0.48:
                self.lines.append(f"{indent}x = {self.index([*names, 'x'])}")
            elif kind < 0.52:
                self.lines.append(f"{indent}out[{', '.join('ij'[: self.rank])}] += total + 1")
            elif kind < 0.6:
                jumps = ["total += 5", *["return"] * leaves, *["break", "continue"] * in_loop]
                self.lines.append(f"{indent}if {self.test(names)}: {self.choice(jumps)}")
            elif kind < 0.8:
                self.lines.append(f"{indent}if {self.test(names)}:")
                self.block(depth + 1, names, leaves, in_loop)
                if self.random() < 0.4:
                    self.lines.append(f"{indent}else:")
                    self.block(depth + 1, names, leaves, in_loop)
            else:
                self.loop(indent, name, names)
                self.block(depth + 1, [*names, name], leaves, in_loop=True)

    def loop(self, indent, name, names):
        """Every loop counts its rounds, since an extreme argument would make it endless."""
        start, step = self.index(names, 1), self.choice(["1", "1", "2", "3", "-1", "p", "len(b)"])
        self.lines.append(f"{indent}{name}_rounds = 0")
        if self.random() < 0.7:
            stop = self.choice([self.size(), f"{start} + 3", self.index(names, 1)])
            self.lines.append(f"{indent}for {name} in range({start}, {stop}, {step}):")
        else:
            update = self.choice([f"+= {step}", "*= 2", "//= 2", "-= 1"])
            self.lines.append(f"{indent}{name} = {self.choice([start, '1', '8'])}")
            self.lines.append(f"{indent}while {self.test([name], 0)}:")
            self.lines.append(f"{indent}    {name} {update}")
        self.lines.append(f"{indent}    {name}_rounds += 1")
        self.lines.append(f"{indent}    if {name}_rounds > 4: break")
