"""NumPy's routines keep to the cores that halden has, and leave NumPy as they found it."""

import pytest


def test_blas_is_held_to_one_thread_on_each_of_haldens_cores(run_child):
    source = """
        import threading
        import numpy as np
        import threadpoolctl
        import halden as hal

        def blas_threads():
            return [each["num_threads"] for each in threadpoolctl.threadpool_info()]

        def spy(*args, real=np.matmul, **named):
            seen.append((threading.get_ident(), *blas_threads()))
            together.wait(60)
            return real(*args, **named)

        before = blas_threads()
        seen, together, np.matmul = [], threading.Barrier(3), spy
        a = np.random.default_rng(0).integers(-9, 9, (500, 500)).astype("float32")
        x = hal.array(a, device="cpu")
        assert ((x @ x).numpy() == a @ a).all()
        print(len(set(seen)), {count for _, count in seen}, blas_threads() == before)
        with threadpoolctl.threadpool_limits(7):
            print(blas_threads())
    """
    done = run_child(source, env={"HALDEN_CPU_THREADS": 3, "OPENBLAS_NUM_THREADS": None})
    assert done.stdout == "3 {1} True\n[7]\n"


@pytest.mark.parametrize("threads", [1, 6])
def test_every_way_to_cut_the_work_gives_numpys_result(run_child, threads):
    source = """
        import numpy as np
        import halden as hal
        import halden.numpy as xp
        from halden_cpu import blas_threads

        blas_threads.PART_SECONDS = 1e-7
        rng = np.random.default_rng(0)

        def same(name, *given, **options):
            ours, theirs = (eval(f"m.{name}", {"m": m}) for m in (xp, np))
            result = ours(*map(hal.array, given), **options).numpy()
            np.testing.assert_allclose(result, theirs(*given, **options), atol=1e-9, err_msg=name)

        for _ in range(150):
            *batch, m, k, n = map(int, rng.choice([1, 1, 2, 5, 7, 20], rng.integers(3, 6)))
            a, b = rng.random((*batch, m, k)), rng.random((*batch, k, n))
            same("matmul", a, b)
            same("matmul", np.tile(a, 130), np.tile(b, (130, 1)))
            same("sort", a)
            same("fft.fftn", a + 1j)
            same("fft.rfft", a, axis=int(rng.integers(a.ndim)))
        for count in 1, 4, 9:
            same("linalg.inv", rng.random((count, 5, 5)) + np.eye(5))
    """
    run_child(source, env={"HALDEN_CPU_THREADS": threads, "HALDEN_DEVICE": "cpu"})
