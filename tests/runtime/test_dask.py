"""Tests of lazy queries and joblib's Dask backend, with two worker processes on loopback."""

import time

import dask
import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, futures_of, wait
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBRegressor

import sklearn_smoother as sm

from cases import SMALL_ENSEMBLE_PARAMS, get_synthetic_dataset

DATA = get_synthetic_dataset()
X, y, X_test = DATA.X, DATA.y, DATA.X_test
MODEL = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS).fit(X, y)


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster) as dask_client:
        yield dask_client


def to_dense(result):
    return result.toarray() if sparse.issparse(result) else result


@pytest.mark.parametrize("collection_type", ["array", "frame"])
def test_row_wise_methods_are_lazy_and_match_eager_results(client, collection_type):
    smoother = MODEL.smoother_
    if collection_type == "array":
        queries = da.from_array(X_test, chunks=((10, 0, 27), 2))
    else:
        dask_frame = dd.from_pandas(pd.DataFrame(np.r_[X_test, X + 9]), npartitions=5)
        queries = dask_frame[dask_frame[0] < 9]
    for method in (
        smoother.matrix,
        smoother.proximity,
        smoother.squared_norms,
        smoother.local_effective_neighbors,
        smoother.effective_parameters,
        smoother.effective_neighbors,
        smoother.staged_effective_parameters,
        smoother.quantiles,
        lambda rows: smoother.matrix(rows, dense_output=True),
        lambda rows: smoother.top_k(rows, 3)[0],
        lambda rows: sm.get_smoother_matrix(MODEL, rows),
    ):
        lazy_result = method(queries)
        assert dask.is_dask_collection(lazy_result)
        assert_allclose(to_dense(lazy_result.compute()), to_dense(method(X_test)), rtol=1e-14)
    pd.testing.assert_frame_equal(
        smoother.explain(queries).compute().to_frame(), smoother.explain(X_test).to_frame()
    )


def test_state_is_deserialized_once_per_worker(client):
    def install_load_counter(dask_worker):
        from sklearn_smoother._smoother.state import SmootherState

        def restore_state(self, state):
            dask_worker.load_count += 1
            vars(self).update(state)

        SmootherState.__setstate__, dask_worker.load_count = restore_state, 0

    client.run(install_load_counter)
    MODEL.smoother_.squared_norms(da.from_array(X, chunks=(2, 5))).compute()
    assert max(client.run(lambda dask_worker: dask_worker.load_count).values()) == 1


def test_grid_search_on_dask_backend_matches_local_result(client):
    def run_search():
        search = GridSearchCV(
            MODEL,
            {"max_features": [0.2, 1.0]},
            scoring=sm.smoother_scores,
            refit=sm.refit_smoothest,
            n_jobs=2,
        )
        return search.fit(X, y).cv_results_["mean_test_effective_neighbors"]

    with joblib.parallel_config(backend="dask"):
        cluster_scores = run_search()
    assert_array_equal(cluster_scores, run_search())


def test_computation_recovers_from_worker_restart(client):
    def delay_block(block):
        time.sleep(0.05)
        return block

    queries = da.from_array(X, chunks=(2, 5)).map_blocks(delay_block, meta=X)
    lazy_quantiles = client.persist(MODEL.smoother_.quantiles(queries))
    futures = futures_of(lazy_quantiles)
    completed_futures = wait(futures, timeout=60, return_when="FIRST_COMPLETED").done
    worker_addresses = client.who_has(list(completed_futures))[next(iter(completed_futures)).key]
    assert not all(future.done() for future in futures)
    client.restart_workers(list(worker_addresses))
    assert_array_equal(lazy_quantiles.compute(), MODEL.smoother_.quantiles(X))


def test_eager_methods_compute_dask_frame():
    dask_frame = dd.from_pandas(pd.DataFrame(X), npartitions=2)
    assert_allclose(sm.Smoother(MODEL, dask_frame).operator(dask_frame) @ y, MODEL.predict(X))
    for method in (MODEL.smoother_.explain, MODEL.smoother_.staged_effective_parameters):
        with pytest.raises(ValueError, match="at least one row"):
            method(dask_frame[dask_frame[0] > 9]).compute()


def test_average_and_influence_reduce_across_partitions(client):
    smoother, weights = MODEL.smoother_, np.arange(37.0)
    dask_frame = dd.from_pandas(pd.DataFrame(X_test), npartitions=4)
    actual, expected = (
        smoother.explain(queries, average=weights) for queries in (dask_frame, X_test)
    )
    pd.testing.assert_frame_equal(actual.compute().to_frame(True), expected.to_frame(True))
    actual, expected = (smoother.influence(queries, y[:37]) for queries in (dask_frame, X_test))
    assert_allclose(actual.values, expected.values, atol=1e-12)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "pipeline"])
def test_categories_are_unified_across_partitions(library):
    string_frame = pd.DataFrame({"x": X[:, 0], "kind": np.repeat(list("fcbdahge"), 10)})
    dask_frame = dd.from_pandas(string_frame, npartitions=4)
    dask_frame = dask_frame[dask_frame["kind"] > "a"].astype({"kind": "category"})
    full_frame = dask_frame.compute(scheduler="synchronous")
    encoded_frame = encode_categories(full_frame)
    labels = y[:70] + 3 * encoded_frame["kind"].to_numpy()
    model, X_train = {
        "xgboost": (
            XGBRegressor(n_estimators=4, enable_categorical=True, feature_types=["q", "c"]),
            encoded_frame,
        ),
        "lightgbm": (LGBMRegressor(n_estimators=4, min_child_samples=3, verbose=-1), full_frame),
        "pipeline": (
            make_pipeline(FunctionTransformer(encode_categories), clone(MODEL)),
            full_frame,
        ),
    }[library]
    smoother = sm.Smoother(model.fit(X_train, labels), X_train, labels)
    S = smoother.matrix(dask_frame, dense_output=True).compute(scheduler="synchronous")
    assert_allclose(S @ labels, model.predict(full_frame), atol=1e-4)


def encode_categories(frame):
    return frame.assign(kind=frame["kind"].cat.codes)
