"""The fast path covers the interior of a launch, and has no test left that could be hoisted."""

import attrs
import numpy as np
import passes_kernels as k
import pytest
from passes_rig import FAST_ITEMS, GPU, Engine, agree, kernel_of

import halden as hal
from halden.backend import codegen
from halden.compiler import ir, walk


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def count(block, *kinds):
    return sum(isinstance(statement, kinds) for statement in walk.statements(block))


def operators(block):
    roots = [expr for statement in walk.statements(block) for expr in walk.expressions(statement)]
    return {getattr(expr, "op", type(expr).__name__) for expr in walk.subexpressions(*roots)}


def fast_copy(body):
    """What runs if the first guard holds."""
    return next(
        statement.then
        for statement in body
        if isinstance(statement, ir.If) and statement.then != (ir.Return(),)
    )


def margins(out, a, r, n):
    i = hal.global_id(0)
    out[i] = a[i - r] + a[i + r] if r <= i < n - r else 0


def convolution(out, a, weights):
    i, j = hal.global_id()
    for p in range(weights.shape[0]):
        for q in range(weights.shape[1]):
            out[i, j] += a[i + p, j + q] * weights[p, q]


def narrowing(out):
    out[hal.global_id(0)] = 2 * hal.global_id(0) + 1


V, M = ones(60), ones(12, 20)
INTERIORS = [
    (k.triad, (V, V, V, 2.0), (60,), 60),
    (k.guarded, (V, V, np.int32(50)), (64,), 50),
    (k.shifted, (V, ones(63), 3), (60,), 60),
    (k.strided, (V, ones(200), 3, 1), (60,), 60),
    (k.pairs, (V, ones(120)), (60,), 60),
    (k.window, (V, V, 2), (60,), 56),
    (margins, (V, V, 2, 60), (60,), 56),
    (narrowing, (ones(60, dtype="int32"),), (60,), 60),
    (k.transpose, (M, ones(20, 12)), (12, 20), 240),
    (k.stencil, (M, M), (12, 20), 180),
    (k.stencil_returning, (M, M), (12, 20), 180),
    (k.stencil_clamped, (M, M), (12, 20), 180),
    (k.stencil_periodic, (M, M), (12, 20), 180),
    (k.flat, (ones(240), ones(240), 20), (12, 20), 240),
    (k.matmul, (M, ones(12, 3), ones(3, 20)), (12, 20), 240),
    (convolution, (M, ones(14, 22), ones(3, 3)), (12, 20), 240),
]


@pytest.mark.parametrize(
    ("function", "args", "shape", "interior"),
    INTERIORS,
    ids=[case[0].__name__ for case in INTERIORS],
)
def test_the_interior_runs_without_a_test(function, args, shape, interior):
    assert agree(function, args, shape)["rows"].status[FAST_ITEMS] == interior
    fast = codegen.split_rows(kernel_of(function, args, shape)).fast
    assert count(fast, ir.If) == 0
    assert not operators(fast) & {"Select", "min", "max", "div", "rem"}


def test_an_array_behind_a_flag_that_is_off_may_be_short():
    assert agree(k.optional, (V, V, ones(1), False), (60,))["rows"].status[FAST_ITEMS] == 60


def test_a_loop_between_loaded_bounds_is_checked_once():
    kernel = codegen.lower(kernel_of(k.ragged, (V, V, ones(61, dtype="int64")), (60,)))
    loops = [each for each in walk.statements(kernel.body) if isinstance(each, ir.For)]
    assert [count(loop.body, ir.If) for loop in loops] == [0, 1]


def exact_tiles(c, a, inner):
    x = hal.local_id(0)
    cells = hal.shared(4, np.float32)
    for start in range(0, inner, 4):
        cells[x] = a[start + x]
        hal.barrier()
        c[hal.global_id(0)] += cells[3 - x]
        hal.barrier()


@pytest.mark.parametrize(
    ("function", "args", "size"),
    [
        (k.tree_sum, (ones(2), ones(16)), (k.GROUP,)),
        (k.scan, (ones(16), ones(16)), (k.GROUP,)),
        (k.striding_sum, (ones(1), V, 60), (k.GROUP,)),
        (k.striding_while, (V, V), (k.GROUP,)),
        (k.tiled_matmul, (ones(8, 8), ones(8, 7), ones(7, 8)), (k.TILE, k.TILE)),
        (exact_tiles, (ones(8), ones(12), 12), (4,)),
    ],
)
def test_whole_groups_run_without_a_check_or_a_vote(function, args, size):
    shape = (2,) * len(size)
    kernel = kernel_of(function, args, shape, size)
    lowered = codegen.lower(kernel)
    *setup, choice = lowered.body
    assert count(choice.then, ir.Barrier) == count(kernel.body, ir.Barrier)
    assert kernel.words[0] not in walk.reads(choice.then)
    uniform = codegen.uniform_variables(lowered)
    assert all(leaf in uniform or leaf.kind == "group" for leaf in walk.leaves(choice.condition))

    only_fast = attrs.evolve(lowered, body=(*setup, ir.If(choice.condition, choice.then)))
    expected = agree(function, args, shape, size)["reference"]
    np.testing.assert_array_equal(Engine(only_fast)(args, shape).arrays[0], expected.arrays[0])


def accesses(function, args, shape):
    """The loads and stores of a thread's fast path, in order, and the plan."""
    grid = codegen.to_grid(kernel_of(function, args, shape), GPU)
    letters = {ir.Load: "L", ir.Store: "S"}
    fast = walk.statements(fast_copy(grid.kernel.body))
    return "".join(letters.get(type(statement), "") for statement in fast), grid.plan


@pytest.mark.parametrize(("dtype", "items"), [("float64", 4), ("float32", 4), ("uint8", 16)])
def test_a_thread_loads_all_its_items_before_it_stores(dtype, items):
    a = ones(60, dtype=dtype)
    assert accesses(k.guarded, (a, a, 60), (60,))[0] == "L" * items + "S" * items


def test_the_items_of_a_stencil_share_their_loads():
    order, plan = accesses(k.stencil, (M, M), M.shape)
    assert plan.columns
    assert order == "L" * 14 + "S" * 4


def test_a_kernel_with_a_long_loop_keeps_one_item_a_thread():
    assert accesses(k.matmul, (M, M, M), M.shape)[1].items == 1


def test_only_loads_and_local_ids_make_a_variable_differ():
    def kernel(out, n):
        same = differs = 0
        for _ in range(n):
            same += 2
            if hal.local_id(0) > same:
                differs += 1
            hal.barrier()
        out[0] = same + differs

    lowered = codegen.lower(kernel_of(kernel, (ones(1), 3), (1,), (4,)))
    uniform = codegen.uniform_variables(lowered)
    merged = [
        each for each in walk.assigned(lowered.body) if each.name.startswith(("same", "diff"))
    ]
    assert any(each in uniform for each in merged if each.name.startswith("same"))
    assert any(each not in uniform for each in merged if each.name.startswith("differs"))
    assert all(each in uniform for each in merged if each.name.startswith("same"))
