"""Tests of `Smoother.operator` with the batch dimensions of SciPy's LinearOperator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sklearn_smoother as sm

pytest.importorskip("scipy", minversion="1.18")
X, y = sm.datasets.make_marsadd(30, random_state=0)


@pytest.mark.parametrize(
    "model_class", [sm.SmootherForestRegressor, sm.SmootherGradientBoostingRegressor]
)
@pytest.mark.parametrize("query_count", [1, 5])
@pytest.mark.parametrize("batch_shape", [(), (1,), (5,), (2, 30), (0,)], ids=str)
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_batched_products_match_dense_matrix(model_class, query_count, batch_shape, factor):
    smoother = model_class(n_estimators=4, random_state=0).fit(X, y).smoother_
    operator = smoother.operator(X[:query_count])
    dense = smoother.matrix(X[:query_count], dense_output=True)
    rng = np.random.default_rng(0)

    def draw_operand(*shape):
        return factor * rng.random((*batch_shape, *shape))

    def assert_equal(actual, expected):
        assert_allclose(actual, expected, atol=1e-12, strict=True)

    for view, matrix in [
        (operator, dense),
        (operator.T, dense.T),
        (operator.H, dense.T),
        (2 * operator.T @ operator, 2 * dense.T @ dense),
    ]:
        row_count, column_count = matrix.shape
        right, left = draw_operand(column_count), draw_operand(row_count)
        # SciPy interprets shape (1, 1) as a column vector, which is deprecated.
        if (*batch_shape, query_count) != (1, 1):
            assert_equal(view.matvec(right), right @ matrix.T)
            assert_equal(view.rmatvec(left), left @ matrix)
        right, left = draw_operand(column_count, 3), draw_operand(row_count, 3)
        assert_equal(view.matmat(right), matrix @ right)
        assert_equal(view @ right, matrix @ right)
        assert_equal(view.rmatmat(left), matrix.T @ left)
        assert_equal(left.mT @ view, left.mT @ matrix)
