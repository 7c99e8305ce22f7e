"""Compiled array kernels that release the GIL. Callers must pass arrays of valid shapes."""

from importlib.util import find_spec
from pathlib import Path

if find_spec(f"{__name__}.checksum") is None:
    raise ImportError(
        f"sklearn_smoother was imported from the source directory {Path(__file__).parents[1]}, "
        "which has no compiled modules. To use an installed copy, run Python from another "
        "directory, or as `python -P`. To use this source, run `make demo` and activate .venv."
    )
