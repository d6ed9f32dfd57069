"""Plots the ratios in a CSV file from `sweep.py --ratios`, as an SVG file beside it."""

import argparse
import csv
from pathlib import Path
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

LABELS = ["ranks", "collective", "dtype", "growth", "peer"]  # Each further column is a size.
PEERS = ["Open MPI", "torch Gloo"]
# The background is transparent, so these colours suit both light and dark pages.
INK = "#7a828c"
COLOURS = ["#2f81f7", "#dd6b10", "#1f9d63", "#b45fd6", "#e04a5f", "#a08a1c"]
DASHES: dict[str, Literal["-", "--"]] = {"float32": "-", "bfloat16": "--"}
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.edgecolor", "grid.color"], INK),
    "axes.grid": True,
    "grid.alpha": 0.2,
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "0",  # With no date either, the same figures give the same file.
}


def bytes_in(size: str) -> float:
    number, unit = size.split()
    return float(number) * UNITS[unit]


def draw(rows: list[dict[str, str]]) -> Figure:
    """A row of panels for each collective, and a column for each peer."""
    sizes = [name for name in rows[0] if name not in LABELS]
    collectives = list(dict.fromkeys(row["collective"] for row in rows))
    counts = dict.fromkeys(row["ranks"] for row in rows)
    colours = {ranks: COLOURS[index % len(COLOURS)] for index, ranks in enumerate(counts)}
    figure = Figure(figsize=(8.5, 1 + 1.9 * len(collectives)), layout="constrained")
    grid = figure.subplots(len(collectives), len(PEERS), sharex=True, sharey="col", squeeze=False)
    for row in rows:
        panel = grid[collectives.index(row["collective"]), PEERS.index(row["peer"])]
        points = [(bytes_in(size), float(row[size])) for size in sizes if row[size]]
        style = DASHES[row["dtype"]]
        panel.plot(*zip(*points, strict=True), style, color=colours[row["ranks"]], linewidth=1.3)
    for collective, panels in zip(collectives, grid, strict=True):
        for peer, panel in zip(PEERS, panels, strict=True):
            panel.set_title(f"{collective}: our time ÷ {peer}'s", loc="left", fontsize=10)
            panel.axhline(1, color=INK, linewidth=1.5)
            panel.set_xscale("log")
            panel.set_xticks(list(map(bytes_in, sizes)), [one.replace(" ", "\n") for one in sizes])
            panel.tick_params(labelbottom=True, labelsize=9)
        # Only this column has a log scale: some ratios to Gloo round to 0.
        panels[0].set_yscale("log", base=2)
        panels[0].set_yticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
        panels[0].minorticks_off()
    keys = [Line2D([], [], color=one, label=f"{ranks} ranks") for ranks, one in colours.items()]
    keys += [Line2D([], [], color=INK, linestyle=one, label=name) for name, one in DASHES.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel("message size; below the line at 1, horovod-ng is faster", fontsize=10)
    return figure


def plot_ratios(table: Path) -> None:
    rows = list(csv.DictReader(table.read_text().splitlines()))
    with rc_context(STYLE):
        draw(rows).savefig(table.with_suffix(".svg"), transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    plot_ratios(parser.parse_args().table)
