"""How close a study's regression is to the direct fit, which takes more rounds."""

import numpy as np

#: In standard errors for an estimate, and relatively for a standard error.
ESTIMATES, ERRORS = 1e-6, 1e-4


def assert_same_estimates(found, expected):
    """Two tables of coefficients agree. An infinite one's value is only where a solver stopped."""
    assert list(found.index) == list(expected.index)
    np.testing.assert_allclose(found["std_err"], expected["std_err"], rtol=ERRORS)
    distances = ((found["coef"] - expected["coef"]) / expected["std_err"]).dropna()
    np.testing.assert_array_less(distances.abs(), ESTIMATES)
    np.testing.assert_array_equal(found["coef"].isna(), expected["coef"].isna())


def assert_same_runs(found, expected, tolerance=1e-9):
    """The shared arrays of two run records agree, relative to each array's size.

    A regression's coefficients and their covariance are held to `assert_same_estimates` instead.
    """
    from fedspan.regression.estimator import stored_fit

    # Only a study stores the counts of cells, for the gate before its reports.
    assert found.shared.keys() | {"cell_counts"} == expected.shared.keys() | {"cell_counts"}
    fits = [stored_fit(record) for record in (found, expected)]
    if is_regression := fits[0] is not None:
        assert_same_estimates(*(fit.table() for fit in fits))
    if not (is_regression and fits[1].unbounded):
        for name, array in expected.shared.items():
            size = np.abs(np.nan_to_num(array, posinf=0, neginf=0)).max(initial=1)
            within = max(tolerance, ERRORS if name == "covariance" else ESTIMATES)
            atol = size * (within if is_regression else tolerance)
            np.testing.assert_allclose(found.shared[name], array, 0, atol, err_msg=name)
