#!/usr/bin/env bash
# Install the sdist, a wheel and a git URL outside the checkout, and run the quickstart with each.
set -euo pipefail
repository_root=$(git rev-parse --show-toplevel)
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
cd "$temp_directory"

"${PYTHON:-python3}" -m venv build_env
build_env/bin/pip install --quiet build
git clone --quiet "$repository_root" source
build_env/bin/python -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }

for package in dist/*.tar.gz dist/*.whl "git+file://$repository_root"; do
  "${PYTHON:-python3}" -m venv --clear venv
  venv/bin/pip install --quiet "$package"
  venv/bin/python source/docs/examples/quickstart.py > /dev/null
  test -f venv/lib/python*/site-packages/sklearn_smoother/py.typed
  # In a checkout, -P keeps the unbuilt source directory from shadowing the installed package.
  (cd source && ../venv/bin/python -P -c "import sklearn_smoother.diagnostics, sklearn_smoother.plot")
  echo "installed and ran: ${package##*/} on $(venv/bin/python --version)"
done
