"""Tests of the UBJSON decoder, and of copying and reading a Booster."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numpy.testing import assert_array_equal

from sklearn_smoother._adapters.versions import parse_version
from sklearn_smoother._adapters.xgboost import serialization
from sklearn_smoother._adapters.xgboost.params import get_booster_config
from sklearn_smoother._adapters.xgboost.serialization import ModelFile, copy_booster
from sklearn_smoother._adapters.xgboost.ubjson import decode_ubjson

from booster_assertions import X, make_named_frame, y

XGBOOST_VERSION = parse_version(xgb.__version__)


@pytest.fixture(params=["numeric", "categorical", "dart", "gblinear", "no rounds"])
def booster(request):
    is_categorical = request.param == "categorical" and XGBOOST_VERSION >= (2, 1)
    X_train = make_named_frame(X, "pqrstuvw") if is_categorical else X
    params = {"dart": {"booster": "dart", "rate_drop": 0.5}, "gblinear": {"booster": "gblinear"}}
    fitted_booster = xgb.train(
        params.get(request.param, {"eta": 0.2, "subsample": 0.9, "num_parallel_tree": 2}),
        xgb.DMatrix(X_train, y, enable_categorical=True),
        0 if request.param == "no rounds" else 4,
    )
    fitted_booster.set_attr(best_iteration="2", best_score="0.5", note="é")
    return fitted_booster


def assert_same_document(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same_document(actual[key], value)
    elif isinstance(actual, np.ndarray):
        assert_array_equal(actual, np.array(expected, dtype=actual.dtype))
        assert not actual.flags.owndata
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_document(actual_item, expected_item)
    else:
        assert actual == (np.float32(expected) if isinstance(expected, float) else expected)


def test_decoded_model_matches_json(booster):
    expected = json.loads(booster.save_raw("json"))
    assert_same_document(decode_ubjson(booster.save_raw("ubj")), expected)


def test_decode_scalars_and_unsized_arrays():
    document = b"{i\x01a[ZTFi\xffU\xffI\x01\x00d\x3f\xc0\x00\x00[]]U\x01bSi\x02\xc3\xa9}"
    assert decode_ubjson(document) == {"a": [None, True, False, -1, 255, 256, 1.5, []], "b": "é"}
    with pytest.raises(ValueError, match="marker 'H' at offset 1"):
        decode_ubjson(b"[Hi\x011]")


def test_copy_keeps_model_and_configuration(booster):
    booster_copy = copy_booster(booster)
    assert booster_copy.handle.value != booster.handle.value
    assert booster_copy.save_raw("ubj") == booster.save_raw("ubj")
    assert booster_copy.save_config() == booster.save_config()


def test_copy_keeps_subclass(booster):
    booster.__class__ = subclass = type("CustomBooster", (xgb.Booster,), {})
    assert type(copy_booster(booster)) is subclass


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["all rounds", "best iteration"])
def test_reading_slices_matches_reading_whole_model(booster, is_wrapped, monkeypatch):
    model = xgb.XGBRegressor() if is_wrapped else booster
    monkeypatch.setattr(serialization, "_MIN_SLICE_ROUNDS", 2)
    actual = ModelFile(model, booster)
    monkeypatch.setattr(serialization, "_try_slice_booster", lambda *_: None)
    np.testing.assert_equal(vars(actual), vars(ModelFile(model, booster)))


@pytest.mark.skipif(serialization._SLICE_DROPS_CATEGORIES, reason="reads the model at once")
def test_restoring_wrapper_params_serializes_one_round(monkeypatch):
    # An explicit default value is indistinguishable from a parameter that loading has reset.
    model = xgb.XGBRegressor(n_estimators=3, learning_rate=0.3, n_jobs=1).fit(X, y)
    round_counts, save_raw = [], xgb.Booster.save_raw

    def record_save_raw(booster, *args):
        round_counts.append(booster.num_boosted_rounds())
        return save_raw(booster, *args)

    monkeypatch.setattr(xgb.Booster, "save_raw", record_save_raw)
    get_booster_config(model, model.get_booster())
    assert round_counts == [1]


MEASURE_PEAK_MEMORY = """
import ctypes, pathlib, pickle, re, sys
from sklearn_smoother import Smoother

def read_status_bytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\\s+(\\d+)", status)[1])

with open(sys.argv[1], "rb") as file:
    small_model, model, X, y = pickle.load(file)
Smoother(small_model, X, y)
# Return freed memory to the system, so that indexing cannot reuse it, and reset the peak.
ctypes.CDLL(None).malloc_trim(0)
pathlib.Path("/proc/self/clear_refs").write_text("5")
resident_bytes = read_status_bytes("VmRSS")
Smoother(model, X, y)
print(read_status_bytes("VmHWM") - resident_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(XGBOOST_VERSION < (3, 5), reason="older versions copy by serializing")
def test_peak_resident_memory_with_3000_categories(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.permutation(6000) % 3000
    frame = pd.DataFrame({"kind": pd.Categorical(codes), "size": rng.normal(size=len(codes))})
    labels = rng.normal(size=3000)[codes] + 3 * frame["size"].to_numpy()
    small_model, model = (
        xgb.XGBRegressor(
            n_estimators=n_rounds,
            learning_rate=0.01,
            max_cat_to_onehot=4,
            enable_categorical=True,
            n_jobs=1,
        ).fit(frame, labels)
        for n_rounds in (1, 150)
    )
    pd.to_pickle((small_model, model, frame, labels), tmp_path / "models.pickle")
    command = [sys.executable, "-P", "-c", MEASURE_PEAK_MEMORY, tmp_path / "models.pickle"]
    model_size = len(model.get_booster().save_raw("ubj"))
    assert model_size > 1e7
    assert int(subprocess.check_output(command)) < 3 * model_size
