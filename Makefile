# Every target makes its own virtual environment; only Python, make and a C compiler are needed.
# The default interpreter is the one in .python-version, or python3 if that is not installed.
# An explicit PYTHON gets a separate environment, so that it never runs another interpreter's.
ifeq ($(origin PYTHON),undefined)
PYTHON := $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
else
VENV ?= .venv-$(notdir $(PYTHON))
endif
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
# An editable install rebuilds itself on import, so it must find ninja and cython.
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-core test-threads test-versions test-sklearn-suite test-packaging \
	pickles check-versions lint docs docs-full bench fuzz fuzz-large clean
.PRECIOUS: $(VENV)/.group-%

demo: $(VENV)/.installed
	$(BIN)/python docs/examples/quickstart.py

test: $(VENV)/.group-test
	$(PYTEST)

test-core: $(VENV)/.group-test
	$(PYTEST) $(SKLEARN_TESTS) tests/adapters/test_categorical_trees.py tests/core/test_boosting.py \
		tests/compatibility/test_docs.py tests/compatibility/test_signatures.py \
		tests/estimators/test_drop_ins.py tests/runtime/test_threads.py

# For a free-threaded build, which CatBoost does not support: make test-threads PYTHON=python3.14t
test-threads: $(VENV)/.group-test-threads
	$(BIN)/python -m pytest -q --noconftest tests/runtime/test_threads.py tests/runtime/test_threads_and_limits.py

test-sklearn-suite: $(VENV)/.group-test
	$(BIN)/python tests/estimators/run_sklearn_suite.py

# Stores the pickles of this version and the installed scikit-learn. It never overwrites a file.
pickles: $(VENV)/.group-test
	PYTHONPATH=tests/helpers $(BIN)/python tests/compatibility/test_stored_pickles.py

check-versions: $(VENV)/.group-test
	$(BIN)/python tests/compatibility/check_versions.py

lint: $(VENV)/.group-lint $(VENV)/.group-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint sklearn_smoother/_native/*.pyx sklearn_smoother/_native/*.pxd
	$(BIN)/mypy
	$(BIN)/stubtest sklearn_smoother._native --mypy-config-file pyproject.toml \
		--allowlist tests/compatibility/stubtest-allowlist.txt

# The quick build runs the gallery's studies at reduced size, and marks their pages accordingly.
docs: $(VENV)/.group-docs
	SMOOTHER_QUICK=1 $(BIN)/sphinx-build -W --keep-going -q docs docs/_build/html

# The full studies take about 24 minutes, so this prints the name of each example as it starts.
docs-full: $(VENV)/.group-docs
	SMOOTHER_QUICK=0 $(BIN)/sphinx-build -W --keep-going docs docs/_build/html-full

# make bench ONLY="forest boosting" runs some of the suites.
bench: $(VENV)/.group-bench
	$(BIN)/python benchmarks/run.py $(ONLY)

# Other releases go in front of the installed ones, which works because the kernels are not
# compiled against any of them. The arguments are a directory name, the releases and the tests.
define test_on
	$(PIP) --no-deps --upgrade --target build/$(1) $(2)
	PYTHONPATH=$(abspath build)/$(1) FUZZ_DRAWS=100 $(PYTEST) $(3)
endef
BOOSTER_TESTS := tests/adapters/test_diagnoses.py tests/adapters/test_losses.py \
	tests/adapters/test_booster_leaves.py tests/adapters/test_xgboost_serialization.py \
	tests/fuzz/test_fuzz_boosters.py
SKLEARN_TESTS := tests/adapters/test_forests.py tests/adapters/test_hist_gradient_boosting.py \
	tests/adapters/test_median_leaves.py tests/adapters/test_unknown_models.py \
	tests/compatibility/test_sklearn_names.py tests/compatibility/test_stored_pickles.py \
	tests/fuzz/test_fuzz.py

# These include the oldest supported release of each library, and need Python 3.14. Some tests are
# left out where the library itself fails: under NumPy 2, LightGBM 4.0 reads no DataFrame and
# XGBoost 2.0 no categories, XGBoost 2.0.0 cannot fit its pseudo-Huber loss, and LightGBM 4.6
# cannot fit a Polars DataFrame under scikit-learn 1.9.
test-versions: $(VENV)/.group-test
	$(call test_on,versions-a,scikit-learn==1.7.2 numpy==2.3.2 scipy==1.16.1 \
		"xgboost==2.1.*" lightgbm==4.0.0 catboost==1.2.9,\
		$(BOOSTER_TESTS) $(SKLEARN_TESTS) tests/adapters/test_xgboost.py tests/adapters/test_contract.py)
	$(call test_on,versions-b,"scikit-learn==1.9.*" xgboost==2.0.0 "lightgbm==4.6.*",\
		$(BOOSTER_TESTS) $(SKLEARN_TESTS) tests/adapters/test_lightgbm.py tests/adapters/test_contract.py \
		-k "not (XGBR or XGBC or catboost or pseudohuber)" \
		--deselect "tests/adapters/test_lightgbm.py::TestLightGBM::test_input_kinds[polars]" \
		--deselect "tests/adapters/test_lightgbm.py::TestLightGBM::test_input_kinds[pl int]")

# The sdist, a wheel and a git URL, each into a fresh environment. They hold committed files only.
test-packaging:
	PYTHON=$(PYTHON) bash tests/compatibility/check_packaging.sh

# 10,000 models of all kinds and 8,000 boosters, against a bounds-checked AddressSanitizer build.
# It needs GCC. The libraries themselves reject about 2% of the boosters that are drawn.
SANITIZED = PATH=$(abspath .venv-asan)/bin:$$PATH ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	OMP_NUM_THREADS=1 .venv-asan/bin/python -m pytest -q -n 2
fuzz:
	$(MAKE) VENV=.venv-asan BUILD_OPTIONS="-Csetup-args=-Dboundscheck=true \
		-Csetup-args=-Db_sanitize=address -Csetup-args=-Db_lundef=false" .venv-asan/.group-test
	FUZZ_DRAWS=5200 $(SANITIZED) tests/fuzz/test_fuzz_boosters.py
	FUZZ_DRAWS=10000 $(SANITIZED) tests/fuzz/test_fuzz.py tests/adapters/test_contract.py \
		tests/adapters/test_forests.py tests/adapters/test_categorical_trees.py \
		tests/core/test_boosting.py tests/core/test_blocked_pass.py \
		tests/estimators/test_interpolating.py

# Every library at 100,000 to 300,000 rows. make fuzz-large ONLY="xgboost lightgbm" runs some.
fuzz-large: $(VENV)/.group-test
	OMP_NUM_THREADS=1 PYTHONPATH=tests/helpers $(BIN)/python tests/fuzz/fuzz_large.py $(ONLY)

clean:
	rm -rf .venv .venv-* build dist docs/_build docs/gallery docs/generated

$(VENV)/.installed: pyproject.toml meson.build .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) --group build
	$(PIP) --no-build-isolation -Cbuild-dir=build/$(notdir $(VENV)) $(BUILD_OPTIONS) --editable .
	touch $@

$(VENV)/.group-test: $(VENV)/.installed
	$(PIP) --group test
	$(PIP) --no-deps --group test-no-deps
	touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(PIP) --group $*
	touch $@
