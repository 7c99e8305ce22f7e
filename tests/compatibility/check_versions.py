"""Print the versions of the runtime and test dependencies. Fail if one is not the latest version.

pip downgrades a package without a warning when another package pins it.
"""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def get_latest_versions() -> dict[str, str]:
    """Resolve each requirement with --no-deps, so that no other package constrains it."""
    requirements = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]["dependencies"]
    groups = [f"--group={PYPROJECT}:{group}" for group in ("test", "test-no-deps")]
    options = ["--quiet", "--dry-run", "--ignore-installed", "--no-deps", "--report=-"]
    command = [sys.executable, "-m", "pip", "install", *options, *groups, *requirements]
    report = json.loads(subprocess.check_output(command))
    return {item["metadata"]["name"]: item["metadata"]["version"] for item in report["install"]}


def check_versions() -> None:
    print("Python", sys.version)
    errors = []
    for name, latest_version in sorted(get_latest_versions().items()):
        print(name, installed_version := version(name))
        if installed_version != latest_version:
            errors.append(
                f"{name} {installed_version} is installed, but the latest version is "
                f"{latest_version}."
            )
    if errors:
        sys.exit("\n".join([*errors, "Run `make clean`, or find the package that pins it."]))


if __name__ == "__main__":
    check_versions()
