"""Libraries that follow the array API standard compute on halden's arrays.

They read their setting when they are imported, so each test needs a process of its own.
"""

import os


def test_scipy_and_scikit_learn_leave_their_results_on_the_device(run_child):
    source = """
        import numpy as np
        import sklearn
        from scipy.special import softmax
        from scipy.stats import zscore
        from sklearn.preprocessing import StandardScaler

        import halden as hal

        sklearn.set_config(array_api_dispatch=True)
        a = np.random.default_rng(0).normal(3, 2, (20, 5))
        x = hal.array(a, device="mock")
        for function in (StandardScaler().fit_transform, zscore, lambda x: softmax(x, axis=0)):
            result = function(x)
            np.testing.assert_allclose(result.numpy(), function(a), atol=1e-9, strict=True)
            print(result.device is x.device)
    """
    done = run_child(source, env={"SCIPY_ARRAY_API": 1, "HALDEN_DEVICE": "cpu"})
    assert done.stdout.split() == ["True"] * 3


def test_pca_ridge_and_scipys_transforms_match_numpys_results(run_child):
    source = """
        import numpy as np
        import scipy.fft
        import sklearn
        from sklearn.decomposition import PCA
        from sklearn.linear_model import Ridge

        import halden as hal

        sklearn.set_config(array_api_dispatch=True)
        rng = np.random.default_rng(0)
        a = rng.normal(3, 2, (60, 6)) @ rng.normal(size=(6, 6))
        b = a @ rng.normal(size=6) + rng.normal(size=60)

        def components(solver, **more):
            def run(x, y):
                pca = PCA(3, svd_solver=solver, **more).fit(x)
                return pca.components_, pca.explained_variance_, pca.transform(x)

            return run

        def ridge(x, y):
            model = Ridge(0.5, solver="svd").fit(x, y)
            return model.coef_, model.predict(x)

        def transforms(x, y):
            there = scipy.fft.rfftn(x), scipy.fft.fft(y, 67, norm="ortho")
            return *there, scipy.fft.irfftn(there[0]), scipy.fft.fftshift(there[1])

        randomized = components("randomized", power_iteration_normalizer="QR", random_state=0)
        cases = components("full"), components("covariance_eigh"), randomized, ridge, transforms
        for case in cases:
            for ours, theirs in zip(case(hal.array(a), hal.array(b)), case(a, b), strict=True):
                np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-8, strict=True)
                print(ours.device is hal.device())
    """
    env = {"SCIPY_ARRAY_API": 1, "HALDEN_DEVICE": os.environ.get("HALDEN_DEVICE", "cpu")}
    assert run_child(source, env=env).stdout.split() == ["True"] * 15
