"""Libraries that follow the array API standard compute on halden's arrays."""


def test_scipy_and_scikit_learn_leave_their_results_on_the_device(run_child):
    """They read their setting when they are imported, so this needs a process of its own."""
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
