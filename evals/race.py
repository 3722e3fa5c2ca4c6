"""Turns the stored races against other projects' kernels into the tables and the chart of docs/speed.md."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

RESULTS = Path(__file__).with_name("results")
CHART = Path(__file__).parents[1] / "docs" / "race.svg"
REGIMES = {"Decode": range(1, 17), "Batch": range(17, 257), "Prefill": range(257, 2**31)}
EXPERT_REGIMES = {"Decode": range(1, 33), "Batch": range(33, 513), "Prefill": range(513, 2**31)}
PEERS = {  # a project's variants count as one: the faster in each cell
    "Humming": ("humming", "humming-pdl"),
    "vLLM Marlin": ("marlin",),
    "vLLM Machete": ("machete",),
    "vLLM CUTLASS": ("cutlass",),
    "DeepGEMM": ("deepgemm",),
    "cuBLAS FP8": ("cublas",),
    "tinygemm": ("tinygemm",),
}
LARGEST_ERROR, LARGEST_BLOCK_ERROR = 0.05, 0.065  # a time counts only with a right answer
BYTES_PER_US, FLOPS_PER_US = 3.35e6, {16: 989e6, 8: 1979e6}  # the H100 SXM's data sheet, by the operands' bits


class Cell(NamedTuple):
    scheme: str
    n: int
    k: int
    m: int
    times: dict[str, float]  # microseconds, of qlinear, bf16 and each of PEERS that ran

    @property
    def leader(self) -> str:
        return min(self.times.keys() & PEERS, key=self.times.__getitem__)

    def speed(self, name: str = "qlinear") -> float:
        return self.times[self.leader] / self.times[name]

    def share_of_limit(self) -> float:
        """The time that memory or the tensor cores need at the least, over ours."""
        moved = self.n * self.k * (0.5 + 2 / 128 if self.scheme.startswith("w4") else 1)
        moved += 2 * self.m * (self.n + self.k)
        arithmetic = 2 * self.m * self.n * self.k / FLOPS_PER_US[16 if self.scheme.endswith("a16") else 8]
        return max(moved / BYTES_PER_US, arithmetic) / self.times["qlinear"]


def read(name: str) -> list[Cell]:
    cells = []
    for row in json.loads((RESULTS / name).read_text())["rows"]:
        right = {
            contender: entry["us"]
            for contender, entry in row["times"].items()
            if "us" in entry and entry.get("error", 0) <= LARGEST_ERROR
        }
        times = {
            peer: min(found)
            for peer, variants in (PEERS | {"qlinear": ("qlinear",), "bf16": ("bf16",)}).items()
            if (found := [right[variant] for variant in variants if variant in right])
        }
        cells.append(Cell(row["scheme"], row["n"], row["k"], row["m"], times))
    return cells


def by_scheme(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    return {scheme: list(group) for scheme, group in itertools.groupby(cells, lambda cell: cell.scheme)}


def by_regime(cells: Sequence[Cell]) -> list[list[Cell]]:
    return [group for batches in REGIMES.values() if (group := [cell for cell in cells if cell.m in batches])]


def show(title: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")


def mean_and_worst(cells: Sequence[Cell]) -> str:
    return summarized([cell.speed() for cell in cells])


def summarized(speeds: Sequence[float]) -> str:
    return f"{geometric_mean(speeds):.2f} ({min(speeds):.2f})"


def show_regimes(title: str, cells: list[Cell]) -> None:
    rows = [[f"`{scheme}`", *map(mean_and_worst, by_regime(own))] for scheme, own in by_scheme(cells).items()]
    show(title, ["Scheme", *REGIMES][: len(rows[0])], rows)


def show_tables(main: list[Cell], spaced: list[Cell], others: list[Cell]) -> None:
    heading = ["Scheme", "Decode", "Decode, spaced", "Batch", "Prefill"]
    columns = {}
    for scheme, cells in by_scheme(main).items():
        decode, *rest = by_regime(cells)
        columns[f"`{scheme}`"] = [decode, by_scheme(spaced)[scheme], *rest]
    rows = [[name, *map(mean_and_worst, groups)] for name, groups in columns.items()]
    show("Against the fastest peer (worst cell)", heading, rows)
    for title, form, measure in (
        ("Against bf16", ".2f", lambda cell: cell.times["bf16"] / cell.times["qlinear"]),
        ("Share of the limit", ".0%", Cell.share_of_limit),
    ):
        means = {name: [geometric_mean(map(measure, cells)) for cells in groups] for name, groups in columns.items()}
        show(title, heading, [[name, *(f"{mean:{form}}" for mean in row)] for name, row in means.items()])
    show_regimes("On other shapes", others)
    for title, cells in (("Lost cells", main), ("Lost cells, spaced", spaced), ("Lost cells, other shapes", others)):
        show(title, ["Scheme", "N x K", "M (speed)", "To"], lost_cells(cells))


def show_portable(cells: list[Cell]) -> None:
    rows = []
    for scheme, own in by_scheme(cells).items():
        over_bf16 = ([cell.times["bf16"] / cell.times["qlinear"] for cell in own if cell.m == m] for m in (1024, 4096))
        rows.append([f"`{scheme}`", *map(mean_and_worst, by_regime(own)), *map(summarized, over_bf16)])
    show("The sm_80 code, against Marlin", ["Scheme", *REGIMES, "Against bf16, M = 1024", "4096"], rows)


def lost_cells(cells: Sequence[Cell]) -> Iterable[list[str]]:
    losses = (cell for cell in cells if round(cell.speed(), 2) < 1)
    for (scheme, n, k), group in itertools.groupby(losses, lambda cell: cell[:3]):
        lost = list(group)
        batches = ", ".join(f"{cell.m} ({cell.speed():.2f})" for cell in lost)
        yield [f"`{scheme}`", f"{n} x {k}", batches, ", ".join(dict.fromkeys(cell.leader for cell in lost))]


def show_experts(title: str, name: str) -> None:
    speeds: dict[str, dict[str, list[float]]] = {}
    for row in json.loads((RESULTS / name).read_text())["rows"]:
        times = {
            contender: entry["us"]
            for contender, entry in row["times"].items()
            if "us" in entry and entry.get("error", math.inf) <= LARGEST_BLOCK_ERROR and contender != "bf16"
        }
        ours, regime = times.pop("qlinear"), next(key for key, own in EXPERT_REGIMES.items() if row["tokens"] in own)
        speeds.setdefault(row["scheme"], {}).setdefault(regime, []).append(min(times.values()) / ours)
    rows = [[f"`{scheme}`", *map(summarized, own.values())] for scheme, own in speeds.items()]
    show(title, ["Scheme", *EXPERT_REGIMES], rows)


def draw(cells: Sequence[Cell]) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    names, lines = ["qlinear", *PEERS, "bf16"], {}
    for index, (scheme, own) in enumerate(by_scheme(cells).items()):
        axes = figure.add_subplot(2, 3, index + 1)
        for color, name in enumerate(names):
            batches = sorted({cell.m for cell in own if name in cell.times})
            means = [geometric_mean(c.speed(name) for c in own if c.m == m and name in c.times) for m in batches]
            if batches:
                width, style = (3 if name == "qlinear" else 1.2), (":" if name == "bf16" else "-")
                (lines[name],) = axes.plot(batches, means, style, color=f"C{color}", linewidth=width)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.set(title=scheme, xlabel="tokens (M)", ylabel="speed, relative to the fastest peer", ylim=(0, 1.8))
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="center", bbox_to_anchor=(0.85, 0.27), frameon=False)
    return figure


def main() -> None:
    cells = read("race-h100.json")
    show_tables(cells, read("race-spaced-h100.json"), read("race-other-shapes-h200.json"))
    show_regimes("FP4", read("race-fp4-h200.json"))
    show_portable(read("race-sm80-h200.json"))
    show_experts("Experts", "experts-h200.json")
    show_experts("Experts in FP4", "experts-fp4-h200.json")
    show_experts("Experts of other shapes", "experts-other-shapes-h200.json")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):  # small, and the same file for the same results
        draw(cells).savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    main()
