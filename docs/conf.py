"""Sphinx settings. SMOOTHER_QUICK=1 runs the gallery's studies at reduced size."""

import os
import re
from importlib.metadata import version as get_installed_version
from pathlib import Path

QUICK = os.environ.get("SMOOTHER_QUICK") == "1"
# Sphinx-Gallery caches an example's output by the hash of its source, which is the same in both
# modes. Each mode therefore has its own gallery directory.
GALLERY_DIRECTORY = "gallery/quick" if QUICK else "gallery/full"
QUICK_BUILD_WARNING = """
.. warning::

   This is the quick build (``make docs``). Its studies use fewer rows, trees and seeds, so their
   numbers and plots are not the results that the manual reports. Run ``make docs-full`` for those.

"""

project = "sklearn-smoother"
author = "the sklearn-smoother developers"
copyright = f"2027, {author}"
release = get_installed_version(project)

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
# Both modes write sg_execution_times.rst, so it can link to the pages of the other mode.
exclude_patterns = ["_build", "_templates", "examples", "sg_execution_times.rst"]
exclude_patterns += [
    f"gallery/{path.name}"
    for path in Path(__file__).parent.glob("gallery/*")
    if f"gallery/{path.name}" != GALLERY_DIRECTORY
]
templates_path = ["_templates"]
html_theme = "furo"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": GALLERY_DIRECTORY,
    "ignore_pattern": r"(^|[\\/])_[^\\/]*\.py$",
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "download_all_examples": False,
}


def add_quick_build_warning(app, docname, source):
    """Insert QUICK_BUILD_WARNING below the title of each gallery page."""
    if docname.startswith(f"{GALLERY_DIRECTORY}/"):
        title_underline = re.compile(r"^(={3,}|-{3,})\n", re.MULTILINE)
        source[0] = title_underline.sub(rf"\g<0>{QUICK_BUILD_WARNING}", source[0], count=1)


def setup(app):
    if QUICK:
        app.connect("source-read", add_quick_build_warning)
