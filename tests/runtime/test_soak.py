import importlib.util
from pathlib import Path

import halden as hal


def test_a_short_soak_from_many_threads_and_tasks_gives_right_results(capsys):
    path = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    spec = importlib.util.spec_from_file_location("soak", path)
    soak = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(soak)
    with hal.use("cpu") as device:
        soak.soak(device, 50_000)
        soak.backlog(device, 3000, held=True)
        soak.backlog(device, 3000, held=False)
    assert "results right" in capsys.readouterr().out
