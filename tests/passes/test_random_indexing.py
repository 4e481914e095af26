"""Range analysis and hoisting never drop a check that fails, nor change a result."""

import os
import random
import runpy

import numpy as np
import pytest
from passes_generator import Generator
from passes_rig import agree

#: For a longer search, set this to a range such as 1000:5000.
SEEDS = range(*map(int, os.environ.get("HALDEN_PASS_SEEDS", "0:40").split(":")))
EXTREMES = [2**63 - 1, 2**63 - 20, -(2**63), -(2**63) + 9, 2**62, -(2**62), 2**59, 2**31, 2**32]


def arguments(draw, shape):
    values = np.random.default_rng(draw.getrandbits(32))

    def extent():
        return max(draw.choice([max(shape) + draw.randint(-2, 2), 3 * max(shape), 0, 41, 90]), 0)

    def scalar():
        return draw.choice(EXTREMES) if draw.random() < 0.25 else draw.choice([extent(), -1, 1, 2])

    a, b = (values.integers(-4, 9, extent()) for _ in range(2))
    m = values.integers(0, 9, (extent(), extent()))
    if draw.random() < 0.1:
        m = np.empty((0, 2**59), "int64")
    return np.zeros(shape, "int64"), a, b, m, scalar(), scalar()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_indexing(seed, tmp_path):
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 1, 2]), draw.random() < 0.3
    source = Generator(seed, rank, groups).source()
    print(source)
    path = tmp_path / "generated.py"
    path.write_text(f"import numpy as np\nimport halden as hal\n{source}")
    kernel = runpy.run_path(str(path))["kernel"]
    for _ in range(10):
        shape = draw.choice([(4,), (36,), (40,)] if rank == 1 else [(2, 18), (6, 8), (10, 4)])
        group_size = ((4,) if rank == 1 else (2, 2)) if groups else None
        launch = tuple(np.floor_divide(shape, group_size or 1).tolist())
        agree(kernel, arguments(draw, shape), launch, group_size, may_stop_early=groups)
