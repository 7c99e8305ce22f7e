"""Tests of the conditions under which a progress bar is shown."""

import io
import subprocess
import sys
import threading
import time
from types import ModuleType

import joblib
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import cross_val_score

import sklearn_smoother as sm
from sklearn_smoother._utils import progress
from sklearn_smoother._utils.parallel import ExecutionContext

X, y = sm.datasets.make_marsadd(60, random_state=0)
FOREST = RandomForestRegressor(3, random_state=0).fit(X, y)
SMOOTHER = sm.Smoother(FOREST, X, y)


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def capture_stderr(monkeypatch):
    """Return a function that captures a call's stderr, by default with no delay before the bar."""

    def capture_call(call, stream_class=FakeTerminal, quiet_seconds=0):
        monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", quiet_seconds)
        monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0)
        monkeypatch.setattr(sys, "stderr", stream_class())
        call()
        return sys.stderr.getvalue()

    # pytest-xdist may run the tests on another thread.
    test_thread = threading.current_thread()
    monkeypatch.setattr(progress, "main_thread", lambda: test_thread)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    return capture_call


@pytest.mark.parametrize(
    ("progress", "stream_class", "quiet_seconds", "expects_bar"),
    [
        (None, FakeTerminal, 0, True),
        (None, FakeTerminal, 1000, False),
        (None, io.StringIO, 0, False),
        (True, io.StringIO, 1000, True),
        (False, FakeTerminal, 0, False),
    ],
)
def test_bar_visibility_depends_on_progress_stream_and_delay(
    capture_stderr, progress, stream_class, quiet_seconds, expects_bar
):
    thread_count = threading.active_count()
    text = capture_stderr(
        lambda: SMOOTHER.matrix(X, progress=progress), stream_class, quiet_seconds
    )
    assert ("100%" in text) if expects_bar else not text
    assert threading.active_count() == thread_count


def test_bar_persists_only_with_progress_true(capture_stderr):
    assert capture_stderr(lambda: SMOOTHER.matrix(X, progress=True)).endswith("]\n")
    assert capture_stderr(lambda: SMOOTHER.matrix(X)).endswith("    \r")


def test_bar_is_shown_in_notebook(capture_stderr, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    assert "100%" in capture_stderr(lambda: SMOOTHER.matrix(X), io.StringIO)


def test_smoother_construction_shows_bar(capture_stderr):
    assert "smoother" in capture_stderr(lambda: sm.Smoother(FOREST, X, y))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_bar_tracks_only_outermost_loop(capture_stderr, n_jobs):
    def run_nested_loops():
        with ExecutionContext(n_jobs, None) as context:
            context.run_tasks(
                lambda _: context.run_tasks(time.sleep, [0.001] * 3, 1e9), range(7), 1e9
            )

    text = capture_stderr(run_nested_loops)
    assert "4/7" in text
    assert "/3 " not in text


@pytest.mark.parametrize("progress", [False, True])
def test_nested_calls_inherit_progress_setting(capture_stderr, progress):
    def run_nested_calls():
        with ExecutionContext(progress=progress) as context:
            for _ in context.track_progress(range(5), 5, "repeats"):
                SMOOTHER.matrix(X)

    text = capture_stderr(run_nested_calls)
    assert ("5/5" in text and "rows" not in text) if progress else not text
    assert "rows" in capture_stderr(lambda: SMOOTHER.matrix(X))


def test_bar_is_hidden_in_scorers_and_worker_threads(capture_stderr):
    def compute_score(*_):
        return SMOOTHER.effective_parameters(X)

    parallel = joblib.Parallel(2, backend="threading")
    assert not capture_stderr(
        lambda: cross_val_score(DummyRegressor(), X, y, scoring=compute_score, cv=2)
    )
    assert not capture_stderr(lambda: parallel(joblib.delayed(compute_score)() for _ in range(2)))
    assert capture_stderr(compute_score)


@pytest.mark.parametrize(
    ("n_jobs", "progress", "seconds", "expected_count"),
    [(1, None, 90, 1), (1, None, 50, 0), (2, None, 90, 0), (1, False, 90, 0), (1, True, 90, 1)],
)
def test_slow_call_notice_is_printed_once(
    capture_stderr, n_jobs, progress, seconds, expected_count
):
    def report_costs():
        with ExecutionContext(n_jobs, progress) as context:
            context.warn_if_slow(seconds * 1e9)
            context.warn_if_slow(seconds * 1e9)

    assert (
        capture_stderr(report_costs, io.StringIO).count("estimate_effective_parameters")
        == expected_count
    )


def test_import_and_fast_calls_load_no_optional_dependency():
    script = """
import sys
import sklearn_smoother as sm
sm.plot.ExplanationDisplay, sm.diagnostics.Estimate
sm.SmootherForestRegressor(2).fit([[0], [1]], [0, 1]).smoother_.matrix()
loaded = {"tqdm", "matplotlib", "dask", "xgboost", "lightgbm", "catboost"} & set(sys.modules)
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


@pytest.mark.parametrize("progress", [True, None])
def test_progress_is_silent_without_stderr(monkeypatch, capsys, progress):
    monkeypatch.setattr("sklearn_smoother._utils.progress.DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    monkeypatch.setattr(sys, "stderr", None)
    with ExecutionContext(progress=progress) as context:
        context.warn_if_slow(1e12)
        assert list(context.map_tasks(abs, [-1, -2], 0)) == [1, 2]
    assert not capsys.readouterr().out
