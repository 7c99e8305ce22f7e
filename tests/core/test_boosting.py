"""Tests of gradient boosting, and of the agreement between the boosting operator's algorithms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor

from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError
from sklearn_smoother._core.boosting import BoostingOperator
from sklearn_smoother._core.boosting.leaf_gram import LeafGramSolver
from sklearn_smoother._smoother import get_smoother_state
from sklearn_smoother._utils import cost_model
from sklearn_smoother.datasets import make_marsadd

import model_parsers
import oracle
from booster_assertions import get_class_smoothers
from cases import (
    FOREST,
    GRADIENT_BOOSTING,
    SUPPORTED_MODELS,
    clone_with_params,
    get_class_counts,
    get_synthetic_dataset,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*valid feature names")

DATA = get_synthetic_dataset()
X, y = DATA.X, DATA.y
QUERIES = np.random.default_rng(0).random((100, 5))
BOOSTER_CASES = [
    pytest.param(model, n_classes, id=f"{type(model).__name__}-{model_index}-{n_classes}")
    for models in SUPPORTED_MODELS.values()
    for model_index, model in enumerate(models)
    for n_classes in get_class_counts(model)
    if model_parsers.get_booster_library(model) and not hasattr(getattr(model, "init", None), "fit")
]
ALGORITHMS_BY_GRAM_COST = {
    0: {"_iter_gram_norms", "iter_diagonal_weights"},
    np.inf: {
        "_compute_backward_norms",
        "_sum_staged_norms_by_round",
        "_sum_staged_norms_by_column",
    },
}


def record_algorithm_calls(monkeypatch):
    """Return a set that records the name of each algorithm when it is called."""
    called_algorithms = set()
    for name in set.union(*ALGORITHMS_BY_GRAM_COST.values()):
        owner_class = LeafGramSolver if name == "iter_diagonal_weights" else BoostingOperator

        def record_call(*arguments, name=name, original_method=getattr(owner_class, name)):  # noqa: B008
            called_algorithms.add(name)
            return original_method(*arguments)

        monkeypatch.setattr(owner_class, name, record_call)
    return called_algorithms


def set_small_block_sizes(monkeypatch):
    """Make small models use multiple panels, row blocks and batches of recomputed coefficients."""
    monkeypatch.setattr("sklearn_smoother._utils.cost_model.ROWS_PER_PANEL", 20)
    monkeypatch.setattr("sklearn_smoother._core.boosting.leaf_gram._BLOCK_ELEMENTS", 1)
    monkeypatch.setattr("sklearn_smoother._core.boosting.leaf_gram._MIN_BLOCK_ROWS", 30)
    monkeypatch.setattr("sklearn_smoother._core.boosting.recurrence.MAX_COEFFICIENT_ELEMENTS", 1)
    monkeypatch.setattr("sklearn_smoother._core.boosting.recurrence.MIN_ROUNDS_PER_BATCH", 2)
    monkeypatch.setattr(cost_model, "MAX_TREES_PER_BLOCK", 4)
    monkeypatch.setattr(cost_model, "MAX_OVERLAPS_PER_ROW", np.inf)
    monkeypatch.setattr(cost_model, "SAMPLE_GROUP_COST", 0.3)


@pytest.mark.parametrize(
    "uses_small_blocks", [False, True], ids=["one_block", "weighted_small_blocks"]
)
@pytest.mark.parametrize(("template", "n_classes"), BOOSTER_CASES)
def test_all_algorithms_match_oracle(monkeypatch, template, n_classes, uses_small_blocks):
    labels, weights = (
        DATA.get_labels(template, n_classes),
        DATA.weights if uses_small_blocks else None,
    )
    (round_parameter,) = {"n_estimators", "max_iter", "iterations"} & set(template.get_params())
    model = clone_with_params(template, **{round_parameter: 9}).fit(
        X, labels, sample_weight=weights
    )
    S_queries, S_train = model_parsers.compute_oracle_stages(model, QUERIES, X, labels, weights)
    # norms has shape (n_rounds, n_outputs, n_queries).
    norms, called_algorithms = np.square(S_queries).sum(axis=3), record_algorithm_calls(monkeypatch)
    if uses_small_blocks:
        set_small_block_sizes(monkeypatch)
    for gram_cost_ns, algorithms in ALGORITHMS_BY_GRAM_COST.items():
        monkeypatch.setattr(
            LeafGramSolver, "estimate_cost_ns", lambda *_, cost_ns=gram_cost_ns: cost_ns
        )
        called_algorithms.clear()
        full_smoother = Smoother(model, X, labels, sample_weight=weights)
        last_smoother = get_class_smoothers(full_smoother, model, norms.shape[1])[-1]
        assert_allclose(last_smoother.leverage(), np.diag(S_train[-1, -1]), 0, 1e-6)
        for smoother, expected_norms in (
            (full_smoother, norms.mean(axis=1)),
            (last_smoother, norms[:, -1]),
        ):
            for n_queries in (1, 100):
                assert_allclose(
                    smoother.squared_norms(QUERIES[:n_queries]),
                    expected_norms[-1, :n_queries],
                    1e-5,
                )
                curve = smoother.staged_effective_parameters(QUERIES[:n_queries])
                assert_allclose(curve, len(X) * expected_norms[:, :n_queries].mean(axis=1), 1e-5)
        # With fewer than 8 rounds, one pass per round is always the cheaper staged algorithm.
        assert called_algorithms == algorithms or (
            len(norms) < 8 and algorithms - called_algorithms == {"_sum_staged_norms_by_column"}
        )


@pytest.mark.parametrize(("template", "n_classes"), BOOSTER_CASES)
def test_all_pass_forms_match_oracle(monkeypatch, template, n_classes):
    """Compare rows and products from one column, from tiles and from sample groups."""
    set_small_block_sizes(monkeypatch)
    labels, queries = DATA.get_labels(template, n_classes), QUERIES[:35]
    model = clone(template).fit(X, labels, sample_weight=DATA.weights)
    expected = model_parsers.compute_oracle_stages(model, queries, X, labels, DATA.weights)[0][-1]
    for max_grouped_cost in (0, np.inf):
        monkeypatch.setattr(cost_model, "MAX_GROUPED_COST", max_grouped_cost)
        full_smoother = Smoother(model, X, labels, sample_weight=DATA.weights)
        smoother = get_class_smoothers(full_smoother, model, len(expected))[-1]
        S = smoother.matrix(queries, dense_output=True)
        assert_allclose(S, expected[-1], 0, 1e-6 * max(1, np.abs(expected).max()))
        assert_allclose(smoother.matrix(queries[:1], dense_output=True), S[:1], 0, 1e-12)
        assert_allclose(smoother.operator(queries) @ np.eye(len(X)), S, 0, 1e-12)
        assert_allclose(smoother.operator(queries) @ np.eye(len(X))[3], S[:, 3], 0, 1e-12)
        schedule = get_smoother_state(smoother).operator.solver._panel_schedule
        recurrence = schedule.recurrence
        if recurrence.working_weights or recurrence.n_rounds < len(recurrence.buckets):
            assert schedule.run_starts is not None
            return
        assert (schedule.run_starts is not None) == (max_grouped_cost == 0)


@pytest.mark.parametrize("gram_cost_ns", ALGORITHMS_BY_GRAM_COST)
@pytest.mark.parametrize("options", [{}, {"subsample": 0.5, "init": "zero"}])
def test_squared_error_algorithms_do_not_require_labels(monkeypatch, gram_cost_ns, options):
    monkeypatch.setattr(LeafGramSolver, "estimate_cost_ns", lambda *_: gram_cost_ns)
    model = clone_with_params(GRADIENT_BOOSTING, n_estimators=19, **options).fit(
        X, y, sample_weight=DATA.weights
    )
    smoother = Smoother(model, X, sample_weight=DATA.weights)
    stage_matrices = oracle.compute_gradient_boosting_stages(model, QUERIES, X, y, DATA.weights)
    norms = np.square(stage_matrices).sum(axis=2)
    assert_allclose(smoother.squared_norms(QUERIES), norms[-1], rtol=1e-11)
    assert_allclose(smoother.staged_effective_parameters(QUERIES), 80 * norms.mean(axis=1), 1e-11)
    diagonal = np.diag(oracle.compute_smoother_matrix(model, X, X, y, DATA.weights))
    assert_allclose(smoother.leverage(), diagonal, atol=1e-13)


def test_chunked_pass_is_bitwise_identical(monkeypatch):
    smoother = Smoother(clone(GRADIENT_BOOSTING).fit(X, y), X)
    expected = smoother.matrix(dense_output=True)
    monkeypatch.setattr("sklearn_smoother._utils.cost_model.MAX_KERNEL_CALL_COST_NS", 1)
    assert_array_equal(smoother.matrix(dense_output=True), expected)


@pytest.mark.parametrize("subsample", [1.0, 0.5])
def test_changed_learning_rate_raises_with_or_without_labels(subsample):
    model = clone_with_params(GRADIENT_BOOSTING, subsample=subsample).fit(X, y)
    with pytest.raises(UnsupportedModelError, match="learning_rate"):
        Smoother(model.set_params(learning_rate=0.11), X)
    model.set_params(learning_rate=0.1, warm_start=True)
    with pytest.raises(TrainingDataMismatchError, match="y_train"):
        Smoother(model, X)
    model.set_params(learning_rate=0.3, n_estimators=12).fit(X, y)
    with pytest.raises(UnsupportedModelError, match="learning_rate"):
        Smoother(model, X, y)


def test_proximity_of_boosted_trees():
    model = clone(GRADIENT_BOOSTING).fit(X, y)
    expected = (model.apply(DATA.X_test)[:, None] == model.apply(X)).mean(axis=2)
    assert_array_equal(Smoother(model, X).proximity(DATA.X_test).toarray(), expected)


@pytest.mark.parametrize("template", [GRADIENT_BOOSTING, FOREST])
def test_effective_parameters_estimate_has_nominal_coverage(template):
    smoother = Smoother(clone(template).fit(X, y), X)
    exact_value = smoother.effective_parameters(DATA.X_test)
    estimates, standard_errors = np.transpose(
        [
            smoother.estimate_effective_parameters(DATA.X_test, random_state=seed)
            for seed in range(400)
        ]
    )
    assert 0.90 < np.mean(np.abs(estimates - exact_value) < 1.96 * standard_errors) < 0.98
    assert abs(estimates.mean() - exact_value) < 3 * standard_errors.mean() / np.sqrt(400)


def test_progress_is_printed_only_if_enabled(capsys):
    smoother = Smoother(clone(GRADIENT_BOOSTING).fit(X, y), X)
    expected = smoother.effective_parameters()
    assert capsys.readouterr().err == ""
    assert smoother.effective_parameters(progress=True) == expected
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        (clone_with_params(GRADIENT_BOOSTING, n_estimators=40), 0.8 ** np.arange(1500)),
        (clone_with_params(GRADIENT_BOOSTING, n_estimators=40), np.full(1500, 1e160)),
        (HistGradientBoostingRegressor(), np.exp(-np.arange(3000) / 4)),
    ],
    ids=["tiny_leaf_weights", "huge_leaf_weights", "subnormal_group_weights"],
)
def test_algorithms_agree_for_extreme_weights(model, weights):
    features, labels = make_marsadd(len(weights), random_state=0)
    model.fit(features, labels, sample_weight=weights)
    smoother = Smoother(model, features, labels, sample_weight=weights)
    S = smoother.matrix(dense_output=True)
    assert_allclose(S @ labels, model.predict(features), atol=1e-5)
    assert_allclose(smoother.squared_norms(), np.square(S).sum(axis=1))


def test_subnormal_sample_weights_raise():
    weights = np.full(len(y), 1e-310)
    with pytest.raises(UnsupportedModelError, match="sample_weight"):
        Smoother(
            clone(GRADIENT_BOOSTING).fit(X, y, sample_weight=weights), X, sample_weight=weights
        )
