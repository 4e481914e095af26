"""Control flow, tuples and helpers give Python's values, types and exceptions."""

import collections
import enum
import operator
import types

import numpy as np
import pytest

X = np.array([3, -1, 0, 7, 2], "int32")
Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.IntEnum):
    FAST = 2


class Scaler:
    factor = 3

    def scale(self, value):
        return value * self.factor


GLOBALS = {
    "PAIR": Pair(-1, 2.5),
    "TABLE": (5, -6, 7),
    "SETTINGS": types.SimpleNamespace(depth=4, name="fast"),
    "Mode": Mode,
    "SCALER": Scaler(),
    "operator": operator,
}

#: The bodies of `f(x, n)`, each run for several `n`.
PROGRAMS = {
    "a list that is only read passes for a tuple": """
        total = 0
        for step in [-1, n, x[0]]:
            total += step
        a, b = [n, 2.5]
        return total, a, b, max([n, x[1], 1]), sum(v * v for v in [n, 2])
    """,
    "tuples are ordered by the first pair that differs": """
        pair = (x[4], n)
        return pair < (2, 1), pair >= (n, 2), pair <= (2, n), pair > (2,), (n, pair) < (1, (2, 2))
    """,
    "a variable changes type in straight-line code": """
        v = n
        v = v + x[0]
        w = v
        v = v / 2
        return v, w, v > 1
    """,
    "a variable keeps the type of its path": """
        v = 0
        if n > 1:
            v = np.uint8(n)
        elif n < 0:
            v = 2.5 * n
        return v, v - 3, v * v, -v
    """,
    "an integer sum starts as a Python int": """
        total = 0
        for k in range(n):
            if x[k] < 5:
                total += x[k]
        return total, total + 2**40 if n < 1 else 0
    """,
    "a computed float is never narrowed at a join": """
        t = 0.0
        for k in range(n):
            t += 0.1
            if k == 3:
                t = np.float32(k)
        return t
    """,
    "a float too large for the other type is kept": "return 1e300 if n > 0 else np.float32(n)",
    "types ripple through several rounds": """
        a = b = c = d = e = g = h = j = 1
        for k in range(n + 4):
            a, b, c, d, e, g, h, j = b, c, d, e, g, h, j, x[1]
        return a, d
    """,
    "variables swap around a loop": """
        a, b = 0, 1
        for _ in range(n):
            a, b = b, a + b
        return a, b
    """,
    "a value from the round before": """
        for k in range(n):
            if k:
                gap = x[k] - before
            before = x[k]
        return gap
    """,
    "the loop variable survives, and assigning it changes no count": """
        rounds = 0
        for k in range(n):
            k, n, rounds = k * 10, 1, rounds + 1
        return k, rounds
    """,
    "ranges of every direction": """
        total = 0
        for k in range(7, -n - 3, n - 2):
            total = total * 3 + k
        return total, len(range(n, 9, 4)), len(range(2, n, -1))
    """,
    "for with else": """
        for k, value in enumerate(x, 1):
            if value == n:
                found = k
                break
        else:
            found = -1
        return found
    """,
    "while with else and continue": """
        k = total = 0
        while (k := k + 1) < n:
            if k == 2:
                continue
            if k == 4:
                break
            total += k
        else:
            total += 100
        return k, total
    """,
    "an inner else leaves the outer loop": """
        for a in range(4):
            for b in range(a):
                if b == n:
                    break
            else:
                if a > 1:
                    break
                continue
            n += 1
        return a, n
    """,
    "returns from nested loops": """
        for a in range(3):
            while True:
                if a + 1 == n:
                    return a, 1.5
                if a == 2 and n == 0:
                    return x[a], n
                break
        if n > 3:
            if n == 5:
                return 5, 5
            n = -n
        return n, True
    """,
    "a loop that only returns": """
        for a in range(2):
            while True:
                n += 1
                if n > 2:
                    return n + a
        return -1
    """,
    "and and or skip what would fail": "return n != 0 and 6 // n, n >= 5 or x[n], not n",
    "a chain of comparisons stops early": """
        return 0 < n < 10 // n <= 5, -2 < x[n % 5] != n
    """,
    "helpers take defaults, keywords and stars": """
        def add(a, /, b=10, *rest, scale=2):
            return (a + b + sum(rest)) * scale
        return add(n), add(n, scale=1, b=x[0]), add(*TABLE, n)
    """,
    "a nested function sees later values": """
        get = lambda offset=n: n + offset
        for _ in range(2):
            n += 1
            last = get()
        return last, get(0)
    """,
    "functions are values": """
        def fold(function, start):
            for value in x:
                start = function(start, value)
            return start
        def adder(amount):
            return lambda v: v + amount
        return fold(max, n), fold(operator.add, n), adder(n)(1)
    """,
    "tuples": """
        t = (n, (1.5, x[0])) + (True,) * 2
        a, (b, c), _, _ = t
        return t[1:], len(t), c, t[::-2], (a, b) == (2, 1.5), n in (1, 2), n not in [3]
    """,
    "a tuple takes a run-time index": "return TABLE[n], (1, np.int8(2), x[0])[n]",
    "loops over tuples": """
        total = 0
        for function, weight in ((abs, 1), (float, 2)):
            total += function(n) * weight
        for value in TABLE:
            if value > n + 4:
                break
            total += value
        return total
    """,
    "generator expressions": """
        k = 9
        return (
            sum(x[k] * j for k in range(n) if k != 1 for j in range(k)),
            any(v == n for v in x),
            all(x[k] > -5 for k in range(n)),
            tuple(v * n for v in TABLE),
            k,
        )
    """,
    "the least of nothing": "return min(v for v in x if v > n + 2), max(TABLE), min(n, 2, x[0])",
    "slices": """
        total = 0
        for view in (x[n:], x[:n], x[n::-2], x[1:n:2], x[-9:9][...]):
            total = total * 7 + len(view) + sum(int(v) for v in view)
        return total
    """,
    "unpacking an array": """
        a, b = x[:n]
        return a, b
    """,
    "zip": "return sum(a * b for a, b in zip(x[n:], reversed(range(4)), strict=n > 2))",
    "captured constants": """
        if SETTINGS.name == "fast" and x.dtype == np.int32 and PAIR is not None:
            most = np.iinfo(x.dtype).max
            return PAIR.high * SETTINGS.depth, n == Mode.FAST, SCALER.scale(n), most
        return [][0]
    """,
    "ints past 64 bits": """
        mask = 2**64 - 1
        h = np.uint64(0x9E3779B97F4A7C15) * np.uint64(x[n % 5]) & mask
        return h, h / 2**64, h > 1 << 63, n < 2**70, h == -(2**70), mask >> 60, float(10**30)
    """,
    "methods of numbers": """
        v = np.float32(n)
        return v.view(np.uint32), v.astype("int8"), v.item(), n.bit_length(), x[1].bit_count()
    """,
    "types as values": "return type(x[0])(n), x.dtype.type(n), np.finfo('float32').eps",
    "annotations mean nothing": """
        v: np.int8 = 1000 * n
        w: float
        return v
    """,
    "a helper that always raises": """
        def never():
            raise NotImplementedError
        return n if n > 0 else never()
    """,
    "assert evaluates its message only on failure": """
        assert n != 2, f"{x[n]}"
        assert n != 3, x[100]
        return n
    """,
    "negative powers of constants": "return (n or 1) ** -1, 2**-2, 2 ** abs(n)",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_means_what_it_does_in_python(define, as_kernel, as_python, name):
    body = PROGRAMS[name]
    function = define(f"def f(x, n):{body if chr(10) in body else ' ' + body}", **GLOBALS)
    kernel = as_kernel(function, X, 0)
    wanted = [as_python(function, X, n) for n in range(-2, 7)]
    assert [kernel(X, n) for n in range(-2, 7)] == wanted
    assert any(isinstance(each, str) for each in wanted)


def test_a_constant_takes_the_float_type_that_it_meets_only_if_that_holds_it(define, as_kernel):
    kernel = as_kernel(define("def f(v): return max(v, 0.1), max(v, 0)"), np.float32(0))
    assert kernel(np.float32(-1)) == repr((0.1, np.float32(0)))


def test_a_python_int_to_a_negative_power_raises_at_run_time(define, as_kernel):
    kernel = as_kernel(define("def f(n): return 2**n"), 0)
    assert (kernel(3), kernel(-1)) == ("8", ValueError)


def test_an_error_is_the_nearest_built_in_exception(define, translate):
    class DivergedError(FloatingPointError):
        pass

    function = define("def f(n): raise Error('at', n)", Error=DivergedError)
    (site,) = translate(function, 1).kernel.info.sites
    assert (site.exception, site.parts[0]) == ("FloatingPointError", "DivergedError: ('at', ")
