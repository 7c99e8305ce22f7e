"""The package's layout: its top-level entries, the direction of imports, and its kernels' path."""

import ast
import os
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "sklearn_smoother"
# Each entry may import only from earlier ones.
LAYERS = [
    *("_native", "_utils", "_core", "_adapters", "_smoother"),
    *("datasets", "ensemble", "model_selection", "diagnostics", "plot"),
]
MODEL_LIBRARIES = {"xgboost", "lightgbm", "catboost"}


def iter_imports(path):
    """Yield the dotted parts of each imported name, also inside functions."""
    package = ".".join(path.relative_to(SOURCE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def test_top_level_entries_are_the_layers():
    entries = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py")}
    assert {entry.removesuffix(".py") for entry in entries} == {*LAYERS, "__init__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_from_earlier_layers(layer):
    paths = [*SOURCE.glob(f"{layer}.py"), *SOURCE.glob(f"{layer}/**/*.py")]
    allowed_layers = LAYERS[: LAYERS.index(layer) + 1]
    assert paths
    assert not [
        (path.name, parts)
        for path in paths
        for parts in iter_imports(path)
        if parts[0] == "sklearn_smoother" and parts[1] not in allowed_layers
    ]


def test_model_library_is_imported_only_by_its_adapter():
    importers = {
        (path.parent.relative_to(SOURCE).as_posix(), parts[0])
        for path in SOURCE.rglob("*.py")
        for parts in iter_imports(path)
        if parts[0] in MODEL_LIBRARIES
    }
    assert importers == {(f"_adapters/{library}", library) for library in MODEL_LIBRARIES}


def test_unbuilt_source_raises_instead_of_loading_other_kernels(tmp_path):
    unbuilt, other = (tmp_path / name / "sklearn_smoother" / "_native" for name in ("a", "b"))
    for directory in (unbuilt, other):
        directory.mkdir(parents=True)
        (directory.parent / "__init__.py").touch()
    shutil.copy(SOURCE / "_native" / "__init__.py", unbuilt)
    (other / "checksum.py").touch()
    result = subprocess.run(
        # -S disables the import hook of an editable install.
        [sys.executable, "-S", "-c", "import sklearn_smoother._native.checksum"],
        cwd=tmp_path / "a",
        env=os.environ | {"PYTHONPATH": str(tmp_path / "b")},
        capture_output=True,
        text=True,
    )
    assert "ImportError: sklearn_smoother was imported from the source directory" in result.stderr
    assert "python -P" in result.stderr
