"""Draws the result of `qlinear bench`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from qlinear.bench.measure import Row

PANELS_PER_ROW = 3


def check_format(path: Path) -> None:
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{path} must end in one of {', '.join(f'.{ending}' for ending in formats)}")


def save_chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """One panel per shape: each scheme's speed-up over bf16, against M."""
    shapes, schemes = dict.fromkeys((row.n, row.k) for row in rows), dict.fromkeys(row.scheme for row in rows)
    across, down = min(len(shapes), PANELS_PER_ROW), -(-len(shapes) // PANELS_PER_ROW)
    figure = Figure(figsize=(4 * across + 1.5, 3 * down + 0.5), layout="constrained")
    figure.suptitle(title)
    for index, (n, k) in enumerate(shapes):
        axes = figure.add_subplot(down, across, index + 1)
        for scheme in schemes:
            points = sorted((row.m, row.speedup) for row in rows if (row.scheme, row.n, row.k) == (scheme, n, k))
            axes.plot(*zip(*points, strict=True), marker="o", label=scheme if index == 0 else None)
        axes.axhline(1, color="gray", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.set(title=f"N = {n}, K = {k}", xlabel="tokens (M)", ylabel="speed-up over bf16", ylim=(0, None))
    figure.legend(loc="outside right center")
    figure.savefig(path)
