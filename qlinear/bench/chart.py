"""Draws the result of `qlinear bench`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from qlinear.bench import experts, measure

PANELS_PER_ROW = 3


def check_format(path: Path) -> None:
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{path} must end in one of {', '.join(f'.{ending}' for ending in formats)}")


def save_chart(rows: Sequence[measure.Row | experts.Row], title: str, path: Path) -> None:
    """One panel per shape: each scheme's speed-up over bf16, against M."""
    shapes, schemes = dict.fromkeys(row.title for row in rows), dict.fromkeys(row.scheme for row in rows)
    across, down = min(len(shapes), PANELS_PER_ROW), -(-len(shapes) // PANELS_PER_ROW)
    figure = Figure(figsize=(4 * across + 1.5, 3 * down + 0.5), layout="constrained")
    figure.suptitle(title)
    for index, shape in enumerate(shapes):
        axes = figure.add_subplot(down, across, index + 1)
        for scheme in schemes:
            points = sorted((row.m, row.speedup) for row in rows if (row.scheme, row.title) == (scheme, shape))
            axes.plot(*zip(*points, strict=True), marker="o", label=scheme if index == 0 else None)
        axes.axhline(1, color="gray", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.set(title=shape, xlabel="tokens (M)", ylabel="speed-up over bf16", ylim=(0, None))
    figure.legend(loc="outside right center")
    figure.savefig(path)
