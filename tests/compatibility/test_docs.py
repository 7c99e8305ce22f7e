"""The manual's code runs and prints the outputs shown, and its model tables match the test cases.

The manual shows an output in one way: as a `text` block directly after a `python` block. The `text`
block contains everything that the `python` block prints.
"""

import inspect
import math
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import matplotlib
import pytest

import sklearn_smoother
from sklearn_smoother import datasets, diagnostics, plot

from cases import SUPPORTED_MODELS, UNSUPPORTED_MODELS
from optional_catboost import requires_catboost

ROOT = Path(__file__).parents[2]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
NUMBER_PATTERN = re.compile(r"([-+]?\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]?\d+)?)")
RELATIVE_TOLERANCE = 1e-4
EXPECTED_OUTPUT_COUNTS = {
    "data_errors.md": 3,
    "diagnostics.md": 1,
    "evaluation.md": 1,
    "explanations.md": 4,
    "guide.md": 4,
    "interpolation.md": 1,
    "models.md": 1,
}


def is_number_close(actual, expected):
    """Compare within RELATIVE_TOLERANCE or, for a decimal, one unit of its last printed digit."""
    actual_value, expected_value = (Decimal(text.replace(",", "")) for text in (actual, expected))
    last_digit_unit = 10.0 ** expected_value.as_tuple().exponent if "." in expected else 0
    # The factor 1.5 accepts one unit despite floating-point error, and rejects two.
    return math.isclose(
        actual_value, expected_value, rel_tol=RELATIVE_TOLERANCE, abs_tol=1.5 * last_digit_unit
    )


def is_output_equivalent(actual, expected):
    """Compare numbers within the tolerance, and all other text exactly except for whitespace."""
    # Splitting on a capturing group puts text at the even indices and numbers at the odd ones.
    actual_parts, expected_parts = NUMBER_PATTERN.split(actual), NUMBER_PATTERN.split(expected)
    actual_words = [part.split() for part in actual_parts[::2]]
    expected_words = [part.split() for part in expected_parts[::2]]
    return actual_words == expected_words and all(
        map(is_number_close, actual_parts[1::2], expected_parts[1::2], strict=True)
    )


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_code_blocks_print_documented_outputs(page, capsys, monkeypatch):
    matplotlib.use("Agg")
    # pandas omits the columns that exceed the terminal width.
    monkeypatch.setenv("COLUMNS", "100")
    namespace, actual_outputs, n_compared = {"__name__": "page"}, [], 0
    for code, expected in EXAMPLE_PATTERN.findall(PAGES[page]):
        exec(code, namespace)
        actual = capsys.readouterr().out
        actual_outputs.append(actual)
        if expected:
            assert is_output_equivalent(actual, expected), (
                f"{page} shows:\n{expected}\nbut the code prints:\n{actual}"
            )
            n_compared += 1
    assert any(actual_outputs)
    assert n_compared == EXPECTED_OUTPUT_COUNTS.get(page, 0)


def test_outputs_appear_only_in_compared_text_blocks():
    text_block_counts = {
        page: count for page, text in PAGES.items() if (count := text.count("```text"))
    }
    assert text_block_counts == EXPECTED_OUTPUT_COUNTS
    for page, text in PAGES.items():
        result_comments = re.findall(r"^ *print\(.*\)  #.*", text, re.MULTILINE)
        assert not result_comments, f"{page}: show the output in a text block, not in a comment"


@pytest.mark.parametrize(
    ("actual", "expected", "is_equivalent"),
    [
        ("[ 1.5  2.5]\n", "[1.5 2.5]", True),
        ("weight 0.0470", "weight 0.0469", True),
        ("weight 0.0471", "weight 0.0469", False),
        ("204,859", "204,858", True),
        ("-7.618470e+06", "-7.618468e+06", True),
        ("-7.618468e+07", "-7.618468e+06", False),
        ("row 1352", "row 1351", False),
        ("+150.2", "-150.2", False),
        ("class good", "class bad", False),
        ("1 2 3", "1 2", False),
        ("nan", "0.5", False),
    ],
)
def test_output_comparison(actual, expected, is_equivalent):
    assert is_output_equivalent(actual, expected) == is_equivalent


def parse_model_table(heading):
    """Map the first cell of each row to the second, for the table under heading in models.md."""
    section = PAGES["models.md"].split(f"## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| (.*?) \| (.*?) \|", section, re.MULTILINE)[2:])


@requires_catboost
def test_model_tables_match_contract_cases():
    documented_classes = {
        family: set(re.findall(r"`(\w+)`", cell))
        for family, cell in parse_model_table("Exact").items()
    }
    tested_classes = {
        family: {type(model).__name__ for model in SUPPORTED_MODELS[family]}
        for family in SUPPORTED_MODELS
    }
    assert documented_classes == tested_classes
    assert list(parse_model_table("Unsupported")) == list(UNSUPPORTED_MODELS)


@pytest.mark.parametrize("module", [sklearn_smoother, datasets, diagnostics, plot])
def test_every_public_name_has_an_example(module):
    public_objects = [getattr(module, name) for name in module.__all__]
    if module is sklearn_smoother:
        public_objects += [
            member
            for name, member in inspect.getmembers(module.Smoother)
            if callable(member) and name[0] != "_"
        ]
    assert not [
        item for item in public_objects if not inspect.ismodule(item) and ">>>" not in item.__doc__
    ]


def test_optional_libraries_are_not_imported():
    code = "import sys, sklearn_smoother.plot, sklearn_smoother.diagnostics; print(*sys.modules)"
    module_names = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, text=True
    ).split()
    optional_libraries = {"xgboost", "lightgbm", "catboost", "matplotlib", "dask", "tqdm"}
    assert not optional_libraries & set(module_names)
