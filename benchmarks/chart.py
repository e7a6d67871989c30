"""Draws docs/speed.svg from the table of other pipelines in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
OURS, THEIRS = "#1f6fd0", "#9aa4b1"


def main() -> None:
    section = (DOCS / "benchmarks.md").read_text().partition("## Other pipelines")[2]
    table = re.findall(r"(?m)(?:^\|.*\n)+", section)[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table]
    rows = [row for row in reversed(rows) if "shapes" not in row[0]]
    names = [row[0] for row in rows]
    colours = [OURS if name.startswith("datalayer") else THEIRS for name in names]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, plots = pyplot.subplots(1, 2, figsize=(9, 2.8), sharey=True, width_ratios=[2, 1])
    for plot, column, title in zip(plots, (1, 3), ("Million tokens/s", "Padding"), strict=True):
        labels = [row[column] for row in rows]
        bars = plot.barh(names, [float(label.rstrip("%")) for label in labels], color=colours)
        plot.bar_label(bars, labels, padding=4)
        plot.set_title(title, loc="left")
        plot.margins(x=0.18)
        plot.tick_params(left=False, bottom=False, labelbottom=False)
        plot.spines[:].set_visible(False)
    figure.tight_layout()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
