"""Plot the first table of docs/benchmarks.md to docs/speed.png. Run it after editing the table."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def iter_speedups():
    """Yield the bar label (job and alternative) and the speedup of each table row."""
    table = re.search(
        r"^\|.*?\n\n", (DOCS_DIRECTORY / "benchmarks.md").read_text(), re.MULTILINE | re.DOTALL
    )
    for line in table[0].strip().splitlines()[2:]:
        job, _, alternative, _, ratio = (cell.strip() for cell in line.strip("|").split("|"))
        yield f"{job}\nover {alternative}".replace("`", ""), ratio


if __name__ == "__main__":
    names, ratios = zip(*iter_speedups(), strict=True)
    figure, ax = plt.subplots(figsize=(9, 0.9 + 0.48 * len(names)), layout="constrained")
    lengths = [float(ratio.rstrip("x").replace(",", "")) - 1 for ratio in ratios]
    ax.bar_label(ax.barh(names, lengths, left=1, color="#2166ac"), ratios, padding=3)
    ax.set(xscale="log", xlabel="Speedup, on one thread", xlim=(1, 2.5 * max(lengths)))
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.tick_params(axis="y", labelsize="small")
    ax.invert_yaxis()
    figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=90)
